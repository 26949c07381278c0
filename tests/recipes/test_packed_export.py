import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import relufy
import tiny
from engines import decoded, float_matmuls
from jobs import with_the_weights_of
from relufy.formats.storage import open_weights
from relufy.kernels import reference

IDS = tiny.token_ids()
TRITON = pytest.param("triton", marks=pytest.mark.triton)


@pytest.fixture
def export(cli, text_file, tmp_path):
    def make(source, weights, *more):
        options = ["--weights", weights, "--data", text_file, "--tokens", 2000, "--device", "cpu", *more]
        return cli("export", source, "--out", tmp_path / weights, *options)["out"]

    return make


@pytest.mark.parametrize("backend", ["reference", "cpu", TRITON])
@pytest.mark.parametrize(
    ("variant", "stage", "activation", "weights"),
    [
        ("llama", 1, "threshold", "int4"),
        ("llama", 1, "relu", "int4"),
        ("llama-biased", 2, "relu", "int8"),
        ("gemma2", 1, "relu", "int8"),
        ("gemma3", 1, "threshold", "int4"),
    ],
)
def test_it_matches_transformers_on_the_unpacked_weights(
    checkpoint, export, monkeypatch, backend, variant, stage, activation, weights
):
    monkeypatch.setattr(reference, "SLAB", 6000)
    source = checkpoint(variant, stage, activation=activation)
    expected = tiny.logits_of(with_the_weights_of(path := export(source, weights), source), IDS)
    with float_matmuls():
        engine = relufy.Engine.load(path, dtype="float32", backend=backend)
    tiny.assert_near(decoded(engine, IDS, len(IDS) - 1), expected[-2:])
    if backend != "triton":
        tiny.assert_near(engine.logits(IDS), expected)


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_every_family_stays_near_its_checkpoint(export, tmp_path, variant):
    """The usual tiny weights are large, and would blow any rounding up."""
    source = tiny.make_model(tmp_path / "in", variant, initializer_range=0.06, init_std=0.06)
    expected = tiny.logits_of(relufy.load_model(source), IDS)
    gain = 2 if variant.startswith("gemma") else 1  # it norms each half's small output up, error and all
    for weights, share in (("int8", 0.02 * gain), ("int4", 0.2 * gain)):
        found = relufy.Engine.load(export(source, weights), "cpu").logits(IDS)
        assert (found - expected).norm() < share * expected.norm()


@pytest.mark.parametrize(("stage", "weights"), [(1, "int4"), (2, "int4"), (1, "int8")])
def test_rounded_activations_stay_near_exact_ones(cli, export, tmp_path, stage, weights):
    """In its default dtype, the cpu backend may multiply in integers."""
    source = tiny.make_model(tmp_path / "in", "llama-biased", initializer_range=0.06)
    cli("convert", source, "--out", tmp_path / "relu", "--stage", stage, "--no-repair", "--data", "self")
    expected = tiny.logits_of(with_the_weights_of(path := export(tmp_path / "relu", weights), tmp_path / "relu"), IDS)
    tiny.assert_near(decoded(relufy.Engine.load(path, "cpu"), IDS, len(IDS) - 1), expected[-2:], 0.03)


def test_fewer_bits_take_fewer_bytes(checkpoint, export):
    files = [f"{export(checkpoint(), weights)}/layer-000.safetensors" for weights in ("bf16", "int8", "int4")]
    wide, middle, narrow = (sum(tensor.nbytes for tensor in load_file(file).values()) for file in files)
    assert narrow < 0.65 * middle and middle < 0.7 * wide


def test_int4_needs_nothing_but_the_model(cli, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint(), tmp_path / "in")
    assert cli("export", source, "--out", tmp_path / "out", "--weights", "int4", "--tokens", 192)["tokens"] == 192
    assert cli("run", tmp_path / "out", "--prompt", "a", "--ignore-eos", "--max-new-tokens", 3)["token_ids"]


def test_missing_data_is_named_and_nothing_is_written(cli, checkpoint, tmp_path):
    options = ["--out", tmp_path / "out", "--weights", "int4", "--data", tmp_path / "gone.txt"]
    assert "gone.txt" in cli.error("export", checkpoint(), *options)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_matrix_with_a_massive_input_keeps_8_bits(export, tmp_path):
    file = tiny.make_model(tmp_path / "in") / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.1.mlp.up_proj.weight"][7] *= 1000
    save_file(tensors, file)
    weights = open_weights(export(file.parent, "int4"), torch.device("cpu"))
    assert [matrix.format.bits for matrix in weights.matrices()] == [8, *9 * [4], 8]
