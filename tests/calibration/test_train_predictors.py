import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import relufy
import tiny
from relufy.calibration.predictors import fitting, statistics
from relufy.calibration.predictors.cutoffs import evaluate, find_biases
from relufy.calibration.predictors.fitting import factors
from relufy.calibration.predictors.statistics import FIT, HELD_OUT, Sample, Statistics
from relufy.data.corpus import Corpus
from relufy.formats.storage import metadata_of, open_weights
from relufy.hardware import Compute
from relufy.models.predictors import FILE
from relufy.progress import silent

CPU = Compute.choose("cpu")


@pytest.fixture
def train(cli, text_file, tmp_path):
    def run(source, *options, out="out"):
        return cli("train-predictors", source, "--out", tmp_path / out, "--data", text_file, "--tokens", "6k", *options)

    return run


@pytest.fixture
def copy(predicted, tmp_path):
    return shutil.copytree(predicted(), tmp_path / "copy")


def test_the_figures_are_those_of_transformers_on_held_out_tokens(checkpoint, train, text_file, tmp_path):
    source = checkpoint("llama", 1)
    result, model, seen = train(source, "--recall", 0.9), relufy.load_model(source), {}
    block, windows = (
        model.model.layers[1],
        Corpus(metadata_of(str(source)), [str(text_file)], None, None).read("train", 6000, 0, CPU, silent),
    )
    block.mlp.down_proj.register_forward_hook(lambda _, inputs, __: seen.setdefault("hidden", []).append(inputs[0][0]))
    block.mlp.register_forward_hook(lambda _, inputs, __: seen.setdefault("inputs", []).append(inputs[0][0]))
    block.register_forward_hook(lambda _, __, output: seen.setdefault("after", []).append(output[0]))
    for window in windows:
        tiny.logits_of(model, window.tolist())
    roles = statistics.assign_roles(windows)[1]
    hidden, inputs, after = (torch.cat(seen[name]) for name in ("hidden", "inputs", "after"))

    rates = (hidden[roles == FIT] != 0).float().mean(0)
    stored = load_file(tmp_path / "out" / FILE)
    torch.testing.assert_close(stored["1.firing"], rates, atol=1e-3, rtol=0)
    predictor = open_weights(str(tmp_path / "out"), CPU.device).layers[1].predictors["neurons"]
    for matrix in predictor.matrices():
        inputs = inputs @ matrix.dequantize().T
    chosen = (inputs + predictor.last.bias > 0)[roles == HELD_OUT]
    worth = (hidden * block.mlp.down_proj.weight.norm(dim=0) / after.norm(dim=1, keepdim=True)).square()
    worth = worth[roles == HELD_OUT][:, stored["1.firing"].argsort(descending=True, stable=True)]
    found = result["layers"][1]
    assert found["recall"] == pytest.approx((worth[chosen].sum() / worth.sum()).item(), abs=1e-3)
    assert found["predicted_active"] == pytest.approx(chosen.float().mean().item(), abs=1e-3)
    assert found["recall"] == pytest.approx(0.9, abs=0.03) and found["predicted_active"] < found["active"]
    assert found["size"] == sum(each.nbytes for name, each in stored.items() if name.startswith("1.neurons."))


def test_the_model_is_unchanged_and_loads_in_transformers(checkpoint, predicted):
    from transformers import AutoModelForCausalLM

    found, expected = (AutoModelForCausalLM.from_pretrained(each) for each in (predicted(), checkpoint("llama", 1)))
    assert torch.equal(tiny.logits_of(found, tiny.token_ids()), tiny.logits_of(expected, tiny.token_ids()))


def test_a_gate_of_low_rank_gets_a_smaller_predictor(tmp_path, train):
    sizes = {"hidden_size": 192, "intermediate_size": 512, "hidden_act": "relu"}
    weights = load_file(file := tiny.make_model(tmp_path / "in", **sizes) / "model.safetensors")
    weights["model.layers.0.mlp.gate_proj.weight"] = torch.randn(512, 8) @ torch.randn(8, 192) / 20
    save_file(weights, file)
    low, full = train(file.parent)["layers"]
    assert (low["rank"], full["rank"]) == (32, 0) and low["size"] < full["size"] / 2 and low["recall"] > 0.99


def test_a_layer_gets_none_where_it_would_not_pay(cli, checkpoint, train, tmp_path):
    source = checkpoint("llama", 1)
    for layer in train(source, "--weights", "int4", "--recall", 0.9999)["layers"]:
        assert (layer["size"], layer["recall"], layer["predicted_active"], layer["rank"]) == (0, 1, 1, None)
    assert cli("export", tmp_path / "out", "--out", tmp_path / "none")["predictors"] == 0
    train(source, "--recall", 0.99, out="for-bf16")
    assert cli("export", tmp_path / "for-bf16", "--out", tmp_path / "bf16")["predictors"] == 2
    shown = cli.raw("export", tmp_path / "for-bf16", "--out", tmp_path / "int4", "--weights", "int4", "--tokens", 512)
    assert "Left out 2 predictors" in shown.stderr and not open_weights(str(tmp_path / "int4"), CPU.device).predicts


