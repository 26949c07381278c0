import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import relufy
import tiny
from relufy.cache import cache_folder
from relufy.models.tokenizer.quick import QuickTokenizer


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def export(request, cli, tmp_path_factory):
    model = tiny.make_model(tmp_path_factory.mktemp("model"), tokenizer=False)
    (tiny.make_tokenizer(bos=True) if request.param == "bytes" else tiny.make_piece_tokenizer()).save_pretrained(model)
    return cli("export", model, "--out", tmp_path_factory.mktemp("export"))["out"]


def test_encoding_and_decoding_match_transformers(export):
    whole, (_, quick) = AutoTokenizer.from_pretrained(export), (QuickTokenizer(export) for _ in range(2))

    @given(st.lists(st.sampled_from(["<s>", "</s>", " ", "cat", " .", "é", "🙂", "\n"])).map("".join), st.booleans())
    def check(text, special):
        ids = whole.encode(text, add_special_tokens=special)
        assert quick.encode(text, add_special_tokens=special) == ids
        assert quick.decode(ids, special) == whole.decode(ids, special, clean_up_tokenization_spaces=False)

    check()
    assert "whole" not in vars(quick) and quick.eos_token_id == whole.eos_token_id


def test_an_edited_export_or_a_corrupt_cache_still_matches_transformers(export, tmp_path):
    QuickTokenizer(folder := str(shutil.copytree(export, tmp_path / "copy")))
    for file in (cache_folder() / "tokenizers").iterdir():
        file.write_bytes(file.read_bytes()[:99])
    before = QuickTokenizer(folder).encode("a</s>")
    config = tmp_path / "copy/tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"split_special_tokens": True}))
    for _ in range(2):
        assert QuickTokenizer(folder).encode("a</s>") == AutoTokenizer.from_pretrained(folder).encode("a</s>") != before
    (tmp_path / "copy/tokenizer.json").write_text("{")
    with pytest.raises(relufy.UserError, match="may be damaged"):
        QuickTokenizer(folder)


@pytest.mark.slow
def test_a_later_run_of_an_export_does_not_import_transformers(cli, export):
    program = "import sys; sys.modules['transformers'] = None; from relufy.cli.main import main; main()"
    expected = cli(*(command := ["run", export, "--prompt", "a cat"]))["text"]
    assert json.loads(subprocess.check_output([sys.executable, "-c", program, *command, "--json"]))["text"] == expected
