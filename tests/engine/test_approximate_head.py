"""The head's screen, the dense prompt and the int8 KV cache."""

from dataclasses import replace

import pytest
import torch

import relufy
import tiny
from engines import decoded, engine_for, greedy_logits
from relufy.calibration.optimize.approximate_head import head_costs, quantize_head
from relufy.engine.sampling.params import SamplingParams
from relufy.evaluation.bytes_read import shares_read
from relufy.formats.manifest import Screening
from relufy.formats.storage import open_weights
from relufy.formats.weights import Matrix

IDS = tiny.token_ids()
BACKENDS = ["reference", "cpu", pytest.param("triton", marks=pytest.mark.triton)]


def weights_for(path, backend):
    return open_weights(str(path), tiny.TRITON_DEVICE if backend == "triton" else torch.device("cpu"))


def screened(weights, margin):
    states = torch.randn(512, weights.head.inputs, generator=torch.Generator().manual_seed(0))
    on_cpu = replace(weights, final_norm=None)
    head = quantize_head(weights.head.weight.cpu(), on_cpu, states)
    int4 = replace(head.format, levels=head.format.levels.to(weights.device))
    screen = Matrix(head.weight.to(weights.device), int4, in_out=True, threshold=0.1)
    return replace(
        weights, manifest=replace(weights.manifest, screening=Screening(0.1, margin)), approximate_head=screen
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_screen_gives_the_likely_ids_their_exact_logits_and_rules_the_others_out(checkpoint, backend):
    expected = tiny.logits_of(relufy.load_model(checkpoint()), IDS[:6])
    engine = engine_for(screened(weights_for(checkpoint(), backend), 2), backend)
    found, below = greedy_logits(engine, IDS[:6]), expected[:, :290].amax(1, keepdim=True) - expected
    scored = found.isfinite()
    assert scored[below < 1].all() and not scored[below > 3].any()
    tiny.assert_near(found[scored], expected[scored])
    tiny.assert_near(engine.logits(IDS[:6]), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("options", "top_logprobs"),
    [
        ({"logit_bias": dict.fromkeys(range(100, 200), 100)}, None),
        ({"json_schema": {"type": "string", "pattern": "^[a-z]*$"}}, None),
        ({"temperature": 1.5, "seed": 0}, None),
        ({"repetition_penalty": 0.3}, None),
        ({"presence_penalty": 2}, None),
        ({}, 20),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_full_head_scores_all_that_can_be_sampled_or_reported(checkpoint, backend, options, top_logprobs):
    """This screen is far from the head, and a greedy sequence in the same batch still uses it."""
    if "json_schema" in options:
        pytest.importorskip("llguidance")
    weights, found = screened(weights_for(checkpoint(), backend), 0.5), []
    weights = replace(weights, approximate_head=replace(weights.approximate_head, threshold=1.5))
    for engine in (engine_for(weights, backend, predictors=each) for each in (True, False)):
        engine.name = str(checkpoint())
        sequences = [engine.add_request(IDS[:5], SamplingParams(6, ignore_eos=True, **each)) for each in (options, {})]
        sequences[0].top_logprobs = top_logprobs
        engine.wait(sequences)
        assert sequences[1].output_ids == engine.generate(IDS[:5], 6, ignore_eos=True)
        found.append(sequences)
    (exact, greedy), (expected, unscreened) = found
    assert exact.ids == expected.ids and greedy.ids != unscreened.ids
    for own, theirs in zip(exact.logprobs, expected.logprobs, strict=True):
        assert dict(own.top) == pytest.approx(dict(theirs.top), abs=1e-4)


def test_the_rows_of_the_head_that_are_not_candidates_are_not_read(checkpoint):
    weights = screened(weights_for(checkpoint("llama-biased"), "cpu"), 1)
    clean = greedy_logits(engine_for(weights, "cpu"), IDS[:1])[0]
    weights.head.weight[far := clean.isinf()] = torch.nan
    assert far.sum() > 200 and torch.equal(greedy_logits(engine_for(weights, "cpu"), IDS[:1])[0], clean)


def test_a_screens_cost_is_what_the_engine_reads_and_loses(checkpoint):
    weights, model = screened(weights_for(checkpoint(), "cpu"), 0.2), relufy.load_model(checkpoint())
    states = []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0]))
    exact, engine = tiny.logits_of(model, IDS), engine_for(weights, "cpu")
    _, size, same = head_costs(weights, weights.approximate_head, [Screening(0.1, 0.2)], states[0])[0].tolist()
    assert same == pytest.approx((greedy_logits(engine, IDS).argmax(1) == exact.argmax(1)).float().mean().item())
    shares = shares_read(engine.model, engine.options, [IDS], len(IDS) - 1)
    assert size == pytest.approx(
        sum(shares[each] * each.weight.nbytes for each in (weights.head, weights.approximate_head)), rel=0.02
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_dense_prompt_has_the_originals_logits_and_what_follows_has_zeros(checkpoint, backend):
    weights = weights_for(checkpoint(stage=1, activation="threshold"), backend)
    engine = engine_for(replace(weights, manifest=replace(weights.manifest, dense_prompt=True)), backend)
    found, expected = decoded(engine, IDS[:12], 10).cpu(), tiny.logits_of(relufy.load_model(checkpoint()), IDS[:12])[9:]
    tiny.assert_near(found[0], expected[0])
    assert (found[1] - expected[1]).abs().max() > 0.01 * expected.abs().max()


def test_decoded_tokens_are_not_taken_from_the_cache_for_a_dense_prompt(checkpoint):
    weights = weights_for(checkpoint(stage=1, activation="threshold"), "cpu")
    engine = engine_for(replace(weights, manifest=replace(weights.manifest, dense_prompt=True)), "cpu")
    text = IDS[:20] + engine.generate(IDS[:20], 40, ignore_eos=True)
    after = engine.generate(text, 12, ignore_eos=True), engine.generate(text[:20], 40, ignore_eos=True)
    engine.reset_prefix_cache()
    assert after == (engine.generate(text, 12, ignore_eos=True), text[20:])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_an_int8_cache_is_near_the_exact_one(checkpoint, family, backend):
    engine = engine_for(weights_for(checkpoint(family), backend), backend, kv_cache="int8")
    expected = tiny.logits_of(relufy.load_model(checkpoint(family)), IDS)
    for found in engine.logits(IDS).cpu(), decoded(engine, IDS, 36).cpu():
        assert 1e-4 < (found - expected[-len(found) :]).norm() / expected[-len(found) :].norm() < 0.04
    assert engine.cache.layer(0).keys.dtype == torch.int8
