import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import tiny
from relufy.calibration.relufication.penalty import Steering, density
from relufy.training import head_loss as module
from relufy.training.head_loss import Head, head_loss


@pytest.fixture(scope="module")
def other_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("other") / "other.txt"
    path.write_text(" ".join(tiny.documents(8, seed=9)))
    return path


@pytest.mark.parametrize(("distill", "cap"), [(0, 0), (0.3, 0), (1, 0), (0.3, 2)])
def test_the_chunked_loss_and_its_gradients_are_torchs(monkeypatch, distill, cap):
    monkeypatch.setattr(module, "CHUNK_TOKENS", 7)
    torch.manual_seed(0)
    ours = Head(torch.randn(20, 6, requires_grad=True), torch.randn(11, 6, requires_grad=True), cap)
    theirs, targets = Head(torch.randn(20, 5), torch.randn(11, 5)), torch.randint(11, (20,))
    logits = ours.states @ ours.weight.T
    logits = cap * (logits / cap).tanh() if cap else logits
    entropy = functional.cross_entropy(logits, targets, reduction="sum")
    kl = functional.kl_div(logits.log_softmax(-1), (theirs.states @ theirs.weight.T).softmax(-1), reduction="sum")
    expected, found = (1 - distill) * entropy + distill * kl, head_loss(ours, theirs, targets, distill)
    torch.testing.assert_close(found, (expected, entropy, kl))
    torch.testing.assert_close(torch.autograd.grad(found[0] / 3, ours[:2]), torch.autograd.grad(expected / 3, ours[:2]))


def test_density_by_hand():
    values = torch.tensor([[3.0, 4, 0, 0], [30, 40, 0, 0], [2, 2, 2, 2], [0, 0, 0, 0]])
    # 3 and 4 have a root mean square of 2.5 over four values, so they count as tanh(4) and tanh(5.33).
    assert density(values).tolist() == pytest.approx([0.49982, 0.49982, 0.99746, 0], abs=1e-5)


def test_the_floor_ramps_and_the_penalty_rests_above_it():
    steering, strengths = Steering(0.8), []
    for zeros, done in ((0.6, 0), (0.7, 0.15), (0.7, 0.5), (0.95, 0.75)):
        steering.observe(zeros, done)
        strengths.append(steering.strength)
    assert strengths == pytest.approx([0, 0, 3.15, 0])


@pytest.mark.parametrize(
    ("variant", "rule"), [*((family, "relu") for family in ("llama", "falcon", "gpt2")), ("llama", "threshold")]
)
@pytest.mark.slow
def test_quick_brings_the_model_closer_to_the_original(cli, checkpoint, text_file, other_text, tmp_path, variant, rule):
    source = checkpoint(variant, 1, repair=False, activation=rule)
    no_floor = ["--set", "sparsity=null"]  # random models have 50% sparsity, and more would cost quality
    cli(
        "finetune",
        source,
        "--out",
        tmp_path,
        "--config",
        "quick",
        *no_floor,
        "--data",
        text_file,
        "--tokens",
        "6k",
        "--batch-tokens",
        96,
    )
    options = ["--baseline", checkpoint(variant), "--data", other_text]
    assert cli("evaluate", tmp_path, *options)["kl"] < 0.95 * cli("evaluate", source, *options)["kl"]


def test_the_penalty_steers_the_sparsity_to_its_target(cli, checkpoint, text_file, other_text, tmp_path):
    command = ["finetune", checkpoint("llama", 1), "--data", text_file, "--tokens", "12k", "--batch-tokens", 192]
    cli(*command, "--lr", 0.01, "--set", "distill=1", "--set", "sparsity=0.75", "--out", tmp_path)
    assert cli("measure-sparsity", tmp_path, "--data", other_text)["sparsity"]["down"] == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize(("train", "part"), [("mlp", ".mlp."), ("blocks", ".layers."), ("all", "")])
def test_only_the_chosen_weights_are_trained(cli, checkpoint, text_file, tmp_path, train, part):
    source = checkpoint("llama", 1)
    command = ["finetune", source, "--out", tmp_path, "--data", text_file, "--tokens", 200, "--set", f"train={train}"]
    estimated = cli(*command, "--dry-run")["trainable_parameters"]
    cli(*command)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, tmp_path))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if part in name}
    assert estimated == sum(before[name].numel() for name in changed) - tiny.BYPASS_CONSTANTS


def test_a_teacher_that_is_gone_or_does_not_fit_is_named(cli, text_file, tmp_path):
    original = tiny.make_model(tmp_path / "in", initializer_range=0.21)  # No other test has a copy that would do.
    cli("convert", original, "--out", tmp_path / "a", "--no-repair", "--data", text_file)
    command = ["finetune", tmp_path / "a", "--out", tmp_path / "b", "--data", text_file, "--tokens", 200]
    shutil.move(tmp_path / "in", tmp_path / "moved")
    assert "--set teacher=" in cli.error(*command, "--set", "distill=1")
    deeper = tiny.make_model(tmp_path / "deeper", num_hidden_layers=3)
    assert "layers is 3, not 2" in cli.error(*command, "--set", "match=1", "--set", f"teacher={deeper}")
    cli(*command, "--set", "distill=1", "--set", f"teacher={deeper}")
