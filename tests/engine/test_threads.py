import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import relufy
import tiny
from relufy.engine import lazy_prefill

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
    engine._decoder.cache.keys.fill_(torch.nan)
    steps = zip(*(engine.stream(ids, 30, ignore_eos=True) for ids in PROMPTS), strict=True)
    assert list(map(list, zip(*steps, strict=True))) == alone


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
