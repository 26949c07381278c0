import json
from collections import Counter

import numpy as np
import pytest

import tiny
from relufy.data.shards import SampledShard, find_source
from relufy.data.stream import Encoder, TokenStream
from relufy.data.windows import Windows

TOKENIZER, TEXTS = tiny.make_tokenizer(), tiny.documents(24)


@pytest.fixture
def opened(tmp_path):
    """Two streams share two files and a batch of samples. The first tokens are held out."""
    for index in range(2):
        (tmp_path / f"{index}.json").write_text(json.dumps(TEXTS[index::2]))
    shards = [*find_source(str(tmp_path)).shards, SampledShard("self", np.arange(2, 42).reshape(4, 10))]

    def open_windows(epochs, seed=0, held_out=200, length=10**4):
        """By default a stream is one window, so that no single token is left over and dropped."""
        streams = [TokenStream(shards, Encoder(TOKENIZER, tiny.VOCAB), None, (part, 2), seed=seed) for part in (0, 1)]
        windows = Windows(streams, 20)
        windows.take(held_out)
        windows.length = length
        windows.repeat(epochs)
        return windows

    return open_windows


def ids_in(windows):
    return [token for window in windows for token in window.tolist()]


@pytest.mark.parametrize("held_out", [0, 200, 1400])
def test_each_epoch_has_all_but_the_held_out_text_in_a_new_order(opened, held_out):
    once, thrice = (ids_in(opened(epochs, held_out=held_out).take(10**6)) for epochs in (1, 3))
    first, second, third = np.split(np.array(thrice), 3)
    assert first.tolist() == once and Counter(first) == Counter(second) == Counter(third)
    assert (first != second).any() and (second != third).any()


def test_without_shuffling_the_order_repeats(opened):
    assert ids_in(opened(2, seed=None).take(10**6)) == 2 * ids_in(opened(1, seed=None).take(10**6))


def test_a_restored_position_continues_in_its_epoch(opened):
    windows, states, batches = opened(3, length=20), [], []
    while not batches or batches[-1]:
        states.append(windows.state())
        batches.append(ids_in(windows.take(700)))
    assert states[-1]["epoch"] == 2 and sum(position[3] for position in states[-1]["positions"]) == len(TEXTS) + 4
    for state, batch in zip(states, batches, strict=True):
        (resumed := opened(3, length=20)).restore(state)
        assert ids_in(resumed.take(700)) == batch
