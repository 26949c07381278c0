import re
import shutil
from dataclasses import replace

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import relufy
import tiny
from relufy.models.checkpoint.card import model_card
from relufy.models.checkpoint.loading import load_config
from relufy.models.families.table import family_of
from relufy.models.history import history_of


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


def test_model_names_are_escaped(checkpoint):
    config = load_config(str(checkpoint("llama", 1)))
    history, family = history_of(config), family_of(config)
    assert (
        ModelCard(model_card(replace(history, original="org/no", original_fingerprint=None), family)).data.base_model
        == "org/no"
    )
    shown = MarkdownIt().render(ModelCard(model_card(replace(history, original="`<b>*x*"), family)).text)
    assert "<code>`&lt;b&gt;*x*</code>" in shown


def test_a_users_own_readme_is_preserved(cli, checkpoint, text_file, tmp_path):
    cli("export", checkpoint(), "--out", tmp_path)
    shutil.copy(text_file, tmp_path / "README.md")
    cli("convert", checkpoint(), "--out", tmp_path, "--no-repair", "--data", text_file, "--overwrite")
    assert (tmp_path / "README.md").read_bytes() == text_file.read_bytes()
