import os
import shutil
import signal
import subprocess
import sys
import weakref

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import relufy
import tiny
from jobs import before_step, launch, metrics
from relufy.models.checkpoint.loading import load_without_plan
from relufy.models.fused import fused_again
from relufy.training.config import load_settings
from relufy.training.settings import Settings
from relufy.training.student import Student


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture
def twelve_steps(checkpoint, text_file):
    options = ["--data", text_file, "--tokens", 12 * 256, "--batch-tokens", 256, "--seq-len", 32, "--lr", 1e-3]
    options += ["--set", "distill=0.5", "--set", "match=1", "--set", "sparsity=0.9"]
    return ["finetune", checkpoint("llama", 2), *options]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("mode", ["--no-lora", "--lora"])
@pytest.mark.slow
def test_the_defaults_improve_a_repaired_model(cli, checkpoint, text_file, tmp_path, family, mode):
    (tmp_path / "other.txt").write_text(" ".join(tiny.documents(5, seed=9)))
    source, out = checkpoint(family, 2, norm_sparsity=0.4), tmp_path / "out"
    assert cli("finetune", source, "--out", out, "--data", text_file, "--tokens", "2k", mode)["tokens"] == 2000
    before, after = (cli("measure-sparsity", path, "--data", tmp_path / "other.txt") for path in (source, out))
    assert after["perplexity"] < before["perplexity"] and after["sparsity"]["qkv"] > 0.2
    assert weights(out).keys() == weights(source).keys()


def test_the_first_loss_is_that_of_transformers(cli, checkpoint, tmp_path):
    text, source = tiny.documents()[0], checkpoint("gpt2", 1)  # GPT-2 has dropout, which must stay off
    (tmp_path / "one.txt").write_text(text)
    options = ["--data", tmp_path / "one.txt", "--tokens", 32, "--set", "held_out_tokens=0"]
    result = cli("finetune", source, "--out", tmp_path / "out", *options)
    ids = torch.tensor([tiny.make_tokenizer().encode(text)[:32]])
    assert result["loss"] == pytest.approx(AutoModelForCausalLM.from_pretrained(source)(ids, labels=ids).loss.item())


@pytest.mark.parametrize("setting", ["train=all", "train=blocks", "train=mlp", "lora=true"])
def test_a_mixture_with_a_dense_layer_trains_all_but_its_router(cli, checkpoint, text_file, tmp_path, setting):
    source = checkpoint("qwen3_moe-dense-layer", 1, activation="threshold")
    command = ["finetune", source, "--out", tmp_path, "--data", text_file, "--tokens", 200, "--set", setting]
    student = Student(load_without_plan(str(source)), load_settings(None, [setting], {}), torch.float32)
    trainable = sum(weight.numel() for weight in student.trainable().values())
    assert cli(*command, "--dry-run")["trainable_parameters"] == trainable
    cli(*command)
    before, after = weights(source), weights(tmp_path)
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {"model.layers.0.mlp.up_proj.weight", "model.layers.1.mlp.experts.0.up_proj.weight"} <= changed
    assert "model.layers.1.mlp.gate.weight" in before.keys() - changed


@pytest.mark.parametrize(("variant", "rule"), [("llama", "drelu"), ("llama", "threshold"), ("gpt2", "relu")])
def test_merged_lora_computes_what_the_adapters_did(checkpoint, variant, rule):
    source = checkpoint(variant, 1, activation=rule)
    student = Student(load_without_plan(str(source)), Settings(lora=True), torch.float32)
    assert all("lora_" in name for name in student.trainable())
    for weight in student.trainable().values():
        weight.data.normal_(0, 0.05)
    plain = relufy.load_model(source)
    plain.load_state_dict(fused_again(student.model, student.merged_weights()))
    tiny.assert_near(tiny.logits_of(plain, tiny.token_ids()), tiny.logits_of(student.model, tiny.token_ids()))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.slow
def test_mixed_precision_trains_in_fp32_and_saves_in_bf16(cli, text_file, tmp_path, lora):
    source = tiny.make_model(tmp_path / "in", dtype=torch.bfloat16, hidden_act="relu")
    student = Student(load_without_plan(str(source)), Settings(lora=lora), torch.bfloat16)
    for weight in student.model.parameters():
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.bfloat16)
    options = ["finetune", source, "--data", text_file, "--tokens", 512, "--set", f"lora={lora}"]
    full, mixed = (cli(*options, "--out", tmp_path / name, "--dtype", name)["loss"] for name in ("fp32", "bf16"))
    assert full != mixed and full == pytest.approx(mixed, rel=0.02)
    assert {tensor.dtype for tensor in weights(tmp_path / "bf16").values()} == {torch.bfloat16}


