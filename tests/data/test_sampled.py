"""`self` text covers other languages and code, and its cache is keyed, verified and optional."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import tiny
from relufy.data.corpus import Corpus
from relufy.formats.storage import metadata_of
from relufy.hardware import Compute
from relufy.progress import silent


def sampled(model, split="train", windows=32):
    corpus = Corpus(metadata_of(str(model)), ["self"], None, None)
    return torch.stack(corpus.read(split, windows * tiny.CONTEXT, 0, Compute.choose("cpu"), silent))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("split", "words"),
    [("train", ["Stadt", "Город", "城市", "المدينة", "import os"]), ("held-out", ["Fahrrad", "Учёные", "科学家"])],
)
def test_it_has_other_languages_and_code(checkpoint, split, words):
    text = "".join(tiny.make_tokenizer().batch_decode(sampled(checkpoint(), split)))
    assert [word for word in words if word not in text] == []


def test_a_long_run_does_not_see_the_same_paragraphs_over_and_over(checkpoint):
    texts = tiny.make_tokenizer().batch_decode(sampled(checkpoint(), windows=12 * 32))
    assert sum("Die Stadt liegt am" in text for text in texts) > 4
    assert sum("Ufer des Flusses" in text for text in texts) == 2


def test_a_zeroed_tail_is_sampled_again(checkpoint, cache):
    first = sampled(checkpoint())
    (file,) = (each for each in (cache / "relufy/self").rglob("*") if each.is_file())
    file.write_bytes(file.read_bytes()[:-2000] + bytes(2000))
    assert torch.equal(sampled(checkpoint()), first)


def test_a_changed_tokenizer_is_sampled_for_afresh(cache, tmp_path):
    model = tiny.make_model(tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    before = sampled(model)
    stored = json.loads((model / "tokenizer.json").read_bytes())
    (model / "tokenizer.json").write_text(json.dumps(stored | {"normalizer": {"type": "Lowercase"}}))
    after = sampled(model)
    shutil.rmtree(cache)
    assert torch.equal(after, sampled(model)) and not torch.equal(after, before)


def test_the_cache_is_optional(checkpoint, cache, monkeypatch):
    def homeless():
        raise RuntimeError("Could not determine home directory.")

    first = sampled(checkpoint())
    shutil.rmtree(cache)
    cache.write_text("A file in the folder's place stops even root from writing.")
    assert torch.equal(sampled(checkpoint()), first)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(Path, "home", homeless)
    assert torch.equal(sampled(checkpoint()), first)
