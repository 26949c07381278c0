"""A training run loses no work, and is never taken for another."""

import errno
import json
import os
import shutil
import signal
import time

import pytest
import torch

import tiny
from jobs import before_step, launch, metrics


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and ".relufy" not in file.parts}


@pytest.fixture
def four_steps(checkpoint, text_file, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy(text_file, tmp_path / "data")
    return [checkpoint("llama", 1), "--data", tmp_path / "data", "--tokens", 1024, "--batch-tokens", 256]


def stopped(cli, monkeypatch, *command, signal=signal.SIGTERM):
    with monkeypatch.context() as patch:
        before_step(patch, 2, lambda _: os.kill(os.getpid(), signal))
        assert "saved at step 2" in cli.error(*command, code=1)


def fill_the_disk(_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("command", ["finetune", "compress"])
@pytest.mark.slow
def test_the_old_output_lives_until_the_new_one_is_whole(cli, four_steps, tmp_path, monkeypatch, command):
    out = tmp_path / "out"
    first, second = (
        [command, *four_steps, "--save-every", 1, "--seed", seed, "--lr", lr] for seed, lr in ((0, 0.01), (1, 0.02))
    )
    cli(*first, "--out", out)
    old = contents(out)
    for mishap in (
        lambda trainer: next(iter(trainer.student.trainable().values())).data.fill_(torch.nan),
        fill_the_disk,
    ):
        with monkeypatch.context() as patch:
            before_step(patch, 3, mishap)
            cli.error(*second, "--out", out, "--overwrite", code=1)
        assert contents(out) == old
    assert cli(*first, "--out", out, "--resume")["already_done"]
    with monkeypatch.context() as patch:
        before_step(patch, 3, fill_the_disk)  # Only two steps are left.
        cli(*second, "--out", out, "--resume")
    cli(*second, "--out", tmp_path / "alone")
    assert metrics(out, "loss") == metrics(tmp_path / "alone", "loss") and not (out / ".relufy/replacement").exists()
    found, expected = (
        {file.relative_to(each): data for file, data in contents(each).items()} for each in (out, tmp_path / "alone")
    )
    assert found.keys() == expected.keys()
    assert all(found[name] == expected[name] for name in found if name.suffix == ".safetensors")


@pytest.mark.parametrize("finished", [False, True])
def test_resume_refuses_any_change_by_name_but_lets_files_move(
    cli, checkpoint, four_steps, tmp_path, monkeypatch, finished
):
    model, options = shutil.copytree(four_steps[0], tmp_path / "model"), [*four_steps[3:], "--out", tmp_path / "out"]
    file, command = tmp_path / "data/text.jsonl", ["finetune", model, "--resume", *options, "--data"]
    cli(*command, file) if finished else stopped(cli, monkeypatch, *command, file)
    assert "the model has changed" in cli.error("finetune", checkpoint("llama", 2), *command[2:], file)
    assert "dtype was float32 and is bfloat16" in cli.error(*command, file, "--dtype", "bf16")
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join(reversed(lines)))
    assert "the data has changed" in cli.error(*command, file)
    (tmp_path / "moved.jsonl").write_text("".join(lines))
    (model / "chat_template.jinja").write_text("Other")
    assert "the tokenizer has changed" in cli.error(*command, tmp_path / "moved.jsonl")
    (model / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    assert cli(*command, tmp_path / "moved.jsonl")["already_done"] == finished


@pytest.mark.parametrize("data", ["data", "data/**/*.json*"])
def test_a_run_inside_its_data_folder_resumes_after_ctrl_c(cli, four_steps, tmp_path, monkeypatch, data):
    command = ["finetune", four_steps[0], *four_steps[3:], "--data", tmp_path / data, "--resume", "--out"]
    whole = cli(*command, tmp_path / "alone")
    stopped(cli, monkeypatch, *command, tmp_path / "data/out", signal=signal.SIGINT)
    resumed = cli(*command, tmp_path / "data/out")
    assert (resumed["loss"], resumed["data"]["documents"]) == (whole["loss"], whole["data"]["documents"])


def test_a_second_ctrl_c_leaves_at_once(cli, four_steps, tmp_path, monkeypatch):
    def twice(_):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(1.1)
        os.kill(os.getpid(), signal.SIGINT)

    before_step(monkeypatch, 1, twice)
    assert cli.raw("finetune", *four_steps, "--out", tmp_path / "out").exit_code and not metrics(
        tmp_path / "out", "step"
    )


def test_the_schedule_fits_data_that_ends_before_the_budget(cli, checkpoint, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(tiny.documents(40)))
    command = ["finetune", checkpoint("llama", 1), "--data", tmp_path / "a.json", "--out"]
    result = cli(*command, tmp_path / "default")
    cli(*command, tmp_path / "exact", "--tokens", result["tokens"])
    rates = metrics(tmp_path / "default", "lr")
    assert rates == metrics(tmp_path / "exact", "lr") and max(rates) == result["lr"] > 5 * rates[-1]


def test_a_ruined_model_is_not_sent_on_to_export(cli, checkpoint, four_steps, tmp_path):
    good, ruined = (cli.raw("finetune", *four_steps, "--out", tmp_path / str(lr), "--lr", lr) for lr in (0.01, 3))
    assert "relufy export" in good.stdout and "poor" not in good.stderr
    assert "relufy export" not in ruined.stdout and "Lower --lr" in ruined.stderr


def test_a_teacher_with_other_tokens_is_refused(cli, four_steps, tmp_path):
    tiny.make_piece_tokenizer().save_pretrained(teacher := tiny.make_model(tmp_path / "teacher", tokenizer=False))
    options = ["--out", tmp_path / "out", "--set", "distill=1", "--set", f"teacher={teacher}"]
    assert "another tokenizer" in cli.error("finetune", *four_steps, *options)


# Collectives time out in 10 seconds, from the moment that both processes have started, and a save takes 12.
SLOW_SAVE = """
import datetime, time, torch
from relufy.cli.main import main
from relufy.training.loop import Loop

def slowly(*args, save=torch.save):
    time.sleep(12)
    save(*args)

def impatiently(*args, run=Loop.run):
    torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=10))
    run(*args)

torch.save, Loop.run = slowly, impatiently
main()
"""


@pytest.mark.slow
def test_other_processes_outwait_a_slow_save(four_steps, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_SAVE)
    result = launch("finetune", *four_steps, "--save-every", 3, out=tmp_path / "out", program=[tmp_path / "slow.py"])
    assert result["tokens"] == 1024