@pytest.mark.parametrize("mode", ["--no-lora", "--lora"])
@pytest.mark.parametrize("setting", ["micro_batch_tokens=64", "gradient_checkpointing=true"])
@pytest.mark.slow
def test_saving_memory_changes_no_gradient(cli, twelve_steps, tmp_path, mode, setting):
    # With centering, rounding flips a ReLU in the second step. test_centering.py compares its first update instead.
    command = [*twelve_steps, mode, "--tokens", 900, "--set", "center_inputs=false"]
    cli(*command, "--out", tmp_path / "a")
    cli(*command, "--out", tmp_path / "b", "--set", setting)
    for key in ("loss", "kl", "penalty", "grad_norm"):
        assert metrics(tmp_path / "b", key) == pytest.approx(metrics(tmp_path / "a", key), rel=1e-4)


@pytest.mark.parametrize("mode", ["--no-lora", "--lora"])
@pytest.mark.slow
def test_a_run_stopped_twice_ends_as_one_left_alone(cli, twelve_steps, tmp_path, monkeypatch, mode):
    whole = cli(*twelve_steps, mode, "--out", tmp_path / "a")
    before_step(monkeypatch, 4, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    command = [*twelve_steps, mode, "--out", tmp_path / "b", "--resume"]
    assert "saved at step 4" in cli.error(*command, code=1)
    assert not (tmp_path / "b" / "config.json").exists()
    assert "saved at step 8" in cli.error(*command, code=1)
    assert cli(*command)["loss"] == whole["loss"]
    torch.testing.assert_close(weights(tmp_path / "b"), weights(tmp_path / "a"), rtol=0, atol=0)
    assert metrics(tmp_path / "b", "loss") == metrics(tmp_path / "a", "loss")
    assert cli(*command)["already_done"]


def test_a_nan_keeps_the_checkpoints_and_a_damaged_one_is_skipped(cli, twelve_steps, tmp_path, monkeypatch):
    cli(*twelve_steps, "--out", tmp_path / "a")
    out = tmp_path / "b"
    command = [*twelve_steps, "--out", out, "--save-every", 2, "--keep", 2]
    with monkeypatch.context() as patch:
        before_step(patch, 8, lambda trainer: next(trainer.student.model.parameters()).data.fill_(torch.nan))
        assert "not finite" in cli.error(*command, code=1)
    older, newer = sorted((out / "checkpoints").iterdir())
    assert (older.name, newer.name) == ("step-00000004", "step-00000006")
    assert tiny.logits_of(relufy.load_model(newer), [5, 6]).isfinite().all()
    assert "--resume" in cli.error(*command)
    os.truncate(newer / "training_state.pt", 1000)
    assert "Skipping" in cli.raw(*command, "--resume").stderr
    torch.testing.assert_close(weights(out), weights(tmp_path / "a"), rtol=0, atol=0)
    assert metrics(out, "step") == list(range(1, 13))


def test_resume_names_what_changed(cli, checkpoint, text_file, tmp_path, monkeypatch):
    data = shutil.copy(text_file, tmp_path)
    options = ["--out", tmp_path / "out", "--data", data, "--tokens", 1000, "--resume"]
    before_step(monkeypatch, 1, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    cli.error("finetune", checkpoint("llama", 1), *options, code=1)
    assert "lr was None and is 0.5" in cli.error("finetune", checkpoint("llama", 1), *options, "--lr", 0.5)
    assert "model_files" in cli.error("finetune", checkpoint("llama", 2), *options)
    with open(data, "a") as file:
        file.write('{"text": "more"}\n')
    assert "data_files" in cli.error("finetune", checkpoint("llama", 1), *options)


def test_resume_does_not_replace_another_commands_output(cli, twelve_steps, checkpoint, tmp_path):
    out = shutil.copytree(checkpoint("llama", 1), tmp_path / "out")
    assert "not empty" in cli.error(*twelve_steps, "--out", out, "--resume")


def test_too_little_data_is_said(cli, checkpoint, tmp_path):
    (tmp_path / "short.txt").write_text("#" * 39)
    shown = cli.raw("finetune", checkpoint("llama", 1), "--out", tmp_path / "out", "--data", tmp_path / "short.txt")
    assert shown.exit_code == 0 and "data ends after 40 tokens" in shown.stderr


def test_progress_gives_the_loss_the_sparsity_and_an_eta(cli, twelve_steps, tmp_path):
    shown = cli.raw(*twelve_steps, "--out", tmp_path)
    assert "loss" in shown.stderr and "sparsity" in shown.stderr and "ETA" in shown.stderr


@pytest.mark.parametrize("mode", ["--no-lora", "--lora"])
def test_dry_run_writes_nothing_and_estimates_the_disk(cli, twelve_steps, tmp_path, mode):
    command = [*twelve_steps, mode, "--out", tmp_path / "out", "--save-every", 5]
    estimate = cli(*command, "--dry-run")
    assert not (tmp_path / "out").exists() and estimate["seconds"] > 0
    assert cli(*command)["steps"] == estimate["steps"]
    used = sum(file.stat().st_size for file in (tmp_path / "out").rglob("*") if file.suffix in (".pt", ".safetensors"))
    assert estimate["disk_bytes"] == pytest.approx(used, rel=0.05)
    lean = cli(*command, "--dry-run", "--set", "gradient_checkpointing=true")
    assert 16 * estimate["trainable_parameters"] < lean["memory_bytes"] < estimate["memory_bytes"]


@pytest.mark.parametrize(
    "options", [[], ["--set", "fsdp=true"], ["--set", "fsdp=true", "--lora", "--set", "gradient_checkpointing=true"]]
)
@pytest.mark.slow
def test_two_processes_train_as_one_and_either_resumes_the_others_checkpoint(
    cli, twelve_steps, tmp_path, monkeypatch, options
):
    # The last step has one window, so one process has none.
    command, out = [*twelve_steps, *options, "--tokens", 1056, "--save-every", 1, "--resume"], tmp_path / "two"
    cli(*command, "--out", tmp_path / "one")
    with monkeypatch.context() as patch:
        before_step(patch, 1, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        cli.error(*command, "--out", out, code=1)

    def assert_same():
        # Rounding can put one ReLU's input on the other side of zero, which moves the gradient and hardly the loss.
        for key, share in {"loss": 1e-3, "kl": 1e-3, "lr": 1e-3, "grad_norm": 1e-2}.items():
            assert metrics(out, key) == pytest.approx(metrics(tmp_path / "one", key), rel=share)
        for name, weight in weights(tmp_path / "one").items():  # Adam blows up the rounding of a few tiny gradients
            assert (weights(out)[name] - weight).abs().mean() < 1e-5

    assert launch(*command, out=out)["tokens"] == 1056
    assert_same()
    (out / "config.json").unlink()  # as if killed just before the end
    assert not cli(*command, "--out", out)["already_done"]
    assert_same()


KILLED_WHILE = """
import os, signal, sys, torch
from relufy.cli.main import main
from relufy.training.trainer import Trainer

owner, name = {"saving": (torch, "save"), "stepping": (Trainer, "step")}[sys.argv.pop(1)]
real, left = getattr(owner, name), [int(sys.argv.pop(1))]

def deadly(*args):
    result = real(*args)
    left[0] -= 1
    return result if left[0] else os.kill(os.getpid(), signal.SIGKILL)

setattr(owner, name, deadly)
main()
"""


@pytest.mark.slow
def test_a_run_killed_twice_ends_with_the_very_weights_of_one_left_alone(cli, twelve_steps, tmp_path):
    command = [*map(str, twelve_steps), "--save-every", "2", "--threads", str(torch.get_num_threads()), "--resume"]
    cli(*command, "--out", tmp_path / "a")
    for moment in (["saving", "2"], ["stepping", "6"]):
        killed = subprocess.run([sys.executable, "-c", KILLED_WHILE, *moment, *command, "--out", tmp_path / "b"])
        assert killed.returncode == -signal.SIGKILL
    assert metrics(tmp_path / "b", "step") == list(range(1, 8))
    cli(*command, "--out", tmp_path / "b")
    torch.testing.assert_close(weights(tmp_path / "b"), weights(tmp_path / "a"), rtol=0, atol=0)
    assert metrics(tmp_path / "b", "penalty") == metrics(tmp_path / "a", "penalty")


def test_tensorboard_reads_what_was_tracked(cli, twelve_steps, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert "no tracker 'tb'" in cli.error(*twelve_steps, "--out", tmp_path, "--set", "trackers=tb")
    assert "not installed" in cli.error(*twelve_steps, "--out", tmp_path, "--set", "trackers=aim")
    cli(*twelve_steps, "--out", tmp_path, "--set", "trackers=tensorboard")
    events = EventAccumulator(str(tmp_path / "trackers" / "relufy")).Reload()
    assert [event.value for event in events.Scalars("kl")] == pytest.approx(metrics(tmp_path, "kl"))
    assert events.Scalars("sparsity/down")[-1].step == 12


def test_the_prepared_model_is_gone_before_the_process_group(cli, twelve_steps, tmp_path, monkeypatch):
    """In the other order, a process can hang on its way out."""
    prepare, prepared, alive = Accelerator.prepare_model, weakref.WeakSet(), []

    def watched(*args, **kwargs):
        prepared.add(model := prepare(*args, **kwargs))
        alive.append(len(prepared))
        return model

    monkeypatch.setattr(Accelerator, "prepare_model", watched)
    monkeypatch.setattr(Accelerator, "end_training", lambda _: alive.append(len(prepared)))
    cli(*twelve_steps, "--out", tmp_path)
    assert alive == [1, 0]
