"""Backend and device selection, on a fake GPU."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import relufy
from relufy.engine import loading
from relufy.engine.cache.memory import needs
from relufy.engine.options import RuntimeOptions
from relufy.formats.storage import metadata_of
from relufy.kernels.choice import choose_backend

triton = pytest.importorskip("triton")


@pytest.fixture
def gpu(monkeypatch):
    answers = {"is_available": True, "device_count": 1, "get_device_capability": (9, 0)}
    answers |= {"mem_get_info": (200_000, 8 * 10**9), "memory_reserved": 300_000, "memory_allocated": 200_000}
    for name in answers:
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: answers[name])
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=list)))
    monkeypatch.delenv("TRITON_INTERPRET")
    return answers


@pytest.mark.parametrize(
    ("backend", "device", "expected"),
    [
        (None, None, ("triton", "cuda")),
        (None, "cuda:0", ("triton", "cuda:0")),
        (None, "cpu", ("cpu", "cpu")),
        ("cpu", None, ("cpu", "cpu")),
        ("reference", None, ("reference", "cuda")),
    ],
)
def test_a_gpu_is_the_default(gpu, backend, device, expected):
    assert choose_backend(backend, device) == (expected[0], torch.device(expected[1]))


def test_triton_compiles_in_a_temporary_folder_if_its_cache_cannot_be_written(gpu, tmp_path):
    (tmp_path / "home").touch()  # Not even root can make a folder under a file.
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path / "home/.triton")
        assert choose_backend(None, None)[0] == "triton"
        assert Path(triton.runtime.cache.FileCacheManager("key").put(b"code", "kernel")).read_bytes() == b"code"


def test_a_turing_gpu_runs_the_kernels(gpu):
    gpu["get_device_capability"] = 7, 5
    assert choose_backend(None, None) == ("triton", torch.device("cuda"))


@pytest.mark.parametrize("cause", ["not installed", "this GPU has 7.0", "C compiler", "TRITON_INTERPRET is set"])
def test_an_obstacle_is_an_error_if_triton_was_asked_for_and_else_a_warning(gpu, monkeypatch, caplog, cause):
    {
        "not installed": lambda: monkeypatch.setitem(sys.modules, "triton", None),
        "this GPU has 7.0": lambda: gpu.update(get_device_capability=(7, 0)),
        "C compiler": lambda: monkeypatch.setattr(triton.runtime, "driver", None),
        "TRITON_INTERPRET is set": lambda: monkeypatch.setenv("TRITON_INTERPRET", "1"),
    }[cause]()
    with pytest.raises(relufy.UserError, match=cause):
        choose_backend("triton", None)
    assert choose_backend(None, None) == ("cpu", torch.device("cpu"))
    assert choose_backend(None, "cuda") == ("reference", torch.device("cuda"))
    assert caplog.text.count(cause) == 2


def test_without_a_gpu(cli, checkpoint, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    assert "needs a CUDA device" in cli.error("run", checkpoint(), "--prompt", "a", "--backend", "triton")
    assert "--autotune is for" in cli.error("run", checkpoint(), "--prompt", "a", "--autotune")


def test_a_model_too_large_is_refused_before_it_loads(cli, checkpoint, gpu, monkeypatch):
    monkeypatch.setattr(loading, "open_weights", None)
    message = cli.error("run", checkpoint(), "--prompt", "a", code=1)
    assert "0.3 MB free of 8.00 GB" in message and "0.4 MB for the weights" in message and "cache of 96" in message


@pytest.mark.parametrize("variant", ["llama", "gpt_neox", "gpt2"])
def test_the_sizes_are_those_of_the_tensors(cli, checkpoint, tmp_path, variant):
    cli("export", checkpoint(variant), "--out", tmp_path)
    matrices = sum(each.nbytes for each in relufy.load_model(checkpoint(variant)).parameters() if each.ndim == 2)
    export, cache = metadata_of(str(tmp_path)), relufy.Engine.load(tmp_path, dtype="bf16").cache
    assert metadata_of(str(checkpoint(variant))).weight_bytes == matrices
    assert export.dtype == torch.bfloat16 and export.weight_bytes == pytest.approx(matrices / 2, rel=0.06)
    held = sum(part.nbytes for layer in range(2) for part in cache.layer(layer)[:2])
    # One of the two layers is held twice while the cache grows.
    assert needs(export, RuntimeOptions(), torch.bfloat16, 96, 256)["a cache of 256 tokens"] == 1.5 * held
