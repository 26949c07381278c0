import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

import relufy
import tiny
from relufy.engine.extras import lazy_prefill
from relufy.engine.sampling.params import SamplingParams

PROMPTS = [tiny.token_ids(length, seed=length) for length in (3, 20, 41, 9)]


def test_each_thread_gets_its_own_result(checkpoint):
    engine = relufy.Engine.load(checkpoint("llama", 1))
    calls = [
        lambda ids: engine.generate(ids, 40, ignore_eos=True),
        lambda ids: list(engine.stream(ids, 40, temperature=1, seed=0, ignore_eos=True)),
        lambda ids: engine.logits(ids).tolist(),
    ]
    jobs = [(call, ids) for ids in PROMPTS for call in calls]
    expected = [call(ids) for call, ids in jobs]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda job: job[0](job[1]), jobs * 3)) == expected * 3


@pytest.mark.parametrize("kind", ["thresholds", "heads", "lazy"])
def test_streams_that_are_open_together_give_what_each_gives_alone(checkpoint, predicted, monkeypatch, kind):
    monkeypatch.setattr(lazy_prefill, "FEWEST", 8)
    monkeypatch.setattr(lazy_prefill, "LATEST", 2)
    path = predicted("llama", 1, "--heads") if kind == "heads" else checkpoint("llama", 1, activation="threshold")
    engine = relufy.Engine.load(path, lazy="1:0.3" if kind == "lazy" else False)
    alone = [engine.generate(ids, 30, ignore_eos=True) for ids in PROMPTS]
    steps = zip(*(engine.stream(ids, 30, ignore_eos=True) for ids in PROMPTS), strict=True)
    assert list(map(list, zip(*steps, strict=True))) == alone


def test_threads_share_steps(checkpoint):
    engine, sizes, queued = relufy.Engine.load(checkpoint("llama", 1)), [], threading.Barrier(4, timeout=60)
    run, add = engine.runner.run, engine.add
    engine.runner.run = lambda chunks, cache: sizes.append(len(chunks)) or run(chunks, cache)
    engine.add = lambda *args: (add(*args), queued.wait())[0]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda ids: engine.generate(ids, 10, ignore_eos=True), PROMPTS))
    assert sizes == 10 * [4]


def test_a_stream_that_is_closed_dropped_or_never_read_holds_no_block(checkpoint):
    engine = relufy.Engine.load(checkpoint())
    streams = [engine.stream(prompt, ignore_eos=True) for prompt in ("a cat", PROMPTS[1], PROMPTS[2])]
    next(streams[0]), next(streams[1])
    assert engine.cache.blocks_in_use == 3
    streams[0].close()
    assert engine.cache.blocks_in_use == 2
    del streams[1]
    assert engine.cache.blocks_in_use == 0 and engine.step() == []


def test_an_interrupted_step_ends_only_the_call_that_took_it(checkpoint):
    engine = relufy.Engine.load(checkpoint("llama", 1))
    expected, stream = engine.generate(PROMPTS[1], 9, ignore_eos=True), engine.stream(PROMPTS[1], 9, ignore_eos=True)
    first = next(stream)
    backend = engine.runner.eager.backend
    with patch.object(backend, "mlp", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPTS[0])
    assert [first, *stream] == expected and engine.cache.blocks_in_use == 0


def test_a_nan_ends_only_its_own_sequence(checkpoint):
    engine = relufy.Engine.load(checkpoint("falcon", 2))
    expected = engine.generate(PROMPTS[0], 9, ignore_eos=True)
    good, bad = (engine.add_request(ids, SamplingParams(9, ignore_eos=True)) for ids in PROMPTS[:2])
    engine.step()
    engine.cache.layer(0).values[:, bad.block_tables[0][0]] = float("nan")
    assert list(engine.tokens(good)) == expected
    assert bad.finish_reason == "error" and "not finite" in str(bad.error)


TWO_ENGINES = """
import sys, relufy
from concurrent.futures import ThreadPoolExecutor

def work(_):
    engine = relufy.Engine.load(sys.argv[1], threads=2)
    return [engine.generate([5], 80, ignore_eos=True) for _ in range(5)]

expected = work(0)
assert list(ThreadPoolExecutor(2).map(work, range(2))) == [expected] * 2
"""
FORKING = """
import os, sys, relufy

engine = relufy.Engine.load(sys.argv[1])
if not os.fork():
    for attempt in (lambda: engine.generate([5]), lambda: relufy.Engine.load(sys.argv[1])):
        try:
            attempt()
        except relufy.UserError as error:
            print(error, flush=True)
    os._exit(0)
assert os.wait()[1] == 0 and engine.generate([5])
"""


def python(program, model, **environment):
    words = [sys.executable, "-c", program, model]
    return subprocess.run(words, env=os.environ | environment, capture_output=True, text=True, check=True, timeout=600)


@pytest.mark.slow
def test_two_engines_share_numbas_own_pool_without_aborting(checkpoint):
    assert "slower pool" in python(TWO_ENGINES, checkpoint(), NUMBA_THREADING_LAYER="workqueue").stderr


@pytest.mark.slow
def test_a_forked_child_gets_an_error_and_is_not_killed(checkpoint):
    assert python(FORKING, checkpoint(), NUMBA_THREADING_LAYER="omp").stdout.count("'spawn'") == 2
