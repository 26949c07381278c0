import json
import os
import signal

import pytest
import torch

import relufy
import tiny
from jobs import before_step, launch, metrics
from relufy.models.checkpoint.loading import load_config
from relufy.models.cost import blocks_skipped
from relufy.models.families.table import family_of
from relufy.models.plan import RELU, THRESHOLD, Plan, Rule, thresholds_of
from relufy.models.surgery import Thresholds
from relufy.training.threshold_steering import ThresholdSteering


def plan_of(folder):
    return json.loads((folder / "config.json").read_text())["relufy"]["plan"]


@pytest.fixture
def rising(checkpoint, text_file):
    options = ["--data", text_file, "--tokens", 16 * 256, "--batch-tokens", 256, "--seq-len", 32, "--config", "quick"]
    options += ["--set", "blocks_skipped=0.6", "--set", "held_out_tokens=600"]
    return ["finetune", checkpoint("llama", 1, activation="threshold"), *options]


@pytest.mark.parametrize(("straight_through", "gradient"), [(True, [1, 2, 3]), (False, [1, 0, 3])])
def test_only_a_straight_through_gradient_reaches_what_is_zeroed(straight_through, gradient):
    thresholds, x = Thresholds({"up": 0.5}), torch.tensor([-0.7, 0.2, 0.5], requires_grad=True)
    thresholds.straight_through = straight_through
    (y := thresholds.zero("up", None, (x,))).backward(torch.tensor([1.0, 2, 3]))
    assert torch.equal(y, torch.tensor([-0.7, 0, 0.5])) and x.grad.tolist() == gradient


@pytest.mark.parametrize("mode", ["--no-lora", "--lora"])
def test_the_sparsity_rises_to_its_target_and_the_runtime_computes_what_was_trained(
    cli, rising, text_file, tmp_path, monkeypatch, mode
):
    trainers = []
    before_step(monkeypatch, 16, trainers.append)
    held_out = cli(*rising, mode, "--out", tmp_path)["held_out"]
    skipped = metrics(tmp_path, "blocks_skipped")
    assert skipped[0] < skipped[3] - 0.03 < skipped[7] - 0.06
    assert [held_out[key]["blocks_skipped"] for key in ("before", "after")] == pytest.approx([0.4, 0.6], abs=0.02)
    assert cli("measure-sparsity", tmp_path, "--data", text_file)["blocks_skipped"] == pytest.approx(0.6, abs=0.02)
    trained = tiny.logits_of(trainers[0].student.model, tiny.token_ids())
    tiny.assert_near(relufy.Engine.load(tmp_path, backend="cpu").logits(tiny.token_ids()), trained)


def test_thresholds_keep_the_sparsity_that_training_would_give_up(cli, rising, tmp_path):
    command, lost = [*rising, "--set", "blocks_skipped=null", "--lr", 0.02], {}
    for move in True, False:
        found = cli(*command, "--set", f"move_thresholds={move}", "--out", tmp_path / str(move))["held_out"]
        lost[move] = abs(found["before"]["blocks_skipped"] - found["after"]["blocks_skipped"])
    assert lost[True] < min(0.01, lost[False] / 2)
    assert plan_of(tmp_path / "False") == plan_of(rising[1]) != plan_of(tmp_path / "True")


def test_a_few_thresholds_beside_a_relu_reach_the_target_in_layers_that_differ(checkpoint):
    config, rule = family_of(load_config(str(checkpoint("qwen3_moe-dense-layer")))).config, Rule(THRESHOLD, 0.2)
    plan = Plan(({"qkv": rule, "down": RELU}, {"up": rule, "down": RELU}))
    hooks = [Thresholds(thresholds_of(rules)) for rules in plan.layers]
    steering = ThresholdSteering(config, plan, hooks, 0.37)
    for step in range(40):  # The magnitudes are uniform between 0 and 1, so a threshold equals its sparsity.
        sparsity = [{"qkv": 0.0, "o": 0.0, "up": 0.0, "down": 0.5} | hook.values for hook in hooks]
        steering.observe(sparsity, step / 40)
    assert blocks_skipped(config, plan, sparsity) == pytest.approx(0.37, abs=0.002)
    assert steering.moved(plan).layers[1] == {"up": Rule(THRESHOLD, hooks[1].values["up"]), "down": RELU}


def test_a_stopped_run_ends_with_the_same_thresholds(cli, rising, tmp_path, monkeypatch):
    whole = cli(*rising, "--out", tmp_path / "a")
    before_step(monkeypatch, 9, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    cli.error(*rising, "--out", tmp_path / "b", code=1)
    assert cli(*rising, "--out", tmp_path / "b", "--resume")["held_out"] == whole["held_out"]
    assert plan_of(tmp_path / "b") == plan_of(tmp_path / "a")


@pytest.mark.parametrize("options", [[], ["--set", "fsdp=true"], ["--set", "fsdp=true", "--lora"]])
@pytest.mark.slow
def test_two_processes_move_them_as_one_does(cli, rising, tmp_path, options):
    """A value that rounds to the other side of a threshold changes all that follows, so they agree only roughly."""
    one, two = cli(*rising, *options, "--out", tmp_path / "a"), launch(*rising, *options, out=tmp_path / "b")
    for key in "loss", "kl", "blocks_skipped":
        assert two["held_out"]["before"][key] == pytest.approx(one["held_out"]["before"][key], rel=1e-3)
        assert two["held_out"]["after"][key] == pytest.approx(one["held_out"]["after"][key], rel=0.05)


def test_a_target_for_a_model_without_thresholds_is_refused(cli, checkpoint, tmp_path):
    for command in "finetune", "compress":
        refusal = cli.error(command, checkpoint("llama", 1), "--out", tmp_path, "--set", "blocks_skipped=0.5")
        assert "blocks_skipped" in refusal
