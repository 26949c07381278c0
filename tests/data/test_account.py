"""Every file and row given to --data is either read or reported as skipped."""

import json
import shutil

import pytest

import tiny

TEXTS = tiny.documents(12)


def measure(cli, model, *data, tokens="1M"):
    shown = cli.raw("measure-sparsity", model, *(f"--data={each}" for each in data), "--tokens", tokens, "--json")
    assert shown.exit_code == 0, shown.stderr
    return json.loads(shown.stdout), shown.stderr


def test_a_typical_data_folder_is_read(cli, checkpoint, tmp_path):
    folder, elsewhere = tmp_path / "notes", tmp_path / "elsewhere"
    files = [*(folder / f"{index}.md" for index in range(9)), folder / "LICENSE.txt", folder / "_posts/a.md"]
    for file, text in zip([*files, elsewhere / "b.txt"], TEXTS, strict=True):
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
    for name, target in ("linked", elsewhere), ("loop", folder), ("broken.txt", tmp_path / "gone"):
        (folder / name).symlink_to(target)
    for name, content in ("empty.txt", ""), ("blank.md", "\n"), ("slides.pdf", "%PDF"), (".hidden.txt", "a"):
        (folder / name).write_text(content)
    result, told = measure(cli, checkpoint(), folder)
    assert result["tokens"] == pytest.approx(sum(len(ids) + 1 for ids in tiny.make_tokenizer()(TEXTS).input_ids), abs=1)
    assert "Read 12 documents from 12 of 12 files." in told and result["data"]["files_left_out"] == 6
    for name, why in ("empty.txt", "is empty"), ("slides.pdf", "known format"), ("broken.txt", "broken link"):
        assert any(name in line and why in line for line in told.splitlines())
    assert measure(cli, checkpoint(), folder / "*")[0]["data"]["documents"] == 12
    assert "Read 1 document from 1 of 12 files." in measure(cli, checkpoint(), folder, tokens=8)[1]


def test_a_dataset_card_and_blank_rows_are_reported_as_skipped(cli, checkpoint, tmp_path):
    rows = [{"text": TEXTS[0]}, *[{"text": None, "instruction": "a"}] * 3, {"text": "b", "content": "c"}, {"text": " "}]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "README.md").write_text("About")
    _, told = measure(cli, checkpoint(), tmp_path)
    assert "README.md: it describes the data" in told and "line 2, with the columns text, instruction" in told
    assert "both 'content' and 'text', of which the first is read (see line 5)" in told
    assert "Read 2 documents from 1 of 1 file, and skipped 4 rows with no text." in told


def test_no_text_at_all_is_an_error(cli, checkpoint, text_file, tmp_path):
    (tmp_path / "a.txt").touch()
    (tmp_path / "b.csv").write_text("text\n")
    message = cli.error("measure-sparsity", checkpoint(), "--data", tmp_path)
    assert "a.txt: it is empty" in message and "b.csv: it holds no text" in message
    assert "a.txt: it is empty" in measure(cli, checkpoint(), tmp_path / "a.txt", text_file, tokens=64)[1]


@pytest.mark.parametrize(
    "command", ["convert --stage 2", "finetune", "compress", "evaluate", "train-predictors", "export --weights int4"]
)
def test_every_command_reports_what_it_read(cli, checkpoint, tmp_path, command):
    (tmp_path / "a.json").write_text(json.dumps(TEXTS))
    options = ["--data", tmp_path / "a.json", "--tokens", "4k", *["--out", tmp_path / "out"] * (command != "evaluate")]
    assert "Read 12 documents from 1 of 1 file." in cli.raw(*command.split(), checkpoint("llama", 1), *options).stderr


def test_a_token_outside_the_vocabulary_is_reported(cli, text_file, tmp_path):
    model, tokenizer = tiny.make_model(tmp_path / "model", vocab_size=290), tiny.make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(model)
    (tmp_path / "a.txt").write_text("a <pad> cat")
    assert "'<pad>', whose id 290" in cli.error("evaluate", model, "--data", tmp_path / "a.txt")


def test_budgets_that_cannot_work_are_refused(cli, checkpoint, text_file, tmp_path):
    options = [checkpoint(), "--out", tmp_path / "out", "--data", text_file, "--tokens", 2]
    for command in "convert", "convert --activation threshold", "export --weights int4", "compress":
        assert "2 tokens are too few" in cli.error(*command.split(), *options)
    assert "the most is 100,000,000" in cli.error("evaluate", checkpoint(), "--tokens", "30B")


def test_no_escape_byte_or_password_reaches_the_terminal(cli, checkpoint, text_file, tmp_path):
    (tmp_path / "a.csv").write_text("id,\x1b[2Jbody\n1,a\n")
    assert "\\x1b[2Jbody" in cli.error("evaluate", checkpoint(), "--data", tmp_path / "a.csv")
    shutil.copy(text_file, tmp_path / "a.csv").rename(tmp_path / "a.jsonl")
    (tmp_path / "\x1b[2J.pdf").touch()
    assert "\\x1b[2J.pdf" in measure(cli, checkpoint(), tmp_path, tokens=8)[1]
    assert "secret" not in cli.error("evaluate", checkpoint(), "--data", "https://me:secret@127.0.0.1/a.txt")


def test_a_role_that_the_template_drops_is_reported(cli, tmp_path):
    template = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"
    (tiny.make_model(tmp_path / "model") / "chat_template.jinja").write_text(template)
    (tmp_path / "a.jsonl").write_text('[{"role": "human", "content": "a cat"}, {"role": "assistant", "content": "a"}]')
    assert "role 'human'" in cli.error("evaluate", tmp_path / "model", "--data", tmp_path / "a.jsonl")
