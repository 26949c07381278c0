import errno
import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest

import relufy
from relufy import UserError
from relufy.output import open_output, recover


def visible(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def write(folder, overwrite=False, **files):
    with open_output(folder, [], overwrite=overwrite) as output, output.staged(replace=True) as staging:
        for name, content in files.items():
            (staging / f"{name}.json").write_text(content)


def test_overwrite_replaces_our_files_and_keeps_the_users(tmp_path):
    write(tmp_path, config="old", stale="old")
    (tmp_path / "notes.json").write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        write(tmp_path, config="new")
    write(tmp_path, overwrite=True, config="new")
    assert visible(tmp_path) == {"config.json": b"new", "notes.json": b"mine"}
    with pytest.raises(UserError, match=r"notes\.json is in the way"):
        write(tmp_path, overwrite=True, config="newer", notes="ours")
    assert visible(tmp_path) == {"config.json": b"new", "notes.json": b"mine"}


@pytest.mark.parametrize("command", ["convert", "finetune", "export"])
def test_the_users_folders_and_the_input_are_refused(cli, checkpoint, tmp_path, command):
    (tmp_path / "config.json").write_text("mine")
    model = checkpoint("llama", 1)
    before = visible(model)
    assert "not empty" in cli.error(command, model, "--out", tmp_path)
    assert "relufy did not write it" in cli.error(command, model, "--out", tmp_path, "--overwrite")
    assert "is a file" in cli.error(command, model, "--out", tmp_path / "config.json", "--overwrite")
    assert "holds the input model" in cli.error(command, model, "--out", model, "--overwrite")
    assert os.listdir(tmp_path) == ["config.json"] and visible(model) == before


def test_a_second_writer_is_refused(tmp_path):
    with open_output(tmp_path, [], overwrite=False), pytest.raises(UserError, match="Another relufy command"):
        write(tmp_path, config="second")


def test_a_record_cannot_point_outside_its_folder(tmp_path):
    write(tmp_path / "out", config="old")
    (tmp_path / "precious").write_text("mine")
    record = {"format_version": 1, "files": ["config.json", "../precious", str(tmp_path / "precious")]}
    (tmp_path / "out" / ".relufy" / "files.json").write_text(json.dumps(record))
    write(tmp_path / "out", overwrite=True, config="new")
    assert (tmp_path / "precious").exists()


def overwrite_and_die(folder, renames):
    real, countdown = Path.replace, iter(range(renames))

    def replace(self, target):
        if next(countdown, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(self, target)

    Path.replace = replace
    write(folder, overwrite=True, a="new", config="new", z="new")


@pytest.mark.parametrize("renames", range(6))
def test_a_kill_at_any_point_leaves_the_old_model_or_the_new_one(tmp_path, renames):
    write(tmp_path, a="old", config="old", stale="old", z="old")
    old, new = visible(tmp_path), dict.fromkeys(["a.json", "config.json", "z.json"], b"new")
    child = multiprocessing.get_context("fork").Process(target=overwrite_and_die, args=(tmp_path, renames))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert visible(tmp_path) == old or "config.json" not in visible(tmp_path)
    recover(tmp_path)
    assert visible(tmp_path) == (old if renames < 2 else new)
    write(tmp_path, overwrite=True, config="again")
    assert visible(tmp_path) == {"config.json": b"again"}


@pytest.mark.parametrize(
    ("failure", "message"),
    [(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "disk is full"), (MemoryError(), "not enough memory")],
)
def test_a_shortage_is_exit_code_1_and_keeps_the_old_output(cli, checkpoint, tmp_path, monkeypatch, failure, message):
    cli("export", checkpoint(), "--out", tmp_path)
    before = visible(tmp_path)

    def fail(*_):
        raise failure

    monkeypatch.setattr("relufy.formats.groups.save", fail)
    assert message in cli.error("export", checkpoint(), "--out", tmp_path, "--overwrite", code=1)
    assert visible(tmp_path) == before


def test_a_command_that_reads_an_output_completes_a_move_that_failed(cli, checkpoint, tmp_path, monkeypatch):
    cli("export", checkpoint(), "--out", tmp_path)
    real = Path.replace

    def replace(self, target):
        if self.name == "outer.safetensors":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        cli.error("export", checkpoint("llama", 1), "--out", tmp_path, "--overwrite", code=1)
    assert relufy.Engine.load(tmp_path, backend="reference").manifest.activation == "relu"


@pytest.mark.parametrize("command", ["convert", "finetune", "compress", "export", "train-predictors"])
def test_no_input_can_be_the_output(cli, checkpoint, text_file, tmp_path, command):
    out, model = tmp_path / "out", tmp_path / "model"
    cli("convert", checkpoint("opt"), "--out", out, "--data", text_file)  # It has ReLU, so this is a plain copy.
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps({key: value for key, value in config.items() if key != "relufy"}))
    cli("convert", out, "--out", model, "--data", text_file, "--stage", 2, "--no-repair")
    shutil.copy(text_file, out / "notes.jsonl")
    (tmp_path / "links").mkdir()
    for file in out.glob("*.*"):
        (tmp_path / "links" / file.name).symlink_to(file)
    before, options, other = visible(out), ["--out", out, "--overwrite", "--data"], checkpoint("llama", 1)
    assert "holds the original model" in cli.error(command, model, *options, text_file)
    assert "holds the input model" in cli.error(command, tmp_path / "links", *options, text_file)
    assert "holds the data" in cli.error(command, other, *options, out / "notes.jsonl")
    if command in ("finetune", "compress"):
        assert "holds the teacher" in cli.error(command, other, *options, text_file, "--set", f"teacher={out}")
    assert visible(out) == before


@pytest.mark.parametrize("folder", ["..", "partial"])
def test_a_journal_cannot_reach_outside_its_folder(tmp_path, folder):
    write(tmp_path / "out", config="old")
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "out/.relufy/partial").symlink_to(tmp_path)
    journal = {"format_version": 1, "folder": folder, "new": ["precious"], "stale": [], "replace": True}
    (tmp_path / "out/.relufy/moving.json").write_text(json.dumps(journal))
    with pytest.raises(UserError, match="leads outside"):
        recover(tmp_path / "out")
    assert (tmp_path / "precious").exists() and visible(tmp_path / "out") == {"config.json": b"old"}
