import shutil
from collections import Counter
from itertools import repeat

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import relufy
import tiny
from relufy.engine.extras import lazy_prefill
from relufy.engine.sampling.params import SamplingParams
from relufy.engine.speculation.drafters import PromptLookup
from relufy.engine.speculation.speculator import StepCosts

SMALL_VOCABULARY_BIAS = dict.fromkeys([5, 6, 7], 30)  # With so few tokens in use, the output repeats itself.


@pytest.fixture
def always_drafting(monkeypatch):
    """Force drafting, because the drafts of a random model are rarely worth verifying."""
    monkeypatch.setattr(StepCosts, "best_length", lambda self, chances, most, *_: min(most, 3))


class Scripted:
    """A drafter that proposes the expected tokens, with errors at given positions."""

    def __init__(self, text, length, wrong):
        self.text, self.length, self.wrong = text, length, wrong

    def propose(self, ids, most):
        return [self.text[at] ^ (at in self.wrong) for at in range(len(ids), len(ids) + min(most, self.length))]


def generated(engine, prompt, count, drafter=None, **options):
    (sequence,) = engine.new_sequences(prompt, SamplingParams(count, ignore_eos=True, **options))
    sequence.drafter, sequence.top_logprobs = drafter or sequence.drafter, 1
    engine.wait([engine.add(sequence)])
    return sequence


@pytest.mark.parametrize(
    "kind", ["thresholds", "gemma3", *(pytest.param(x, marks=pytest.mark.slow) for x in ("neurons", "int8"))]
)
def test_a_draft_never_changes_the_tokens_logits_or_kv_cache(checkpoint, predicted, kind):
    path = checkpoint(kind) if kind == "gemma3" else checkpoint("llama", 1, activation="threshold")
    path = predicted("llama", 1) if kind == "neurons" else path
    plain, engine = (
        relufy.Engine.load(path, cache_tokens=96, kv_cache="int8" if kind == "int8" else None) for _ in "ab"
    )

    @settings(max_examples=20)
    @given(st.integers(1, 40), st.integers(1, 31), st.sets(st.integers(0, 96), max_size=30), st.booleans())
    def check(start, length, wrong, sampled):
        prompt, options = tiny.token_ids(start), {"temperature": sampled, "seed": 1, "frequency_penalty": 0.5 * sampled}
        expected = generated(plain, prompt, 99, speculate="off", **options)
        found = generated(engine, prompt, 99, Scripted(expected.ids, length, wrong), **options)
        assert (found.ids, found.logprobs) == (expected.ids, expected.logprobs) and not expected.drafted
        assert found.drafted and (wrong or found.accepted == found.drafted) and engine.cache.blocks_in_use == 0
        assert torch.equal(engine.logits(found.ids[:96], 95), plain.logits(found.ids[:96], 95))

    check()


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.triton)])
def test_other_backends_verify_drafts_on_request(checkpoint, always_drafting, backend):
    engine, prompt = relufy.Engine.load(checkpoint(), backend=backend, dtype="float32"), [5, 6, 7, 5, 6]
    plain, found = (
        generated(engine, prompt, 8, logit_bias=SMALL_VOCABULARY_BIAS, speculate=each) for each in (None, "lookup")
    )
    assert found.ids == plain.ids and found.drafted > plain.drafted == 0


@pytest.mark.parametrize("kind", ["heads", "lazy"])
def test_stateful_runners_disable_speculative_decoding(checkpoint, predicted, always_drafting, monkeypatch, kind):
    monkeypatch.setattr(lazy_prefill, "FEWEST", 8)
    path = predicted("llama", 1, "--heads") if kind == "heads" else checkpoint()
    engine = relufy.Engine.load(path, lazy="1:0.3" * (kind == "lazy"))
    assert generated(engine, 5 * [5, 6, 7], 30, logit_bias=SMALL_VOCABULARY_BIAS).drafted == 0


