import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import relufy
import tiny
from engines import float_matmuls
from relufy.engine.extras import lazy_prefill
from relufy.engine.extras.lazy_schedule import Schedule

IDS, PROMPT = tiny.token_ids(70), 60
TRITON = pytest.param("triton", marks=pytest.mark.triton)


@pytest.fixture(autouse=True)
def tiny_sizes(monkeypatch):
    for name, value in {"FEWEST": 8, "LATEST": 2, "NEIGHBORS": 1, "RETURNING": 0.75}.items():
        monkeypatch.setattr(lazy_prefill, name, value)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=6)


def watched(path, schedule, backend="cpu", ids=IDS):
    """Return the logits from the prompt's end on, each layer's attention mask, and how often each token ran there."""
    engine = relufy.Engine.load(path, dtype="float32", backend=backend, lazy=schedule)
    backend, passes = engine.runner._model.backend, Counter()
    engine.scheduler.step_tokens = backend.step_tokens = 24
    sees, attention = (
        torch.eye(len(ids), dtype=torch.bool).repeat(engine.manifest.config.layers, 1, 1),
        backend.attention,
    )

    def noting(layer, qkv, batch, *others):
        for position in batch.positions.tolist():
            passes[layer, position] += 1
            sees[layer, position, :position] = torch.tensor([passes[layer, each] > 0 for each in range(position)])
        return attention(layer, qkv, batch, *others)

    backend.attention = noting
    return engine.logits(ids, PROMPT - 1, prompt=True), sees, passes


def transformers_seeing(path, sees):
    model = relufy.load_model(path)
    for block, seen in zip(model.model.layers, sees, strict=True):
        mask = {"attention_mask": torch.zeros(seen.shape).masked_fill(~seen, -torch.inf)[None, None]}
        block.register_forward_pre_hook(lambda _, args, kwargs, mask=mask: (args, kwargs | mask), with_kwargs=True)
    return tiny.logits_of(model, IDS[: sees.shape[1]])[PROMPT - 1 :]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_revived_tokens_run_each_layer_once_and_match_transformers_with_the_same_masks(deep, backend):
    logits, sees, passes = watched(deep, "2:0.4,4:0.2", backend)
    tiny.assert_near(logits, transformers_seeing(deep, sees))
    assert set(passes.values()) == {1}
    at_first, at_last = sees[:, PROMPT - 1, : PROMPT - 1].sum(1), sees[:, -1, : PROMPT - 1].sum(1)
    assert at_first.tolist() == [59, 59, 24, 24, 12, 12]
    assert (at_last[2:] > at_first[2:]).all() and sees[:, -1, PROMPT:].all() and sees[:, -1, 0].all()


@pytest.mark.parametrize(
    ("stage", "activation", "backend"),
    [(2, "relu", "cpu"), (1, "threshold", "cpu"), pytest.param(1, "threshold", "triton", marks=pytest.mark.triton)],
)
def test_it_combines_with_a_plan(checkpoint, stage, activation, backend):
    path = checkpoint("llama", stage, activation=activation)
    logits, sees, passes = watched(path, "1:0.3", backend, IDS[: PROMPT + 1])
    tiny.assert_near(logits, transformers_seeing(path, sees))
    assert set(passes.values()) == {1} and not sees[1, -1].all()


@pytest.mark.parametrize("backend", ["reference", "cpu", TRITON])
def test_the_tokens_kept_are_those_that_the_last_attends_to_in_transformers(checkpoint, monkeypatch, backend):
    monkeypatch.setattr(lazy_prefill, "NEIGHBORS", 0)
    model = relufy.load_model(path := checkpoint("llama", 2))
    model.set_attn_implementation("eager")
    paid = model(torch.tensor([IDS[:PROMPT]]), output_attentions=True).attentions[0][0, :, -1, :-1]
    scores = (paid / paid.sum(1, keepdim=True)).amax(0)
    expected = {0, 57, 58, *(scores[1:57].topk(15).indices + 1).tolist()}
    assert set(watched(path, "1:0.3", backend, IDS[:PROMPT])[1][1, -1, :-1].nonzero()[:, 0].tolist()) == expected


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_with_everything_kept_the_logits_are_the_plain_ones(checkpoint, family):
    logits, _, passes = watched(path := checkpoint(family, 2), "1:1")
    tiny.assert_near(logits, tiny.logits_of(relufy.load_model(path), IDS)[PROMPT - 1 :])
    assert len(passes) == 2 * len(IDS)


