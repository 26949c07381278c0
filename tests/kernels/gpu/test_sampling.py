"""Sampling and CUDA graphs, on a real GPU under scripts/gpu_check.sh and otherwise on a fake one."""

import warnings
from contextlib import contextmanager, nullcontext
from itertools import cycle, islice

import numpy as np
import pytest
import torch
from pretend_gpu import pretending, using_gpu
from transformers.generation import logits_process

import relufy
import tiny
from relufy.engine.sampling.batched import NO_TOKEN, NOT_FINITE, pick_tokens
from relufy.engine.sampling.logits_processors import GenerationRules, make_generation_rules
from relufy.engine.sampling.params import SamplingParams
from relufy.engine.sampling.sampler import Sampler
from relufy.engine.speculation.drafters import PromptLookup

pytest.importorskip("triton")
from relufy.kernels.triton.launch import Launcher

pytestmark = pytest.mark.gpu
REAL = tiny.TRITON_DEVICE.type == "cuda"
PROMPT = [5, 6, 7, 5]
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2}
SETTINGS = [
    {"temperature": 1, "top_p": 0.9, **PENALTIES},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, **PENALTIES},
    {"temperature": 1.5, "min_p": 0.05, "logit_bias": {7: 3.0}, "min_tokens": 9, **PENALTIES},
    {"temperature": 1, "top_k": 5, "repetition_window": 2, **PENALTIES},
    {"temperature": 2, **PENALTIES},
]