def test_a_predictor_that_saves_bytes_but_not_its_overhead_is_left_out(checkpoint, train, monkeypatch):
    source, options = checkpoint("llama", 1), ("--weights", "int8", "--recall", 0.99)
    assert train(source, *options)["size"] == 0
    monkeypatch.setattr(fitting, "OVERHEAD", 0)
    assert train(source, *options, "--overwrite")["size"] > 0


def test_a_miss_is_weighed_by_its_size():
    torch.manual_seed(0)
    values, importance = torch.randn(4000, 2), torch.tensor([100.0, 1.0])
    sample = Sample.of(values, values, values.relu().square() * importance)
    estimates = values + 0.3 * torch.randn_like(values) + 5
    chosen = estimates + find_biases(estimates, sample, importance, 0.99) > 0
    assert 0.99 <= evaluate(chosen, sample).recall < 0.991
    assert chosen[:, 0].float().mean() > 0.35 > 0.15 > chosen[:, 1].float().mean()


def test_the_figures_by_hand():
    values = torch.tensor([[1.0, -1.0, 3.0, 2.0]])
    verdict = evaluate(torch.tensor([[False, True, True, False]]), Sample.of(values, values, values.relu().square()))
    assert tuple(vars(verdict).values()) == pytest.approx((9 / 14, 1 / 3, 2 / 4, 3 / 4))


def test_the_factors_lose_less_on_the_text_than_those_of_the_matrix_alone():
    torch.manual_seed(0)
    matrix, inputs = torch.randn(50, 20), torch.randn(2000, 20) * torch.logspace(-1, 0.5, 20)
    found = Statistics(matrix)
    found.add(
        Sample.of(inputs, values := inputs @ matrix.T, values.relu().square()), inputs, torch.full([2000], FIT), CPU
    )
    first, last = factors(found)
    tiny.assert_near(last @ first, matrix)
    best = torch.linalg.svdvals(values)[5:].norm()
    assert best <= (inputs @ first[:5].T @ last[:, :5].T - values).norm() < 1.01 * best


@pytest.mark.parametrize("command", [["run", "--prompt", "a"], ["export", "--out", "never"]])
@pytest.mark.parametrize("change", ["weight", "plan"])
def test_predictors_made_for_other_weights_are_refused(cli, copy, monkeypatch, command, change):
    monkeypatch.chdir(copy.parent)
    if change == "weight":
        weights = load_file(copy / "model.safetensors")
        weights["model.layers.1.mlp.up_proj.weight"][3, 4] += 1e-3
        save_file({name: each.clone() for name, each in weights.items()}, copy / "model.safetensors")
    else:
        config = json.loads((copy / "config.json").read_text())
        config["relufy"]["plan"] = 2 * [{"down": {"kind": "fatrelu", "level": 0.1}}]
        (copy / "config.json").write_text(json.dumps(config))
    assert "made for other weights" in cli.error(command[0], copy, *command[1:])


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda content: content[:-9], "cut off"),
        (lambda content: b"", "empty"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "altered"),
        (
            lambda content: content.replace(b'rank\\": 0', b'rank\\": 9').replace(b'rank\\": 32', b'rank\\": 31'),
            "altered",
        ),
        (lambda content: content.replace(b'version\\": 1', b'version\\": 7'), "format version 7"),
        (lambda content: content.replace(b'"relufy"', b'"others"'), "does not hold relufy's predictors"),
    ],
)
def test_a_damaged_file_is_named(cli, copy, edit, cause):
    (copy / FILE).write_bytes(edit((copy / FILE).read_bytes()))
    message = cli.error("run", copy, "--prompt", "a")
    assert cause in message and "predictors.safetensors" in message


@pytest.mark.slow
def test_further_training_leaves_the_predictors_behind(cli, predicted, text_file, tmp_path):
    shown = cli.raw("finetune", predicted(), "--out", tmp_path, "--data", text_file, "--tokens", 256)
    assert "train-predictors" in shown.stderr and not os.path.exists(tmp_path / FILE)
    assert not relufy.Engine.load(tmp_path).model.weights.predicts


def test_mistakes_are_named(cli, checkpoint, text_file, tmp_path):
    def error(source, *options):
        return cli.error("train-predictors", source, "--out", tmp_path / "out", "--data", text_file, *options)

    assert "has none" in error(checkpoint()) and "has none" in error(checkpoint("llama", 1, activation="threshold"))
    assert "--recall is 99" in error(checkpoint("llama", 1), "--recall", 99)
    assert "too little text" in error(checkpoint("llama", 1), "--tokens", 8)
    assert not (tmp_path / "out").exists()


def test_one_short_window_will_do(cli, checkpoint, text_file, tmp_path):
    shown = cli.raw(
        "train-predictors", checkpoint("opt", 1), "--out", tmp_path, "--data", text_file, "--tokens", 90, "--heads"
    )
    assert shown.exit_code == 0 and "neurons that fire" in shown.stdout and "layer's heads" in shown.stdout
