"""`finetune` with `loss_on=assistant`, `epochs` and `--revision`."""

import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import tiny
from jobs import before_step, launch, metrics

ASSISTANT = ["--set", "loss_on=assistant"]


def write_chats(path, pairs):
    rows = ([{"role": "user", "content": asked}, {"role": "assistant", "content": reply}] for asked, reply in pairs)
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    return path


def losses_of(folder):
    return [loss or 0 for loss in metrics(folder, "loss")]


@pytest.fixture
def two_epochs(checkpoint, tmp_path):
    """Prompts are long and replies short, so some windows have no target, and the others have unequal numbers."""
    chats = write_chats(tmp_path / "chats.jsonl", ((text, text[:30]) for text in tiny.documents(6)))
    options = ["--data", chats, "--seq-len", 32, "--batch-tokens", 128, "--lr", 1e-3, "--set", "held_out_tokens=0"]
    options += ["--set", "distill=0.5", "--set", "match=1", "--set", "sparsity=0.9", "--set", "epochs=2"]
    return ["finetune", checkpoint("llama", 1), *options, *ASSISTANT, "--resume"]


def test_the_loss_and_gradient_are_those_of_transformers_with_masked_labels(cli, checkpoint, tmp_path):
    pairs, tokenizer = (
        [("the cat sat on a mat", "big dog"), ("and then", "a cat ran under the tree")],
        tiny.make_tokenizer(),
    )
    model, losses, targets = AutoModelForCausalLM.from_pretrained(source := checkpoint()), [], 0
    for asked, reply in pairs:
        prompt, answer = tokenizer.encode(f"<s>user: {asked}\nassistant:"), tokenizer.encode(f" {reply}\n</s>")
        ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
        losses.append(model(ids, labels=labels).loss * len(answer))
        targets += len(answer)
    (loss := sum(losses) / targets).backward()
    options = ["--data", write_chats(tmp_path / "chats.jsonl", pairs), "--set", "held_out_tokens=0", *ASSISTANT]
    assert cli("finetune", source, "--out", tmp_path / "out", *options)["loss"] == pytest.approx(loss.item())
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    assert metrics(tmp_path / "out", "grad_norm") == pytest.approx([norm.item()], rel=1e-5)


def test_accumulating_and_resuming_change_nothing(cli, two_epochs, tmp_path, monkeypatch):
    whole = cli(*two_epochs, "--out", tmp_path / "a")
    assert None in metrics(tmp_path / "a", "loss") and whole["data"]["documents"] == 6
    command = [*two_epochs, "--out", tmp_path / "b", "--set", "micro_batch_tokens=32"]
    before_step(monkeypatch, 3 * whole["steps"] // 4, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    cli.error(*command, code=1)
    assert "epochs was 2 and is 3" in cli.error(*command, "--set", "epochs=3")
    assert "loss_on was assistant and is all" in cli.error(*command, "--set", "loss_on=all")
    assert cli(*command)["tokens"] == whole["tokens"]
    assert losses_of(tmp_path / "b") == pytest.approx(losses_of(tmp_path / "a"), rel=1e-4)


@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.slow
def test_two_processes_train_on_replies_as_one(cli, two_epochs, tmp_path, fsdp):
    command = [*two_epochs, "--set", f"fsdp={fsdp}"]
    assert launch(*command, out=tmp_path / "two")["tokens"] == cli(*command, "--out", tmp_path / "one")["tokens"]
    assert losses_of(tmp_path / "two") == pytest.approx(losses_of(tmp_path / "one"), rel=1e-3)


def test_data_without_replies_is_refused(cli, checkpoint, text_file, tmp_path):
    command = ["finetune", checkpoint("llama", 1), "--out", tmp_path / "out", *ASSISTANT]
    assert "needs chats" in cli.error(*command, "--data", text_file)
    chats = write_chats(tmp_path / "chats.jsonl", [("the cat " * 200, "sat")])
    shown = cli.raw(*command, "--data", chats, "--tokens", 64, "--set", "held_out_tokens=32")
    assert shown.exit_code == 2 and "not validated" in shown.stderr and "None of the 64 tokens" in shown.stderr


def test_epochs_set_the_length_and_tokens_cap_it(cli, checkpoint, tmp_path):
    (tmp_path / "short.txt").write_text("#" * 639)  # With its EOS, that is 640 tokens, of which 40 are held out.
    command = ["finetune", checkpoint("llama", 1), "--out", tmp_path / "out", "--set", "epochs=3"]
    data = ["--data", tmp_path / "short.txt", "--seq-len", 40]
    assert "Give --tokens too" in cli.error(*command, "--data", "self")
    assert cli(*command, *data, "--dry-run", "--tokens", 1000)["tokens"] == 1000
    planned, found = cli(*command, *data, "--dry-run"), cli(*command, *data)
    assert planned["tokens"] == found["tokens"] == 1800 and planned["steps"] == found["steps"]


def test_a_revision_is_read_from_the_hub_cache(cli, checkpoint, text_file, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for branch, commit, variant in (("main", "a" * 40, "llama"), ("older", "b" * 40, "gpt2")):
        shutil.copytree(checkpoint(variant), repository / "snapshots" / commit)
        (repository / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    options = ["--out", tmp_path / "out", "--data", text_file, "--tokens", 64, "--set", "held_out_tokens=0"]
    assert "at revision 'newer'" in cli.error("finetune", "someone/tiny", *options, "--revision", "newer")
    assert "local path" in cli.error("finetune", checkpoint(), *options, "--revision", "older")
    cli("finetune", "someone/tiny", *options, "--revision", "older", "--set", "distill=1")
    assert (
        load_file(tmp_path / "out/model.safetensors").keys()
        == load_file(checkpoint("gpt2") / "model.safetensors").keys()
    )
    assert "model has changed" in cli.error("finetune", "someone/tiny", *options, "--set", "distill=1", "--resume")