@contextmanager
def real_syncs():
    """Yield a list that receives torch's warning about each synchronizing call."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")


def syncs_in_a_step(engine, fake):
    if fake:
        fake.syncs.clear()
    with nullcontext(fake.syncs) if fake else real_syncs() as syncs:
        engine.step()
    return [str(each) for each in syncs]


@pytest.fixture
def triton_engine(checkpoint, monkeypatch):
    """Yield an engine, and the fake GPU if there is no real one. A fake one skips the kernels, which never sync."""
    path = checkpoint()
    if not REAL:
        monkeypatch.setattr(Launcher, "_launch", lambda *_: None)
    with nullcontext() if REAL else pretending() as fake:
        engine = relufy.Engine.load(path, "cuda", "float32", "triton")
        if fake:
            logits = engine.runner.eager.logits
            engine.runner.eager.logits = lambda *given: logits(*given).zero_()
        yield engine, fake


def test_a_decode_step_of_32_sampled_sequences_with_penalties_syncs_once(triton_engine):
    engine, fake = triton_engine
    for seed, options in enumerate(islice(cycle(SETTINGS), 32)):
        sequence = engine.add_request([5, 6 + seed], SamplingParams(9, seed=seed, ignore_eos=True, **options))
        sequence.top_logprobs = 3 if seed % 2 else None
    engine.step(), engine.step()  # Prefill, and then capture.
    assert len(syncs := syncs_in_a_step(engine, fake)) == 1, syncs
    assert [len(each.output_ids) for each in engine.scheduler.running] == 32 * [3]


@pytest.mark.parametrize("options", [{}, SETTINGS[0]], ids=["greedy", "sampled"])
def test_a_step_with_a_draft_replays_a_graph_and_syncs_once(triton_engine, monkeypatch, options):
    engine, fake = triton_engine
    monkeypatch.setattr(PromptLookup, "propose", lambda *_: [9, 8])
    sequence = engine.add_request([5, 6], SamplingParams(20, seed=0, ignore_eos=True, speculate="lookup", **options))
    engine.step(), engine.step()
    assert len(syncs := syncs_in_a_step(engine, fake)) == 1, syncs
    assert sequence.drafted == 4 and (4, False) in engine.runner._graphs


@pytest.mark.parametrize(("favorite", "syncs"), [("1", 1), ("a", 2)])
def test_a_grammar_adds_a_sync_only_if_it_rejects_a_token(triton_engine, favorite, syncs):
    pytest.importorskip("llguidance")
    engine, fake = triton_engine
    (digit,), (token,) = (tiny.make_tokenizer().encode(each) for each in ("1", favorite))
    params = SamplingParams(9, 1.0, logit_bias={digit: 50} | {token: 100}, json_schema={"type": "integer"}, seed=0)
    sequence = engine.add_request([5, 6], params)
    engine.step(), engine.step()
    assert len(syncs_in_a_step(engine, fake)) == syncs and sequence.output_ids == 3 * [digit]


@pytest.mark.triton
def test_a_graph_with_drafts_equals_eager(checkpoint, monkeypatch):
    engine, drafted = relufy.Engine.load(checkpoint("llama", 1), backend="triton", dtype="float32"), []
    lengths = cycle([2, 3, 0, 1, 7, 11, 31] if REAL else [2, 3])
    monkeypatch.setattr(PromptLookup, "propose", lambda _, ids, most: ids[: min(most, next(lengths))])
    run = engine.runner.run

    def comparing(chunks, cache):
        found = run(chunks, cache).clone()
        if chunks[0].draft:
            drafted.append(len(chunks[0].draft))
            tiny.assert_near(found, engine.runner.eager.run(chunks, cache), 1e-3)
        return found

    engine.runner.run = comparing
    steps = 14 if REAL else 2
    engine.add_request(tiny.token_ids(45), SamplingParams(50, ignore_eos=True, speculate="lookup"))
    for _ in range(1 + steps):
        engine.step()
    assert drafted[:2] == [2, 3] and {size for size, _ in engine.runner._graphs} == (
        {1, 2, 4, 8, 16, 32} if REAL else {4}
    )


def generated(path, device, settings, together=False, speculate="off"):
    engine, sequences = relufy.Engine.load(path, device, "float32", "reference"), []
    for options in settings:
        sequences.append(engine.add_request(PROMPT, SamplingParams(10, seed=1, speculate=speculate, **options)))
        engine.wait([] if together else sequences)
    engine.wait(sequences)
    assert speculate == "off" or all(each.accepted == each.drafted > 0 for each in sequences)
    return [each.output_ids for each in sequences]


def test_seeded_text_in_a_batch_is_that_of_the_cpu_alone(checkpoint):
    path, settings = checkpoint(), [*SETTINGS, {}, PENALTIES, PENALTIES | {"repetition_window": 0}]
    expected = generated(path, "cpu", settings)
    with using_gpu():
        assert generated(path, "cuda", settings, together=True) == expected


@pytest.mark.parametrize("grammar", [False, True])
def test_seeded_text_with_drafts_is_that_of_the_cpu_without(checkpoint, monkeypatch, grammar):
    """The draft is right, also after the grammar rejects token 5 and takes another random number to resample."""
    bias = {5: 31} | dict.fromkeys(tiny.make_tokenizer().encode("12"), 30)
    path, options = checkpoint(), {"temperature": 2, "logit_bias": bias, "frequency_penalty": 0.5}
    if grammar:
        pytest.importorskip("llguidance")
        options["json_schema"] = {"type": "integer"}
    expected = generated(path, "cpu", [options])
    monkeypatch.setattr(PromptLookup, "propose", lambda _, ids, most: expected[0][len(ids) - len(PROMPT) :][:most])
    with using_gpu():
        assert generated(path, "cuda", [options], speculate="lookup") == expected


def test_a_rare_generation_setting_and_a_mask_apply_to_their_own_rows():
    logits, allowed = torch.arange(6.0).repeat(4, 1), np.arange(6) < 2
    rules = make_generation_rules({"no_repeat_ngram_size": 2}, 2, 9, [])
    plain, processed = (Sampler(SamplingParams(), 6, 2, each).row([1, 5], (1,)) for each in (GenerationRules(), rules))
    with using_gpu():
        picks = pick_tokens(logits.cuda(), 6, {0: processed, 2: plain._replace(allowed=allowed), 3: processed})
    assert [each.token for each in picks] == [4, 5, 1, 4]


@pytest.mark.parametrize("vocab", [300, 151_665 if REAL else 1500])
def test_a_batch_inverts_the_distribution_of_transformers(vocab):
    """Each row's random number must fall within its token's interval of the cumulative distribution."""
    count, ids = 70, [3, 9, 9, 4, 11, 11, 12]  # The prompt has three tokens.
    logits = 3 * torch.randn(count, vocab + 5, generator=torch.Generator().manual_seed(0))
    logits[:, ids] += 9
    rows, expected = {}, []
    for index, options in enumerate(islice(cycle(SETTINGS), count)):
        params = SamplingParams(seed=index, **options)
        sampler = Sampler(params, vocab, 3, GenerationRules(1.3, (4,)), stop_ids=[3])
        sampler.top_logprobs = index % 3
        rows[index] = sampler.row(ids[:-1], (ids[-1],))
        seen = torch.tensor([ids[-(params.repetition_window or len(ids)) :]])
        scores = logits_process.RepetitionPenaltyLogitsProcessor(1.3)(seen, logits[None, index, :vocab].double())
        scores[0, [3, 4, 7, 11, 12]] += torch.tensor(
            [-torch.inf if params.min_tokens else 0, -torch.inf, 3 * bool(params.logit_bias), -0.9, -0.7]
        )
        filters = (
            ("Temperature", float(params.temperature)),
            ("TopK", params.top_k or vocab),
            ("TopP", params.top_p),
            ("MinP", params.min_p),
        )
        for name, value in filters:
            scores = getattr(logits_process, f"{name}LogitsWarper")(value)(None, scores)
        expected.append(scores[0].softmax(0))
    with using_gpu():
        picks = pick_tokens(logits.cuda(), vocab, rows)
    for index, ((token, logprobs, uniform), odds) in enumerate(zip(picks, expected, strict=True)):
        assert odds[token] > 0 and odds[:token].sum() - 1e-5 <= uniform <= odds[: token + 1].sum() + 1e-5
        assert pick_tokens(logits[index : index + 1], vocab, {0: rows[index]})[0].token == token
        raw = logits[index, :vocab].log_softmax(0)
        assert logprobs.chosen == pytest.approx(raw[token].item(), abs=1e-4)
        assert [each for each, _ in logprobs.top] == raw.topk(index % 3).indices.tolist()


@pytest.mark.parametrize("options", [{"min_tokens": 1}, *SETTINGS[:3]], ids=range(4))
def test_a_bad_row_spoils_no_other(options):
    logits = torch.zeros(5, 600)
    logits[0, 3], logits[1, 3], logits[2, 3], logits[4, 590] = torch.nan, torch.inf, -torch.inf, 99
    rules = {3: GenerationRules(suppressed=tuple(range(600)))}
    rows = {at: Sampler(SamplingParams(**options), 600, 0, rules.get(at, GenerationRules())).row([]) for at in range(5)}
    expected = [NOT_FINITE, NOT_FINITE, NOT_FINITE, NO_TOKEN, 590]
    with using_gpu():
        assert [each.token for each in pick_tokens(logits.cuda(), 600, rows)] == expected
    assert [pick_tokens(logits[at : at + 1], 600, {0: row})[0].token for at, row in rows.items()] == expected
