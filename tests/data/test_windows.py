import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import chain

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import relufy
import tiny
from relufy.data import readers
from relufy.data import sampled as sampling
from relufy.data.corpus import Corpus
from relufy.data.shards import find_source
from relufy.data.stream import Encoder, TokenStream
from relufy.data.windows import Windows
from relufy.formats.storage import metadata_of
from relufy.hardware import Compute
from relufy.progress import silent

PLAIN, WITH_BOS = tiny.make_tokenizer(), tiny.make_tokenizer(bos=True)
TEXTS = tiny.documents(6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for index in range(3):
        (folder / f"{index}.json").write_text(json.dumps(TEXTS[2 * index : 2 * index + 2]))
    return folder


def open_windows(names, length, tokenizer=PLAIN):
    return Windows(
        [TokenStream(find_source(str(name)).shards, Encoder(tokenizer, tiny.VOCAB), None) for name in names], length
    )


def as_lists(windows):
    return [window.tolist() for window in windows]


@given(piece_chars=st.integers(12, 700))
def test_packing_does_not_depend_on_the_piece_size(folder, piece_chars):
    expected = [token for text in TEXTS for token in (*PLAIN.encode(text), 1)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "PIECE_CHARS", piece_chars)
        windows = open_windows([folder], 50).take(10**6)
    assert torch.cat(windows).tolist() == expected and {len(window) for window in windows[:-1]} == {50}


@given(length=st.integers(2, 60), first=st.integers(0, 1200), bos=st.booleans())
def test_a_restored_position_continues_exactly(folder, length, first, bos):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "PIECE_CHARS", 100)
        original, resumed = (
            open_windows([folder, folder / "1.json"], length, WITH_BOS if bos else PLAIN) for _ in "ab"
        )
        original.take(first)
        resumed.restore(json.loads(json.dumps(original.state())))
        assert as_lists(resumed.take(10**6)) == as_lists(original.take(10**6))
        assert resumed.state() == original.state()


@given(length=st.integers(3, 90))
def test_one_bos_leads_each_window_of_a_model_that_expects_it(folder, length):
    assert all(window[0] == 0 != window[1] for window in open_windows([folder], length, WITH_BOS).take(10**6))


def test_sources_are_read_round_robin(folder):
    windows = open_windows([folder / "0.json", folder / "2.json"], 10).take(20)
    assert as_lists(windows) == [PLAIN.encode(TEXTS[0])[:10], PLAIN.encode(TEXTS[4])[:10]]


def test_chat_rows_go_through_the_template(tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "a cat"}]}))
    (window,) = open_windows([tmp_path], 90, WITH_BOS).take(90)
    assert WITH_BOS.decode(window) == "<s>user: a cat\n</s>"


def sampled(path, split="train", seed=0, dtype=None, windows=16):
    corpus = Corpus(metadata_of(str(path)), ["self"], None, None)
    return torch.stack(corpus.read(split, windows * tiny.CONTEXT, seed, Compute.choose(dtype=dtype), silent))


def test_self_text_follows_the_original_models_distribution(checkpoint):
    # The other samples are chats or start from a prompt.
    ids = sampled(checkpoint("llama", 2), windows=32).unflatten(0, (4, 4, 2))[:, 0].flatten(0, 1)
    with torch.no_grad():
        log_p = relufy.load_model(checkpoint("llama"))(ids).logits[:, :-1].log_softmax(-1)
    surprise, entropy = -log_p.gather(2, ids[:, 1:, None]).mean(), -(log_p.exp() * log_p).sum(-1).mean()
    assert abs(surprise - entropy) < 0.15


def test_half_of_a_chat_models_sampled_text_is_chat(checkpoint, tmp_path):
    texts = PLAIN.batch_decode(sampled(checkpoint()))
    assert sum(text.startswith("<s>user: ") and "\nassistant:" in text for text in texts) == 8
    assert len(set(texts)) == 16
    (tiny.make_model(tmp_path) / "chat_template.jinja").unlink()
    assert not any("user: " in text for text in PLAIN.batch_decode(sampled(tmp_path)))


