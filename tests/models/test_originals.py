"""What users share holds nothing of their machine, and a local original is still found."""

import json
import shutil

import pytest

import tiny


@pytest.fixture
def made(cli, text_file, tmp_path, monkeypatch):
    """A checkpoint, far from its original."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    original, out = tiny.make_model(tmp_path / "private/base", hidden_size=48), tmp_path / "shared/relu"
    cli("convert", original, "--out", out, "--data", text_file, "--tokens", 256, "--no-repair")
    return original, out


def test_no_file_holds_a_path(cli, made, text_file, tmp_path):
    (original, model), shared = made, tmp_path / "shared"
    data = ["--data", shutil.copy(text_file, original.parent), "--tokens", 1024]
    tuning = ["--set", "distill=1", "--set", f"teacher={original}", "--batch-tokens", 512, "--save-every", 1]
    cli("finetune", model, "--out", shared / "tuned", *data, *tuning)
    cli("compress", shared / "tuned", "--out", shared / "small", *data)
    cli("train-predictors", shared / "tuned", "--out", shared / "predicted", *data)
    cli("export", original, "--out", shared / "plain")
    cli("export", model, "--out", shared / "gguf", "--format", "powerinfer", *data)
    cli("measure-sparsity", model, *data, "--report", shared / "report.html")
    files = [file for file in shared.rglob("*") if file.is_file()]
    assert len(files) > 40 and not [file for file in files if tmp_path.parent.name.encode() in file.read_bytes()]


def test_the_paths_of_an_earlier_release_are_not_carried_on(cli, made, tmp_path):
    original, model = made
    config = json.loads((model / "config.json").read_text())
    del config["relufy"]["original_fingerprint"]
    config["relufy"] |= {"format_version": 3, "original": str(original)}
    config["relufy"]["steps"].append({"step": "finetune", "tokens": 2, "loss": 1.0, "teacher": str(original)})
    (model / "config.json").write_text(json.dumps(config))
    cli("export", model, "--out", tmp_path / "export")
    assert "private" not in (tmp_path / "export/manifest.json").read_text()
    assert cli("evaluate", tmp_path / "export", "--tokens", 64)["data"]["sampled"]


def test_the_original_is_found_where_it_was_or_beside_the_model_and_no_other_is_taken_for_it(
    cli, made, text_file, tmp_path, monkeypatch
):
    original, model = made
    expected = cli("evaluate", model, "--tokens", 64)
    kept = shutil.copytree(original, tmp_path / "kept")
    tiny.make_model(original, hidden_size=48, initializer_range=0.1)
    tuning = ["finetune", model, "--out", tmp_path / "tuned", "--data", text_file, "--tokens", 64, "--set", "distill=1"]
    for command in ["evaluate", model], tuning:
        assert f"{original} now holds another model" in cli.error(*command)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    kept.rename(model.parent / "base")
    assert cli("evaluate", model, "--tokens", 64) == expected and cli(*tuning)["tokens"] == 64
