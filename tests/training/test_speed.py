"""What keeps a GPU busy: the micro-batch, the absence of host syncs, and the FLOPs that are reported."""

import math
import os
import runpy
import signal
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from pretend_gpu import pretending
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, LlamaConfig

import tiny
from jobs import before_step, metrics
from relufy.hardware import Compute
from relufy.models.families.table import family_of
from relufy.training.estimate import Footprint
from relufy.training.flops import flops_per_token, peak_flops
from relufy.training.settings import Settings
from relufy.training.student import Student
from relufy.training.trainer import Trainer

GPU = Compute(torch.device("cuda", 0), torch.bfloat16)
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "dtype": "bfloat16"}


@pytest.fixture
def fake_gpu(monkeypatch):
    """Yield a function that sets the GPU's free bytes."""
    pytest.importorskip("triton")
    if tiny.TRITON_DEVICE.type == "cuda":
        pytest.skip("there is a real one")
    with pretending(), monkeypatch.context() as patch:
        yield lambda free: patch.setattr(torch.cuda, "mem_get_info", lambda _: (int(free), 80 * 10**9))


@pytest.mark.parametrize("train", ["all", "blocks", "mlp"])
def test_the_flops_are_those_that_torch_counts(train):
    sizes = {"hidden_size": 64, "intermediate_size": 172, "num_attention_heads": 4, "num_key_value_heads": 2}
    config, settings = LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=100), Settings(train=train)
    model, ids = AutoModelForCausalLM.from_config(config, attn_implementation="eager"), torch.randint(100, (1, 32))
    Student(model, settings, torch.float32)
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=torch.randn(1, 32, 64, requires_grad=True), labels=ids).loss.backward()
        with torch.no_grad():
            model(ids)
    sizes = family_of(config).config
    assert 32 * sum(flops_per_token(sizes, sizes, settings, 32)) == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_the_peak_is_found_by_the_gpus_name(monkeypatch):
    peaks = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H100 PCIe": 756e12, "NVIDIA A100-SXM4-80GB": 312e12}
    peaks |= {"NVIDIA L40": None, "NVIDIA RTX A1000": None, "NVIDIA GeForce RTX 4090 Laptop GPU": None}
    for name, peak in peaks.items():
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _, name=name: name)
        assert peak_flops(GPU) == peak and peak_flops(Compute(GPU.device, torch.float32)) is None


def test_the_micro_batch_follows_the_free_memory(fake_gpu):
    def chosen(free, processes=1, **settings):
        fake_gpu(free)
        footprint = Footprint(LlamaConfig(**LLAMA_1B), Settings(batch_tokens=65_536, **settings), 512, GPU, processes)
        tokens = footprint.choose_micro_batch()
        assert footprint.memory_bytes(tokens) < free
        return tokens

    assert 512 == chosen(25e9) < chosen(40e9) < chosen(80e9) < chosen(80e9, lora=True) < 32_768
    assert chosen(80e9, gradient_checkpointing=True) == 32_768
    assert chosen(80e9, processes=32) == 2048
    assert chosen(80e9, micro_batch_tokens=600) == 600


def test_a_run_resumes_with_less_memory_to_the_same_result(cli, checkpoint, text_file, tmp_path, monkeypatch, fake_gpu):
    command = ["finetune", checkpoint("llama", 1), "--data", text_file, "--tokens", 384, "--batch-tokens", 128]
    command += ["--seq-len", 32, "--device", "cuda", "--dtype", "float32", "--set", "held_out_tokens=0", "--resume"]
    cli(*command, "--out", tmp_path / "a")
    with monkeypatch.context() as patch:
        before_step(patch, 1, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        cli.error(*command, "--out", tmp_path / "b", code=1)
    fake_gpu(cli(*command, "--out", tmp_path / "b", "--dry-run", "--set", "micro_batch_tokens=32")["memory_bytes"])
    cli(*command, "--out", tmp_path / "b")
    assert metrics(tmp_path / "b", "micro_batch_tokens") == [128, 32, 32]
    for key in ("loss", "grad_norm"):
        assert metrics(tmp_path / "b", key) == pytest.approx(metrics(tmp_path / "a", key), rel=1e-4)


def test_a_step_reads_no_result_until_its_update_is_queued(cli, checkpoint, text_file, tmp_path, monkeypatch, fake_gpu):
    """transformers itself reads one flag at the start of a forward pass, to look for packed sequences."""
    events, step = [], Trainer.step

    class Recording(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name, kwargs = getattr(function, "__name__", ""), kwargs or {}
            if name in ("item", "tolist", "cpu", "nonzero", "__int__", "__float__", "__bool__") and args[0].is_cuda:
                events.append(name)
            events.extend(["update"] * (name == "_fused_adamw_"))
            return function(*args, **kwargs)

    def recorded(*args):
        with Recording():
            return step(*args)

    monkeypatch.setattr(Trainer, "step", recorded)
    options = ["--config", "quick", "--data", text_file, "--tokens", 64, "--seq-len", 32, "--device", "cuda"]
    options += ["--set", "micro_batch_tokens=32", "--set", "held_out_tokens=0"]
    result = cli("finetune", checkpoint("llama", 1), "--out", tmp_path, *options)
    assert events[: events.index("update")] in ([], ["__bool__"] * 4)  # Two passes of two models.
    assert result["mfu"] == pytest.approx(result["tflops"] / 989) and result["tokens_per_s"] > 0


def test_the_timing_script_trains_every_variant():
    AcceleratorState._reset_state(reset_partial_state=True)
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/gpu_training.py"))
    variants = script["time_finetuning"]("cpu", toy=True)["variants"]
    assert len(variants) == 3 and all(each["tokens_per_s"] > 0 and len(each["kl"]) == 4 for each in variants.values())


def test_the_estimated_time_is_6_flops_per_weight_and_token_if_only_matmuls_count(cli, tmp_path, monkeypatch):
    LlamaConfig().save_pretrained(tmp_path)  # Llama-2-7B has 6.61B weights outside its embeddings.
    rates = {"matmul_flops": 1e12, "attention_flops": math.inf, "bandwidth": math.inf, "dispatch_seconds": 0}
    for name, rate in rates.items():
        monkeypatch.setattr(f"relufy.training.duration._Probe.{name}", lambda _, rate=rate: rate)
    monkeypatch.setenv("WORLD_SIZE", "2")
    command = ["finetune", tmp_path, "--out", tmp_path / "out", "--tokens", "1M", "--batch-tokens", "10k", "--dry-run"]
    assert cli(*command, "--device", "cpu")["seconds"] == pytest.approx(6 * 6.61e9 * 1e6 / 2e12, rel=1e-3)
    assert "roughly 5.5 hours" in cli.raw(*command, "--device", "cpu").stdout
