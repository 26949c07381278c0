"""Tests the scheduler with random arrivals, lengths and aborts, in a KV cache that is too small for all requests."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import relufy
import tiny
from relufy.engine.cache import block_pool
from relufy.engine.extras import lazy_prefill
from relufy.engine.sampling.params import SamplingParams
from relufy.engine.sequence import Request

TEXTS = [tiny.token_ids(90, seed) for seed in range(3)]


@st.composite
def requests(draw):
    """Draw a request whose prompt shares a prefix of random length with the others."""
    shared, length = draw(st.integers(0, 70)), draw(st.integers(1, 80))
    return {
        "prompt": tuple((draw(st.sampled_from(TEXTS[:2]))[:shared] + TEXTS[2])[:length]),
        "new": draw(st.integers(0, 40)),
        "kind": draw(st.sampled_from(["greedy", "sampled", "scored"])),
        "arrives": draw(st.integers(0, 12)),
        "request": draw(st.integers(0, 2)),
        "aborted": draw(st.none() | st.integers(0, 20)),
    }


def add(engine, prompt, new, kind, **_):
    if kind == "scored":
        return engine.add_scoring(prompt, new % len(prompt), prompt=new % 2)
    return engine.add_request(prompt, SamplingParams(new, temperature=float(kind == "sampled"), seed=new))


@pytest.fixture(scope="module")
def engines(checkpoint, predicted, cli, text_file, tmp_path_factory):
    @tiny.shared
    def make(kind):
        path = checkpoint("llama", 1, activation="threshold")
        if kind == "int4":
            options = ["--weights", "int4", "--data", text_file, "--tokens", 1000]
            path = cli("export", path, "--out", tmp_path_factory.mktemp("int4"), *options)["out"]
        elif kind == "predictors":
            path = predicted("llama", 1, "--heads", "--look-ahead")
        elif kind in ("gemma3", "phi3"):
            path = checkpoint(kind)
        return path

    return lambda kind, **options: relufy.Engine.load(make(kind), lazy="1:0.3" * (kind == "lazy"), **options)


@pytest.mark.parametrize(
    "kind",
    [
        "int4",
        "gemma3",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("thresholds", "predictors", "phi3", "lazy")),
    ],
)
def test_batched_output_matches_unbatched_and_every_block_is_freed(engines, monkeypatch, kind):
    """Gemma 3 mixes sliding window and full attention layers, while all layers of Phi-3 have a sliding window."""
    monkeypatch.setattr(block_pool, "FIRST_BLOCKS", 1)
    monkeypatch.setattr(lazy_prefill, "FEWEST", 30)
    monkeypatch.setattr(lazy_prefill, "LATEST", 2)
    lone = engines(kind)

    @settings(max_examples=25)
    @given(st.lists(requests(), min_size=2, max_size=7), st.integers(1, 5), st.integers(96, 250), st.integers(1, 96))
    def check(plan, sequences, room, budget):
        model = replace(lone.model, cache_tokens=room)
        engine, found = relufy.Engine(lone.name, model, replace(lone.options, max_sequences=sequences)), {}
        engine.scheduler.step_tokens, shared = budget, [Request() for _ in range(3)]
        for step in range(10_000):
            found |= {index: add(engine, **each) for index, each in enumerate(plan) if each["arrives"] == step}
            for index, sequence in found.items():
                sequence.request = shared[plan[index]["request"]]
                if plan[index]["aborted"] == step - plan[index]["arrives"]:
                    engine.abort(sequence)
            if not (stepped := engine.step()) and len(found) == len(plan):
                break
            assert len(stepped) <= sequences and all(pool.size * 16 < room + 16 for pool in engine.cache.pools.values())
        assert engine.cache.blocks_in_use == 0
        for index, sequence in found.items():
            lone.reset_prefix_cache()
            lone.wait([alone := add(lone, **plan[index])])
            if sequence.finish_reason == "abort":
                assert plan[index]["aborted"] is not None and sequence.ids == alone.ids[: len(sequence.ids)]
            else:
                assert (sequence.ids, sequence.finish_reason) == (alone.ids, alone.finish_reason)
                assert plan[index]["kind"] != "scored" or torch.equal(sequence.logits, alone.logits)

    check()


def computed_by(engine):
    """Return a list that collects the chunks of each step, as ranges of positions."""
    steps, run = [], engine.runner.run
    engine.runner.run = lambda chunks, cache: steps.append([each.positions for each in chunks]) or run(chunks, cache)
    return steps


def test_chunked_prefill_stalls_no_other_sequence(engines):
    engine = engines("thresholds")
    engine.scheduler.step_tokens, steps = 21, computed_by(engine)
    engine.add_request([5], SamplingParams(9, ignore_eos=True))
    engine.step()
    engine.add_request(TEXTS[0][:50], SamplingParams(1))
    engine.step()
    engine.wait([engine.add_request([6, 7, 8], SamplingParams(1))])
    assert steps[1:] == [[range(1, 2), range(20)], [range(2, 3), range(3), range(20, 37)]]


def test_a_step_that_scores_a_text_is_shorter_than_one_that_prefills_it(engines, monkeypatch):
    monkeypatch.setattr("relufy.engine.scheduler.MAX_LOGIT_ROWS", 30)
    engine = engines("thresholds")
    engine.scheduler.step_tokens, steps = 64, computed_by(engine)
    engine.logits(TEXTS[0][:50])
    engine.generate(TEXTS[1][:50], 1)
    assert steps == [[range(1)], [range(1, 31)], [range(31, 50)], [range(50)]]


def test_prompts_that_arrive_together_compute_their_common_prefix_once(engines):
    engine = engines("thresholds")
    steps = computed_by(engine)
    engine.generate_batch([[*TEXTS[0][:70], token] for token in (5, 6, 7)], 1)
    assert steps == [[range(71)], 2 * [range(64, 71)]]


def test_the_youngest_sequence_is_preempted_when_the_kv_cache_is_full(engines):
    engine = engines("thresholds", cache_tokens=96)
    first, second = (engine.add_request(text[:40], SamplingParams(30, ignore_eos=True)) for text in TEXTS[:2])
    engine.run_until(lambda: len(first.ids) == 50)
    assert engine.scheduler.running == [first] and list(engine.scheduler.waiting) == [second] and len(second.ids) == 49


@pytest.mark.parametrize("options", [{"max_sequences": 4}, {"cache_tokens": 160}], ids=["slots", "cache"])
def test_a_request_with_many_sequences_yields_a_slot_immediately(engines, options):
    engine = engines("thresholds", **options)
    engine.add_as_one_request(many := engine.new_sequences([5], SamplingParams(30, 1.0, ignore_eos=True, seed=0), 40))
    engine.step()
    other = engine.add_request(TEXTS[0][:60], SamplingParams(1))
    engine.step()
    assert other.finish_reason == "length"
    engine.wait(many)
    assert many[0].output_ids == engine.generate([5], 30, temperature=1.0, ignore_eos=True, seed=0)


def test_requests_share_a_steps_tokens_equally(engines):
    engine = engines("thresholds")
    engine.scheduler.step_tokens, steps = 40, computed_by(engine)
    engine.add_as_one_request([engine.new_sequences([at, *TEXTS[0][:50]], SamplingParams(1))[0] for at in range(4)])
    engine.add_request(TEXTS[1][:30], SamplingParams(1))
    engine.step()
    assert steps == [[range(20), *4 * [range(5)]]]


def test_a_large_prompt_is_not_starved_by_a_request_with_many_sequences(engines):
    engine = engines("thresholds", cache_tokens=96)
    engine.add_as_one_request(many := engine.new_sequences(TEXTS[0][:9], SamplingParams(5, ignore_eos=True), 20))
    engine.step()
    engine.wait([engine.add_request(TEXTS[1], SamplingParams(1))])
    # The one that was running, and the one that was ahead in the queue.
    assert sum(bool(each.finish_reason) for each in many) == 2


def test_a_sliding_window_frees_blocks_outside_the_window(engines):
    engine, used = engines("gemma3"), []
    for _ in engine.stream([5], 95, ignore_eos=True, speculate="off"):
        used.append({window: pool.used for window, pool in engine.cache.pools.items()})
    assert max(each[8] for each in used) == 2 and max(each[0] for each in used) == 6


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.triton)])
@pytest.mark.parametrize("kind", ["thresholds", "predictors", "gemma3"])
def test_other_backends_match_in_a_batch(engines, kind, backend):
    """The first step is a large batch, the second mixes prefill and decode, and the rest are padded decode steps."""
    cpu, engine = engines(kind, device="cpu"), engines(kind, backend=backend, dtype="float32")
    prompts, params = [TEXTS[0][:3], TEXTS[1][:36], TEXTS[1][:32] + TEXTS[2][:34]], SamplingParams(3, ignore_eos=True)
    sequences = [engine.add_request(prompt, params) for prompt in prompts]
    scored = engine.add_scoring(TEXTS[2][:4])
    engine.wait([*sequences, scored])
    assert [each.output_ids for each in sequences] == [cpu.generate(each, 3, ignore_eos=True) for each in prompts]
    tiny.assert_near(scored.logits, cpu.logits(TEXTS[2][:4]))
