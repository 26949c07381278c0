"""Each command's "Next:" line works as it is printed, on the text that the user gave."""

import json
import shlex

import pytest

import tiny


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "my text.jsonl"
    path.write_text("\n".join(json.dumps({"body": text, "note": "no"}) for text in tiny.documents(40)))
    return ["--data", str(path), "--text-column", "body", "--seq-len", "48"]


def follow(cli, *words):
    """Run a command, and return the one that it suggests."""
    shown = cli.raw(*words)
    assert shown.exit_code == 0, shown.stderr
    return shlex.split(shown.stdout.partition("Next: relufy")[2])


@pytest.mark.parametrize(
    ("stage", "words", "suggested"),
    [
        (0, ["convert", "--no-repair"], "finetune"),
        (0, ["convert", "--activation", "threshold", "--sparsity", 0.1], "export"),
        (1, ["finetune"], "export"),
        (1, ["finetune", "--lr", 3], "evaluate"),
        pytest.param(1, ["compress"], "evaluate", marks=pytest.mark.slow),
        pytest.param(1, ["train-predictors", "--weights", "int4"], "export", marks=pytest.mark.slow),
    ],
)
def test_a_hint_keeps_the_data_and_names_a_free_folder(cli, checkpoint, data, tmp_path, stage, words, suggested):
    for taken in "out-export", "out-tuned":
        tiny.make_model(tmp_path / taken)
    hint = follow(cli, *words, checkpoint("llama", stage), "--out", tmp_path / "out", *data, "--tokens", "2k")
    assert hint[0] == suggested and shlex.join(data) in shlex.join(hint)
    assert cli(*hint)["data"]["files"] == 1


def test_an_export_without_a_tokenizer_is_given_no_prompt(cli, tmp_path):
    hint = follow(cli, "export", tiny.make_model(tmp_path / "in", tokenizer=False), "--out", tmp_path / "out")
    assert cli(*hint)