@pytest.mark.slow
def test_it_combines_with_predictors_packed_weights_and_a_split(cli, predicted, text_file, tmp_path):
    cli("export", predicted("llama", 1, "--heads"), "--out", tmp_path, "--weights", "int8")

    def logits(**options):
        with float_matmuls():
            return relufy.Engine.load(tmp_path, "cpu", "float32", **options).logits(IDS, PROMPT - 1, prompt=True)

    assert not torch.allclose(logits(), logits(predictors=False), atol=0.01)
    tiny.assert_near(logits(lazy="1:1"), logits())
    expected = logits(lazy="1:0.3", backend="reference")
    tiny.assert_near(logits(lazy="1:0.3"), expected)
    least = relufy.Engine.load(tmp_path, "cpu", "float32", lazy=True, gpu_budget="1GB").model.placement.gpu_bytes
    tiny.assert_near(logits(lazy="1:0.3", gpu_budget=least - 1000), expected)


def test_one_sequence_leaves_no_state_to_the_next(deep):
    engine, plain = relufy.Engine.load(deep, lazy=True), relufy.Engine.load(deep)
    first = engine.generate(IDS, 8, ignore_eos=True)
    assert engine.generate(IDS[:8], 8) == plain.generate(IDS[:8], 8)
    assert torch.equal(engine.logits(IDS[:20]), plain.logits(IDS[:20]))
    assert engine.generate(IDS, 8, ignore_eos=True) == first


def test_run_reports_the_share_computed_and_leaves_a_short_prompt_whole(cli, deep):
    command = ["run", deep, "--max-new-tokens", 9, "--ignore-eos", "--prompt"]
    result = cli(*command, " ".join(30 * ["the cat"]), "--lazy-schedule", " 3 : 50% ")
    count, shares = result["prompt_tokens"], result["lazy"]
    assert shares["schedule"] == "3:0.5" and shares["first_token_share"] < shares["share"] <= 1
    assert shares["first_token_share"] == pytest.approx((1 + (count // 2 + 1) / count) / 2)
    short, plain = cli(*command, "the cat", "--lazy"), cli(*command, "the cat")
    assert short["lazy"] == {"schedule": "2:0.2,4:0.1", "first_token_share": 1, "share": 1} and plain["lazy"] is None
    assert short["token_ids"] == plain["token_ids"]
    assert "100% of the prompt's token-layers" in cli.raw(*command, "the cat", "--lazy").stderr


def test_evaluate_scores_what_follows_a_prompt(cli, deep, text_file):
    command = ["evaluate", deep, "--baseline", deep, "--data", text_file, "--tokens", 192, "--lazy-schedule"]
    whole, pruned = cli(*command, "1:1"), cli(*command, "1:0.2")
    assert whole["kl"] < 1e-5 < 0.01 < pruned["kl"] and whole["ratio"] == pytest.approx(1, abs=1e-4)
    assert whole["baseline_perplexity"] != cli(*command[:-1])["baseline_perplexity"]


@pytest.mark.slow
def test_bench_times_the_whole_prompt_too(cli, checkpoint):
    assert "exact" in cli("bench", checkpoint(), "--lazy", "--max-new-tokens", 2, "--rounds", 1)["variants"]


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        ("half", "LAYER:SHARE"),
        ("2:0,5", "LAYER:SHARE"),
        ("0:0.5", "from 1 to 5"),
        ("6:0.5", "from 1 to 5"),
        ("2:0.5,2:0.4", "once each"),
        ("2:0", "above 0"),
        ("2:20", "at most 1,"),
        ("2:0.2,4:0.5", "at most 0.2,"),
    ],
)
def test_a_wrong_schedule_is_refused(cli, deep, schedule, words):
    assert words in cli.error("run", deep, "--prompt", "a", "--lazy-schedule", schedule)


@given(st.integers(1, 200))
def test_the_default_schedule_follows_the_depth(layers):
    schedule = Schedule.parse(None, layers)
    assert [layer for stage in schedule.stages for layer in stage] == list(range(layers)) and all(schedule.stages)
    if layers > 1:
        assert Schedule.parse(str(schedule), layers) == schedule
        assert abs(schedule.stages[1].start - 3 / 8 * layers) <= 0.5 and schedule.shares[0] == 0.2


@pytest.mark.slow
def test_the_benchmark_runs_through(tmp_path):
    model = tiny.make_model(tmp_path / "model", num_hidden_layers=4, max_position_embeddings=1024)
    (tmp_path / "text.txt").write_text(" \n".join(tiny.documents()), "utf-8")
    script = Path(__file__).parents[2] / "scripts/lazy_bench.py"
    sizes = ["--prompt-tokens", "600", "--trials", "2", "--max-new-tokens", "3"]
    shown = subprocess.check_output([sys.executable, script, model, "--text", tmp_path / "text.txt", *sizes], text=True)
    rows = {cells[1].strip(): cells[4].strip() for cells in (line.split("|") for line in shown.splitlines()[2:])}
    assert rows["lazy"] == rows["once"] == rows["random"] != rows["full"] == "100%"
