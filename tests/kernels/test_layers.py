"""Models whose layers differ in their MLP or their rules, and plans that combine a ReLU with thresholds."""

from dataclasses import replace

import pytest
import torch

import relufy
import tiny
from engines import decoded, engine_for, with_plan
from relufy.engine.extras import lazy_prefill, placement
from relufy.engine.extras.partitions import bytes_in, split
from relufy.engine.replay import ReplayRunner
from relufy.formats.groups import to_int8
from relufy.formats.storage import open_weights
from relufy.formats.weights import Predictor
from relufy.models.plan import DRELU, FAT, RELU, THRESHOLD, Rule
from relufy.models.predictors import NEURONS

CPU, IDS, MIXED = torch.device("cpu"), tiny.token_ids(), "qwen3_moe-dense-layer"
BACKENDS = ["reference", "cpu", pytest.param("triton", marks=pytest.mark.triton)]


def thresholds(*sites, dense_sink=False):
    return dict.fromkeys(sites, Rule(THRESHOLD, 0.4, dense_sink))


STAGE_1, STAGE_2 = {"down": RELU}, {"qkv": RELU, "up": RELU, "down": RELU}
CASES = {
    "stage 1": ("llama", 2 * [STAGE_1 | thresholds("qkv", "o", "up", dense_sink=True)]),
    "stage 2": ("llama", 2 * [STAGE_2 | thresholds("o")]),
    "drelu": ("llama-biased", [{"down": Rule(DRELU)} | thresholds("up"), {"down": Rule(DRELU)}]),
    "thresholds in some layers": ("llama", [thresholds("up", "o"), thresholds("qkv", "down")]),
    "one layer without rules": ("llama", [{}, thresholds("qkv", "o", "up", "down")]),
    "dense and experts": (MIXED, [{}, {}]),
    "dense and experts with rules": (MIXED, 2 * [{"down": Rule(FAT, 0.1)} | thresholds("o", "up")]),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @tiny.shared
    def make(case):
        variant, rules = CASES[case]
        return with_plan(tiny.make_model(tmp_path_factory.mktemp("layers"), variant), *rules)

    return make


def open_for(path, backend):
    return open_weights(str(path), tiny.TRITON_DEVICE if backend == "triton" else CPU)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_prefill_and_decode_match_transformers(model, case, backend):
    """Triton takes different kernels for a long prefill, a short one, and a single token."""
    expected = tiny.logits_of(relufy.load_model(model(case)), IDS)
    engine = engine_for(open_for(model(case), backend), backend)
    tiny.assert_near(decoded(engine, IDS[:37], 35), expected[34:37])
    tiny.assert_near(engine.logits(IDS[:3]), expected[:3])
    assert isinstance(engine.runner, ReplayRunner) == (backend == "cpu")


def test_after_a_relu_only_the_gate_has_the_threshold(model):
    layer = open_for(model("stage 1"), "cpu").layers[0]
    assert [(each.in_out, each.threshold) for each in (layer.gate, layer.up)] == [(True, 0.4), (False, 0.0)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", ["stage 1", "dense and experts with rules"])
def test_a_placement_fits_each_layers_width(model, monkeypatch, case, backend):
    monkeypatch.setattr(placement, "SYNC_BYTES", 0)
    weights, expected = open_for(model(case), "cpu"), tiny.logits_of(relufy.load_model(model(case)), IDS[:4])
    widths, whole = [mlp.intermediate_size for mlp in weights.manifest.config.mlps], placement.place(weights, 10**9, 0)
    assert whole.neurons == widths and whole.layer_neurons == max(widths)
    short = placement.place(weights, whole.gpu_bytes - 1, 0)
    assert bytes_in(split(weights, short.neurons, CPU)[0]) == short.gpu_bytes < whole.gpu_bytes
    for neurons in [64, 0], [0, widths[1]]:
        hot, cold = split(weights, neurons, tiny.TRITON_DEVICE if backend == "triton" else CPU)
        tiny.assert_near(decoded(engine_for(hot, backend, cold), IDS[:4], 3), expected[2:])


@pytest.mark.parametrize("backend", BACKENDS)
def test_lazy_prefill_that_keeps_every_token_is_exact(model, monkeypatch, backend):
    monkeypatch.setattr(lazy_prefill, "FEWEST", 8)
    path = model("dense and experts with rules")
    found = engine_for(open_for(path, backend), backend, lazy="1:1").logits(IDS, len(IDS) - 1, prompt=True)
    tiny.assert_near(found, tiny.logits_of(relufy.load_model(path), IDS)[-1:])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("ahead", [False, True])
def test_predictors_serve_dense_layers_and_mixtures_in_one_model(tmp_path, backend, ahead):
    """A predictor that is a copy of the gate is exact. One that looks ahead is compared with the reference backend."""
    path = with_plan(tiny.make_model(tmp_path, MIXED), STAGE_1, STAGE_1)
    weights, exact = open_for(path, "cpu"), tiny.logits_of(relufy.load_model(path), IDS[:5])[2:]
    for layer in weights.layers:
        layer.predictors[NEURONS] = Predictor(layer.mlp_norm, None, replace(layer.gate), ahead)
    expected = decoded(engine_for(weights, "reference"), IDS[:5], 3)
    assert torch.allclose(expected, exact, atol=1e-3) != ahead
    for neurons in [172, 108], [64, 0]:
        hot, cold = split(weights, neurons, tiny.TRITON_DEVICE if backend == "triton" else CPU)
        tiny.assert_near(decoded(engine_for(hot, backend, cold), IDS[:5], 3), expected)


def test_integer_matmuls_stay_close_to_the_reference_whatever_the_dtype(model):
    def quantized(matrix):
        int8 = to_int8(matrix.weight)
        return replace(matrix, weight=int8.weight, format=int8.format)

    weights = open_for(model("dense and experts"), "cpu")
    for index, layer in enumerate(weights.layers):
        names = "qkv", "o", "gate", "up", "down"
        weights.layers[index] = replace(layer, **{name: quantized(getattr(layer, name)) for name in names})
    tiny.assert_near(*(decoded(engine_for(weights, name), IDS, 20) for name in ("cpu", "reference")), 1e-3)