@pytest.mark.parametrize("source", ["lookup", pytest.param("model", marks=pytest.mark.slow)])
def test_speculative_sampling_matches_the_distribution_of_transformers(checkpoint, always_drafting, source):
    """The third and fourth output tokens are the ones that follow a draft."""
    prompt, model, odds = [5, 6, 7, 5, 5, 7, 6], AutoModelForCausalLM.from_pretrained(checkpoint()), {(): 1.0}
    for _ in range(4):
        rows = {text: (tiny.logits_of(model, [*prompt, *text])[-1, 5:7].double() / 1.5).softmax(0) for text in odds}
        odds = {(*text, 5 + index): odds[text] * rows[text][index].item() for text in odds for index in range(2)}
    engine, speculate = relufy.Engine.load(checkpoint()), source
    if source == "model":
        engine.generate([5], 1, speculate=(speculate := checkpoint("gpt2")))
        engine._draft_models[str(speculate)]._usable_ids = 7  # Otherwise it would never propose one of the two tokens.
    options = {"temperature": 1.5, "logit_bias": {5: 100, 6: 100}, "speculate": speculate}
    found = [generated(engine, prompt, 4, seed=seed, **options) for seed in range(600)]
    counts = Counter(tuple(each.output_ids) for each in found)
    assert 30 < sum(each.accepted for each in found) < sum(each.drafted for each in found) - 30
    chi_squared = sum((counts[text] - 600 * each) ** 2 / (600 * each) for text, each in odds.items())
    assert chi_squared < 30.6  # With 15 degrees of freedom, the correct distribution passes with probability 0.99.


def test_self_drafts_are_always_accepted_and_another_draft_model_changes_nothing(cli, checkpoint, always_drafting):
    command = ["run", checkpoint(), "--prompt", "the cat", "--ignore-eos", "--max-new-tokens", 99, "--speculate"]
    plain, own, other = (cli(*command, each) for each in ("off", checkpoint(), checkpoint("gemma3")))
    assert plain["token_ids"] == own["token_ids"] == other["token_ids"]
    assert plain["drafted"] == 0 and own["accepted"] == own["drafted"] > 60 and other["accepted"] < other["drafted"]


def test_a_draft_model_serves_several_sequences_and_respects_its_context_length(checkpoint, always_drafting, tmp_path):
    engine, short = relufy.Engine.load(checkpoint()), tiny.make_model(tmp_path, max_position_embeddings=32)
    for seed in range(3):
        found = generated(engine, prompt := tiny.token_ids(9, seed), 60, speculate=short)
        assert (
            found.output_ids == engine.generate(prompt, 60, ignore_eos=True)
            and 10 < found.accepted == found.drafted < 24
        )


def test_a_draft_model_with_another_vocabulary_is_refused(cli, checkpoint, tmp_path):
    tiny.make_piece_tokenizer().save_pretrained(other := shutil.copytree(checkpoint(), tmp_path / "other"))
    assert "vocabulary" in cli.error("run", checkpoint(), "--prompt", "a", "--speculate", other)


@given(st.lists(st.integers(0, 2), min_size=2, max_size=23), st.integers(1, 22))
def test_lookup_continues_a_longest_match(ids, prompt):
    costs = StepCosts()
    costs.best_length = lambda chances, most: most
    draft = PromptLookup(ids[:prompt], costs).propose(ids, 1)
    matches = [
        (size, end) for end in range(1, len(ids)) for size in range(1, end + 1) if ids[end - size : end] == ids[-size:]
    ]
    longest = max(matches, default=(0,))[0]
    assert draft in ([[ids[end]] for size, end in matches if size == longest] or [[]])


def costs_with(slope):
    costs = StepCosts()
    for drafted in 5 * [0] + 40 * [7]:
        costs.record(drafted, 1.25 + slope * drafted if drafted else 1.0)
    return costs


def test_drafts_grow_with_acceptance_rate_and_shrink_with_cost():
    dear, cheap = ([costs_with(slope).best_length(repeat(p), 31) for p in (0.2, 0.7, 1)] for slope in (0.6, 0.05))
    # At an acceptance rate of 0.7 and a slope of 0.05, drafts of 5, 7 and 11 tokens yield 2.94, 3.14 and 3.29 tokens at
    # costs of 1.5, 1.6 and 1.8.
    assert dear == [0, 0, 31] and cheap == [0, 7, 31]
    assert costs_with(0.05).best_length(repeat(0.7), 31, drafting_seconds=1) == 0


def test_drafting_resumes_after_a_temporary_slowdown():
    costs = costs_with(5)
    assert costs.best_length(repeat(0.95), 31) == 0
    for _ in range(100):
        costs.record(0, 1.0)
    assert costs.best_length(repeat(0.95), 31) >= 5


def test_lookup_learns_from_tokens_that_it_did_not_draft():
    source = list(range(100, 300))
    jumping = [token for start in range(170, 0, -20) for token in source[start : start + 17]]
    sure, unsure = (PromptLookup(source, costs_with(0.6)).propose(source + new, 31) for new in (source[:90], jumping))
    assert len(sure) >= 15 and sure == source[90 : 90 + len(sure)] and unsure == []