class ThreadReaders:
    """Simulates several processes with threads that all-reduce their lists."""

    def __init__(self, rank, shared, barrier):
        self.rank, self.count, self._shared, self._barrier = rank, barrier.parties, shared, barrier

    def total(self, values):
        self._shared[self.rank] = values
        self._barrier.wait()
        summed = [sum(each) for each in zip(*self._shared.values(), strict=True)]
        self._barrier.wait()
        return summed


@settings(max_examples=30)
@given(shards=st.integers(1, 9), count=st.integers(1, 3), length=st.integers(2, 60), batch=st.integers(100, 900))
def test_data_shards_hold_each_document_once_and_batches_ignore_the_number_of_processes(
    checkpoint, folder, shards, count, length, batch
):
    corpus = Corpus(metadata_of(str(checkpoint())), [str(folder)], None, length)
    sources = [source.shards for source in corpus.sources.values()]
    documents = "".join(PLAIN.decode(stream.window(10**6)) for stream in corpus.streams(sources, shards))
    assert sorted(documents.split("</s>")[:-1]) == sorted(TEXTS)

    def read(readers=None):
        windows, found = Windows(corpus.streams(sources, shards), length, readers), []
        while (share := windows.take_share(batch))[1]:
            found.append(as_lists(share[0]))
        return found, windows.state()

    shared, barrier = {}, threading.Barrier(count, timeout=60)
    with ThreadPoolExecutor(count) as pool:
        shares, states = zip(
            *pool.map(read, [ThreadReaders(rank, shared, barrier) for rank in range(count)]), strict=True
        )
    alone, state = read()
    assert [sorted(chain(*each)) for each in zip(*shares, strict=True)] == list(map(sorted, alone))
    assert list(states) == [state] * count and sum(position[3] for position in state["positions"]) == len(TEXTS)


def test_self_text_is_cached_and_differs_by_split_and_seed(checkpoint, monkeypatch):
    first = sampled(checkpoint())
    assert not torch.equal(first, sampled(checkpoint(), split="held-out"))
    assert not torch.equal(first, sampled(checkpoint(), seed=1))
    monkeypatch.delattr("relufy.data.sampler.open_blocks")
    assert torch.equal(first, sampled(checkpoint("llama", 1)))


def test_self_text_reports_a_missing_original(cli, text_file, tmp_path):
    # No other test creates an identical model that could be found instead.
    original = tiny.make_model(tmp_path / "in", initializer_range=0.22)
    cli("convert", original, "--out", tmp_path / "out", "--no-repair", "--data", text_file)
    shutil.rmtree(tmp_path / "in")
    assert "samples from the original model" in cli.error("measure-sparsity", tmp_path / "out")


def test_a_long_chat_is_tokenized_only_as_far_as_it_is_read(tmp_path, monkeypatch):
    messages, tokenizer, seen = [{"role": "user", "content": "the cat " * 10**6}], tiny.make_tokenizer(), []
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **options: seen.append(len(text)) or encode(text, **options))
    (window,) = open_windows([tmp_path], 90, tokenizer).take(90)
    assert window.tolist() == encode("<s>user: " + "the cat " * 90)[:90] and sum(seen) < 2 * readers.PIECE_CHARS


def test_self_text_is_sampled_again_for_a_damaged_file_but_not_on_another_day(tmp_path, monkeypatch):
    class Later(datetime):
        now = classmethod(lambda cls: cls(2099, 9, 9))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model, loads, load = tiny.make_model(tmp_path / "model"), [], sampling.open_sampler
    (model / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + tiny.CHAT_TEMPLATE)
    monkeypatch.setattr(sampling, "open_sampler", lambda *args, **options: loads.append(1) or load(*args, **options))
    first = sampled(model)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Later)
    assert torch.equal(sampled(model), first) and len(loads) == 1
    next((tmp_path / "cache/relufy/self").iterdir()).write_bytes(b"")
    assert torch.equal(sampled(model), first) and len(loads) == 2
    assert torch.equal(sampled(model, dtype="bf16"), first)  # The int8 copy computes the same for any dtype.
