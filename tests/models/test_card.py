import re
import shutil
from dataclasses import replace

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import relufy
import tiny
from relufy.models.checkpoint.card import write_checkpoint_card
from relufy.models.checkpoint.loading import load_config
from relufy.models.history import history_of
from relufy.output import Output


def test_the_card_lists_each_step_and_the_perplexity_change(cli, checkpoint, text_file, tmp_path):
    data = ["--data", text_file, "--tokens", 1000]
    result = cli("convert", checkpoint(), "--out", tmp_path / "a", *data)
    loss = cli("finetune", tmp_path / "a", "--out", tmp_path / "b", *data, "--lora")["loss"]
    cli("train-predictors", tmp_path / "b", "--out", tmp_path / "c", *data)
    card = ModelCard.load(tmp_path / "c/README.md")
    cost = f"from {result['perplexity_before']:,.2f} to {result['perplexity_after']:,.2f}"
    assert all(words in card.text for words in ("Repaired on 1,000", cost, "LoRA", f"{loss:.3f}", "predictors"))
    assert card.data.tags == ["relufy"] and str(checkpoint().parent) not in card.content


@pytest.mark.parametrize("stage", [1, 2])
def test_the_cards_loading_example_works(checkpoint, stage):
    path, names = checkpoint("llama", stage), {}
    (program,) = re.findall(r"```python\n(.*?)```", (path / "README.md").read_text(), re.DOTALL)
    exec(program.replace("MODEL", str(path)), names)
    tiny.assert_near(*(tiny.logits_of(model, [5, 6]) for model in (names["model"], relufy.load_model(path))))


def test_model_names_are_escaped(checkpoint, tmp_path):
    def card(**changes):
        write_checkpoint_card(tmp_path, path, replace(history_of(load_config(path)), **changes), False, False)
        return ModelCard.load(tmp_path / "README.md")

    path = str(checkpoint("llama", 1))
    assert card(original="org/no", original_fingerprint=None).data.base_model == "org/no"
    assert "<code>`&lt;b&gt;*x*</code>" in MarkdownIt().render(card(original="`<b>*x*").text)


@pytest.fixture(scope="module")
def licensed(tmp_path_factory):
    folder = tiny.make_model(tmp_path_factory.mktemp("licensed"))
    (folder / "LICENSE.txt").write_text("The terms.")
    (folder / "USE_POLICY.md").write_text("The policy.")
    (folder / "NOTICE").symlink_to(folder / "config.json")
    metadata = "license: other\r\nlicense_name: 'a: b'\r\nlanguage: [en, 'no']\r\nmodel-index: []"
    (folder / "README.md").write_bytes(f"\ufeff---\r\n{metadata}\r\n---\r\n# The original".encode())
    return folder


@pytest.mark.parametrize(
    "command",
    [
        ["export", "--weights", "int4"],
        ["finetune"],
        ["train-predictors"],
        pytest.param(["compress", "--bits", 4], marks=pytest.mark.slow),
        pytest.param(["optimize"], marks=pytest.mark.slow),
    ],
    ids=lambda command: command[0],
)
def test_every_result_inherits_the_license_and_names_its_data(cli, licensed, text_file, tmp_path, command):
    data, out = ["--data", text_file, "--tokens", 2048], tmp_path / "out"
    cli("convert", licensed, "--out", tmp_path / "relu", *data)
    result = cli(*command, tmp_path / "relu", "--out", out, *data)
    card = ModelCard.load(out / "README.md")
    assert (card.data.license, card.data.license_name, card.data.language) == ("other", "a: b", ["en", "no"])
    assert [(out / each).read_text() for each in ("LICENSE.txt", "USE_POLICY.md")] == ["The terms.", "The policy."]
    assert not (out / "NOTICE").exists()
    assert card.text.count("`text.jsonl`") == 2 and "model-index" not in card.content
    assert str(tmp_path.parent) not in card.content + next(out.glob("[cm]*[gt].json")).read_text()
    assert all(f"| {level['kl']:.3f} |" in card.text for level in result.get("levels", ()))
    for option in re.findall(r"`--max-kl ([\d.]+)`", card.text):
        assert relufy.Engine.load(out, max_kl=float(option)).manifest.level.kl == pytest.approx(float(option), abs=1e-4)


def test_a_checkpoint_without_a_license_takes_its_originals(cli, licensed, text_file, tmp_path):
    cli("convert", licensed, "--out", tmp_path / "relu", "--no-repair", "--data", text_file)
    for name in "LICENSE.txt", "USE_POLICY.md", "README.md":
        (tmp_path / "relu" / name).unlink()
    cli("export", tmp_path / "relu", "--out", tmp_path / "out")
    assert (
        ModelCard.load(tmp_path / "out/README.md").data.license == "other" and (tmp_path / "out/LICENSE.txt").exists()
    )


def test_a_card_is_written_even_if_the_input_has_gone(checkpoint, tmp_path, caplog):
    history = history_of(load_config(str(checkpoint("llama", 1))))
    write_checkpoint_card(tmp_path, str(tmp_path / "gone"), history, False, False)
    assert "Repaired on" in (tmp_path / "README.md").read_text() and "may lack its license" in caplog.text


def test_a_users_own_readme_and_license_are_preserved(cli, checkpoint, licensed, text_file, tmp_path):
    cli("export", checkpoint(), "--out", tmp_path)
    Output(tmp_path).remove(["README.md"])  # The exports of earlier releases have no card.
    for name in "README.md", "LICENSE.txt":
        shutil.copy(text_file, tmp_path / name)
    cli("convert", licensed, "--out", tmp_path, "--no-repair", "--data", text_file, "--overwrite")
    assert (tmp_path / "README.md").read_bytes() == (tmp_path / "LICENSE.txt").read_bytes() == text_file.read_bytes()
