import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import relufy
import tiny
from engines import decoded, engine_for, float_matmuls
from relufy.counts import parse_size
from relufy.engine.extras import placement
from relufy.engine.extras.partitions import bytes_in, split
from relufy.engine.extras.placement import Choices, place, solve
from relufy.errors import UserError
from relufy.formats.storage import open_weights

CPU, IDS = torch.device("cpu"), tiny.token_ids(14)
STEPS = st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9)), min_size=1, max_size=4)


@given(st.lists(STEPS, min_size=1, max_size=4), st.integers(0, 70))
def test_the_solver_matches_brute_force(steps, room):
    layers = [Choices(np.arange(len(each) + 1), *np.array([(0, 0), *each]).cumsum(0).T) for each in steps]

    def totals(picks):
        return np.sum([(layer.size[pick], layer.firings[pick]) for layer, pick in zip(layers, picks, strict=True)], 0)

    every = map(totals, product(*(layer.neurons for layer in layers)))
    size, firings = totals(solve(layers, room))
    assert size <= room and firings == max(firings for size, firings in every if size <= room)


@pytest.fixture(scope="module", params=["predicted", "stage 2", "thresholds", "parallel", "int4", "int8 thresholds"])
def model(request, cli, checkpoint, predicted, text_file, tmp_path_factory):
    name = request.param
    if name == "predicted":
        return predicted("llama-biased", 1, "--heads", "--look-ahead")
    if name == "parallel":
        return predicted("gpt_neox", 1, "--heads", "--look-ahead")
    source = (
        checkpoint("llama-biased", 1, activation="threshold") if "thresholds" in name else checkpoint("llama-biased", 2)
    )
    if "int" not in name:
        return source
    options = ["--weights", name[:4], "--data", text_file, "--tokens", 1000]
    return cli("export", source, "--out", tmp_path_factory.mktemp("export"), *options)["out"]


def logits(weights, hot, backend, count):
    device = tiny.TRITON_DEVICE if backend == "triton" else CPU
    mlps = weights.manifest.config.mlps
    first, cold = split(
        weights, [min(each, mlp.intermediate_size) for each, mlp in zip(hot, mlps, strict=True)], device
    )
    with float_matmuls():
        return decoded(engine_for(first, backend, cold), IDS[: 10 + count], 10)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_any_placement_gives_the_logits_of_one_device(model, backend):
    weights = open_weights(str(model), CPU)
    expected = logits(weights, [999, 999], "reference", 4)
    for hot in ([0, 0], [32, 160], [0, 999], [999, 96], [999, 999]):
        tiny.assert_near(logits(weights, hot, backend, 4), expected)


@pytest.mark.triton
@pytest.mark.parametrize("model", ["predicted", "int8 thresholds"], indirect=True)
def test_triton_and_the_cpu_share_the_work(model):
    weights = open_weights(str(model), CPU)
    tiny.assert_near(logits(weights, [64, 0], "triton", 1), logits(weights, [999, 999], "reference", 1))


def test_a_placement_takes_what_it_says_and_no_more_than_the_budget(model, monkeypatch):
    monkeypatch.setattr(placement, "SYNC_BYTES", 0)
    weights = open_weights(str(model), CPU)
    least, whole = bytes_in(split(weights, [0, 0], CPU)[0]), place(weights, 10**9, 0)
    assert whole.neurons == 2 * [whole.layer_neurons] and whole.firings_on_gpu == 1
    for budget in np.linspace(least, whole.gpu_bytes, 7):
        found = place(weights, int(budget) + 1000, 1000)
        assert bytes_in(split(weights, found.neurons, CPU)[0]) + 1000 == found.gpu_bytes <= budget + 1000
        # A layer's first neurons need room for its bypass too.
        assert budget - found.gpu_bytes < (whole.gpu_bytes - least) / 8 + bytes_in(weights.layers[0].bypass)


def test_the_most_active_neurons_go_first_and_a_partition_must_pay_off(predicted, monkeypatch):
    weights = open_weights(str(predicted()), CPU)
    weights.layers[:] = (  # A layer's bytes are then those of its neurons alone.
        replace(
            layer, bypass=None, **{name: replace(getattr(layer, name), bias=None) for name in ("gate", "up", "down")}
        )
        for layer in weights.layers
    )
    weights.layers[0].firing.copy_(torch.arange(172) < 32)
    weights.layers[1].firing.fill_(0.25)
    least, neuron = bytes_in(split(weights, [0, 0], CPU)[0]), 3 * 60 * 4
    for firings, expected, served in ((0, [32, 32], 40), (9, [32, 0], 32), (33, [0, 0], 0)):
        monkeypatch.setattr(placement, "SYNC_BYTES", firings * neuron)
        found = place(weights, least + 64 * neuron, 0)
        assert found.neurons[1] == expected[1] and (found.neurons[0] >= 32) == bool(expected[0])
        assert found.firings_on_gpu == pytest.approx(served / 75)


@pytest.mark.slow
def test_run_prints_the_placement_and_the_minimum_budget_is_enough(cli, tmp_path, text_file):
    sizes = {"hidden_size": 192, "intermediate_size": 4096, "hidden_act": "relu"}
    cli(
        "train-predictors",
        tiny.make_model(tmp_path / "in", **sizes),
        "--out",
        tmp_path / "out",
        "--data",
        text_file,
        "--tokens",
        1000,
    )
    command = ["run", tmp_path / "out", "--prompt", "the cat", "--max-new-tokens", 6, "--device", "cpu"]
    least = int(re.search(r"least that would do is (\d+)MB", cli.error(*command, "--gpu-budget", "1kB"))[1])
    assert "too little" in cli.error(*command, "--gpu-budget", f"{least - 1}MB")
    none, some = (cli(*command, "--gpu-budget", f"{size}MB") for size in (least, least + 9))
    assert none["placement"]["neurons"] == [0, 0] and 0.4 < some["placement"]["firings_on_gpu"] < 1
    assert none["token_ids"] == some["token_ids"] == cli(*command)["token_ids"]
    shown = cli.raw(*command, "--gpu-budget", f"{least + 9}MB").stderr
    assert "of up to 4096 per layer" in shown and "of the firings" in shown and "the CPU stands in" in shown
    engine = relufy.Engine.load(tmp_path / "out", "cpu", gpu_budget=f"{least + 9}MB")
    held = bytes_in([engine.model.weights, [list(layer) for layer in engine.cache.pools[0].layers.values()]])
    assert held < some["placement"]["gpu_bytes"] <= (least + 9) * 1e6
    timed = cli("bench", *command[1:], "--gpu-budget", f"{least}MB", "--rounds", 1)["variants"]
    assert timed["dense"]["bytes_per_token"] > 4 * 2 * 3 * 192 * 4096


@pytest.mark.parametrize(
    ("text", "size"), [("8GB", 8 * 10**9), (" 7.5 gib", 7.5 * 2**30), ("500M", 5 * 10**8), (1234, 1234), ("0", 0)]
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1GB", "8 gigs", "8,5GB", "50%"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(UserError, match="is not a size"):
        parse_size(text)
