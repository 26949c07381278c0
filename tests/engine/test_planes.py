"""Exports in bit planes, through the engine."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import relufy
import tiny
from jobs import with_the_weights_of
from relufy.engine.extras.partitions import split
from relufy.engine.extras.placement import Placement
from relufy.engine.loading import LoadedModel
from relufy.engine.sequence import Scoring
from relufy.formats.storage import open_weights

IDS = tiny.token_ids()
SOURCES = {"dense": ("llama",), "mixture": ("qwen2_moe",), "relu": ("llama", 1), "ungated": ("gpt2",)}


@pytest.fixture(scope="module")
def export(cli, checkpoint, text_file, tmp_path_factory):
    @tiny.shared
    def make(kind):
        out, data = tmp_path_factory.mktemp(kind), ("--data", text_file, "--tokens", 512, "--device", "cpu")
        cli("optimize", checkpoint(*SOURCES[kind]), "--out", out, "--sparsity", 0.5 if kind == "relu" else 0.2, *data)
        return out

    return make


def typical_error(found, expected):
    """An input's depth or rounding can flip on a last bit, and then a few tokens differ more."""
    return ((found - expected).norm(dim=1) / expected.norm(dim=1)).median()


def test_a_prompt_gives_the_logits_of_transformers_on_the_whole_planes(export, checkpoint):
    engine, expected = (
        relufy.Engine.load(export("dense"), dtype="float32"),
        with_the_weights_of(export("dense"), checkpoint()),
    )
    found = torch.cat([engine.logits(IDS[: end + 1], end, prompt=True) for end in range(5, len(IDS), 3)])
    assert typical_error(found, tiny.logits_of(expected.float(), IDS)[5::3]) < 0.04
    assert typical_error(engine.logits(IDS)[5::3], found) > 0.06  # Decoded tokens read less.


@pytest.fixture
def unrounded(monkeypatch):
    """Make the reference keep its inputs unrounded. The Triton kernels keep 16 bits of them, where it keeps 8."""
    return lambda: monkeypatch.setattr("relufy.kernels.planes.quantize_inputs", lambda values: (values, 1))


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("other", ["cpu", pytest.param("triton", marks=pytest.mark.triton)])
def test_every_backend_computes_the_same(export, kind, other, unrounded):
    found, expected = (relufy.Engine.load(export(kind), dtype="float32", backend=each) for each in (other, "reference"))
    assert any(each.planes for each in found.model.weights.matrices())
    if other == "triton":
        unrounded()
    assert typical_error(found.logits(IDS[:7]), expected.logits(IDS[:7])) < 1e-4
    assert found.generate(IDS[:5], 3, ignore_eos=True) == expected.generate(IDS[:5], 3, ignore_eos=True)


@pytest.mark.triton
@pytest.mark.parametrize("kind", ["dense", "mixture"])
def test_tokens_keep_their_depths_in_a_step_with_a_long_prompt(export, kind, unrounded):
    def logits(backend):
        engine = relufy.Engine.load(export(kind), dtype="float32", backend=backend)
        scored, prompt = Scoring(IDS[:6], 1, 0), Scoring(ids := (3 * IDS)[:70], len(ids), len(ids) - 5)
        engine.wait([engine.add(each) for each in (scored, prompt)])
        return [each.logits for each in (scored, prompt)]

    unrounded()
    for found, expected in zip(logits("triton"), logits("reference"), strict=True):
        assert typical_error(found, expected) < 1e-4


@pytest.mark.parametrize("kind", ["dense", "mixture"])
def test_a_tokens_logits_do_not_depend_on_its_neighbors_or_on_reading_every_plane(export, kind):
    engine = relufy.Engine.load(export(kind), backend="cpu", max_sequences=1)
    prompts = [IDS[start : start + 3 * start + 1] for start in range(9)]
    alone = [engine.generate(each, 12, ignore_eos=True, temperature=1, seed=0, speculate="off") for each in prompts]
    for options in {}, {"dense": True}:
        together = relufy.Engine.load(export(kind), backend="cpu", **options)
        assert together.generate_batch(prompts, 12, ignore_eos=True, temperature=1, seed=0) == alone
        assert torch.equal(together.logits(IDS)[:2], engine.logits(IDS[:2]))


@pytest.mark.parametrize("kind", ["dense", "relu", "mixture"])
def test_a_partition_between_devices_changes_only_the_rounding(export, kind):
    whole = relufy.Engine.load(export(kind), dtype="float32", backend="cpu")
    sizes = [mlp.intermediate_size if mlp.experts else 64 for mlp in whole.manifest.config.mlps[:1]] + [0]
    hot, cold = split(whole.model.weights, sizes, torch.device("cpu"))
    placement = Placement(sizes, 0, 0, 0)
    model = LoadedModel(hot, "cpu", torch.float32, whole.max_context, whole.model.cache_tokens, cold, placement)
    assert typical_error(relufy.Engine(whole.name, model, whole.options).logits(IDS), whole.logits(IDS)) < 0.1


DAMAGES = {
    "a row out of range": lambda tensors, _: tensors.update(
        {
            "o.outlier_rows": torch.tensor([[10**6]]).int(),
            "o.outlier_columns": torch.tensor([[0]]).int(),
            "o.outlier_values": torch.ones(1, 1),
        }
    ),
    "a missing plane": lambda tensors, _: tensors.update({"o": tensors["o"][:1].clone()}),
    "short scales": lambda tensors, _: tensors.update({"o.row_scales": tensors["o.row_scales"][:, 1:].clone()}),
    "a negative exact row": lambda tensors, _: tensors.update(
        {
            "o.exact_rows": torch.tensor([[-1]]).int(),
            "o.exact_weights": torch.zeros(1, 1, tensors["o.row_scales"].shape[1]),
        }
    ),
    "a missing cutoff": lambda _, manifest: manifest["levels"][0]["cutoffs"][0]["o"].pop(),
    "a negative cutoff": lambda _, manifest: manifest["levels"][0]["cutoffs"][0].update(o=[-1, 0, 0]),
    "no levels": lambda _, manifest: manifest.update(levels=[]),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_tensors_that_do_not_fit_are_refused_before_a_kernel_reads_them(export, tmp_path, damage, monkeypatch):
    folder = shutil.copytree(export("dense"), tmp_path / "copy")
    tensors = {name: each.clone() for name, each in load_file(folder / "layer-000.safetensors").items()}
    DAMAGES[damage](tensors, manifest := json.loads((folder / "manifest.json").read_text()))
    save_file(tensors, folder / "layer-000.safetensors"), (folder / "manifest.json").write_text(json.dumps(manifest))
    monkeypatch.setattr("relufy.formats.storage._check_unchanged", lambda *_: None)  # Checksums are easy to forge.
    with pytest.raises(relufy.UserError, match=r"does not fit|damaged"):
        open_weights(str(folder), torch.device("cpu"))
