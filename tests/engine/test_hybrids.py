"""Models with recurrent layers, whose states must survive batching, preemption, the prefix cache and speculation."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

import relufy
import tiny
from engines import decoded
from relufy.engine.cache.hybrid_cache import SNAPSHOT_SLOTS
from relufy.engine.sampling.params import SamplingParams
from relufy.engine.speculation.drafters import DraftModel

IDS = tiny.token_ids(80)
KINDS = ["granite4h", "qwen3_5", "lfm2"]
BACKENDS = ["reference", "cpu", pytest.param("triton", marks=pytest.mark.triton)]


def load(path, backend="cpu", **options):
    engine = relufy.Engine.load(path, backend=backend, dtype="float32", **options)
    engine.cache.states.fill_(torch.nan)  # So that reading a slot that was never written shows.
    return engine


def greedy(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(tiny.logits_of(model, ids)[-1, :290].argmax().item())
    return ids[-count:]


def request(engine, ids, count, speculate="off"):
    return engine.add_request(ids, SamplingParams(count, ignore_eos=True, speculate=speculate))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("variant", [*tiny.HYBRIDS, "nemotron_h"])
def test_a_cached_prefix_and_preemption_give_the_logits_of_transformers(checkpoint, variant, backend):
    model, engine = AutoModelForCausalLM.from_pretrained(path := checkpoint(variant)), load(path, backend)
    engine.logits(IDS[:18], 17, prompt=True)
    texts = IDS[:22], IDS[40:47], IDS[50:56]
    sequences = [engine.add_scoring(ids, len(ids) - 4, prompt=True) for ids in texts]
    engine.scheduler.step_tokens = 3  # A CUDA graph pads the three decode rows.
    engine.run_until(lambda: sequences[0].computed == 20)
    engine.scheduler.preempt(sequences[0])
    engine.wait(sequences)
    assert sequences[0].cached == 16
    for ids, sequence in zip(texts, sequences, strict=True):
        tiny.assert_near(sequence.logits, tiny.logits_of(model, ids)[-4:])


class Oracle:
    """Drafts the known reply, with a mistake at another place each time."""

    def __init__(self, ids):
        self.ids, self.calls = ids, 0

    def propose(self, ids, max_tokens):
        self.calls += 1
        draft = self.ids[len(ids) : len(ids) + min(max_tokens, 4)]
        return [token if at != self.calls % 5 else (token + 1) % 290 for at, token in enumerate(draft)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("variant", KINDS)
def test_rejected_draft_tokens_leave_no_trace(checkpoint, variant, backend):
    model, engine = AutoModelForCausalLM.from_pretrained(path := checkpoint(variant)), load(path, backend)
    text = IDS[:9] + greedy(model, IDS[:9], 16)
    sequence = request(engine, IDS[:9], 16)
    sequence.drafter = Oracle(text)
    engine.wait([sequence])
    assert sequence.ids == text and 0 < sequence.accepted < sequence.drafted
    following = engine.add_scoring(text[:18], 17, prompt=True)  # Its snapshot was taken within a draft.
    engine.wait([following])
    assert following.cached == 16
    tiny.assert_near(following.logits, tiny.logits_of(model, text[:18])[-1:])


@pytest.mark.parametrize("variant", KINDS)
def test_a_hybrid_drafts_as_if_it_had_read_each_text_anew(checkpoint, variant):
    model = AutoModelForCausalLM.from_pretrained(path := checkpoint(variant))
    drafter, ids = DraftModel(load(path, max_sequences=1), 290), IDS[:20]
    for accepted in 1, 3, 0:
        draft = drafter.draft(ids, 3)
        assert draft == greedy(model, ids, 3)
        ids = [*ids, *draft[:accepted], 7]
    assert drafter.draft(IDS[5:15], 2) == greedy(model, IDS[5:15], 2)


def test_prompts_share_snapshots_where_they_part(checkpoint):
    engine = load(checkpoint("granite4h"))

    def cached(*prompts):
        engine.wait(sequences := [request(engine, ids, 2) for ids in prompts])
        return [each.cached for each in sequences]

    # In one batch, the first takes a snapshot for the others.
    assert cached(*(IDS[:20] + tiny.token_ids(40, seed) for seed in (1, 2, 3))) == [0, 16, 16]
    engine.reset_prefix_cache()
    engine.cache.keep_prefixes(1000)
    # One after the other, it takes a second prompt to show where they part.
    assert [cached(IDS[:20] + tiny.token_ids(40, seed))[0] for seed in (1, 2, 3)] == [0, 0, 16]
    # A next turn may drop the prompt's last tokens, or keep the reply too.
    engine.wait([first := request(engine, IDS[30:65], 20)])
    assert cached(IDS[30:60] + IDS[:9]) == [16] and cached(first.ids + IDS[:9]) == [48]


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.integers(0, 50), st.integers(1, 20), st.integers(1, 25), st.integers(0, 3)), max_size=12),
    st.integers(3, 40),
)
def test_any_mix_of_requests_gives_what_each_gives_alone(checkpoint, requests, step_tokens):
    engine, alone = (load(checkpoint("qwen3_5"), max_sequences=count, cache_tokens=128) for count in (3, 1))
    engine.scheduler.step_tokens, sequences = step_tokens, []
    for shared, own, count, steps in requests:
        sequences.append(request(engine, IDS[:shared] + tiny.token_ids(own, own), count, "lookup"))
        for _ in range(steps):
            engine.step()
    engine.wait(sequences)
    for each in sequences:
        alone.reset_prefix_cache()
        alone.wait([expected := request(alone, each.ids[: each.prompt_length], len(each.output_ids))])
        assert each.ids == expected.ids
    engine.reset_prefix_cache()
    assert sorted(engine.cache._empty) == list(range(3, 3 + SNAPSHOT_SLOTS))


@pytest.mark.parametrize("variant", [*KINDS, "nemotron_h"])
def test_the_cpu_replays_steps_and_gives_the_same_bits_for_any_chunks(checkpoint, variant):
    engine = load(checkpoint(variant))
    assert torch.equal(decoded(engine, IDS), engine.logits(IDS))
    assert engine.runner._steps


@pytest.mark.parametrize("variant", KINDS)
def test_a_reference_chunk_ends_at_its_limit(checkpoint, variant):
    path = checkpoint(variant)
    tiny.assert_near(load(path, "reference").logits(IDS), tiny.logits_of(relufy.load_model(path), IDS))


@pytest.mark.parametrize("variant", KINDS)
def test_relu_goes_into_the_mlp_alone_and_plain_transformers_refuses_it(checkpoint, variant):
    path = checkpoint(variant, 1, False)
    with pytest.raises(KeyError, match="needs_relufy"):
        AutoModelForCausalLM.from_pretrained(path)
    assert "relufy.load_model" in (path / "README.md").read_text()
    expected = AutoModelForCausalLM.from_pretrained(checkpoint(variant))
    for block in expected.model.layers:
        if variant == "lfm2":
            mlp = block.feed_forward
            mlp.forward = lambda x, mlp=mlp: mlp.w2(mlp.w1(x).relu() * mlp.w3(x))
        elif variant == "qwen3_5":
            block.mlp.act_fn = torch.nn.ReLU()
        else:
            block.shared_mlp.activation = torch.nn.ReLU()
    tiny.assert_near(tiny.logits_of(relufy.load_model(path), IDS), tiny.logits_of(expected, IDS))


@pytest.mark.parametrize("variant", KINDS)
@pytest.mark.slow
def test_every_command_takes_a_hybrid(cli, checkpoint, text_file, tmp_path, variant):
    source, relu, data = checkpoint(variant), checkpoint(variant, 1), ["--data", text_file, "--tokens", 1024]
    assert cli("measure-sparsity", relu, *data)["sparsity"]["down"] > 0.5
    for name, options in {"full": [], "lora": ["--lora"]}.items():
        cli("finetune", relu, "--out", tmp_path / name, *data, "--set", "distill=0.5", *options)
        found = load(tmp_path / name).logits(IDS)
        tiny.assert_near(found, tiny.logits_of(relufy.load_model(tmp_path / name), IDS))
    cli("optimize", source, "--out", tmp_path / "fast", *data, "--max-kl", 0.1)
    assert cli("evaluate", tmp_path / "fast", "--baseline", source, *data[:2], "--tokens", 192)["kl"] < 0.2
    assert cli("bench", tmp_path / "fast", "--rounds", 1, "--prompt-tokens", 12)["variants"]["sparse"]["gb_per_s"] > 0
    cli("train-predictors", relu, "--out", tmp_path / "predicted", *data, "--recall", 0.9, "--look-ahead")
    assert cli("run", tmp_path / "predicted", "--prompt", "the cat", "--max-new-tokens", 3)["text"]


@pytest.mark.slow
def test_the_commands_take_layers_with_one_sublayer(cli, checkpoint, text_file, tmp_path):
    source, data = checkpoint("nemotron_h"), ["--data", text_file, "--tokens", 1024]
    found = cli("measure-sparsity", source, *data, "--report", tmp_path / "report.html")
    assert [list(each) for each in found["layers"][:2]] == [["qkv", "o"], ["up", "down"]]
    assert found["sparsity"]["down"] == pytest.approx(0.5, abs=0.1)
    cli("convert", source, "--out", zeros := tmp_path / "zeros", *data, "--activation", "threshold", "--sparsity", 0.4)
    assert cli("measure-sparsity", zeros, *data)["blocks_skipped"] == pytest.approx(0.4, abs=0.03)
    cli("finetune", zeros, "--out", tuned := tmp_path / "tuned", *data, "--set", "distill=0.5")
    cli("finetune", source, "--out", lora := tmp_path / "lora", *data, "--lora", "--set", "sparsity=0.6")
    for path, backend in (tuned, "reference"), (tuned, "cpu"), (lora, "cpu"):
        tiny.assert_near(load(path, backend).logits(IDS[:30]), tiny.logits_of(relufy.load_model(path), IDS[:30]))
    tiny.assert_near(load(source, gpu_budget="1GB").logits(IDS), load(source).logits(IDS))
    cli("optimize", source, "--out", tmp_path / "fast", *data, "--max-kl", 0.1)
    cli("export", source, "--out", tmp_path / "int4", *data, "--weights", "int4")
    for name, limit in {"fast": 0.2, "int4": 0.6}.items():
        assert cli("evaluate", tmp_path / name, "--baseline", source, *data[:2], "--tokens", 192)["kl"] < limit
    assert cli("measure-sparsity", tmp_path / "fast", *data)["blocks_skipped"] > 0.1
    assert "only a mixer" in cli.error("convert", source, "--out", tmp_path / "a", "--stage", 2)
    assert "only a mixer" in cli.error("train-predictors", source, "--out", tmp_path / "a")


def test_what_recurrent_layers_rule_out_is_refused(cli, checkpoint, tmp_path):
    assert "recurrent" in cli.error("run", checkpoint("granite4h"), "--prompt", "a", "--lazy")
    assert "recurrent" in cli.error(
        "train-predictors", checkpoint("lfm2", 1, False), "--out", tmp_path / "a", "--heads"
    )
    AutoConfig.for_model("granitemoehybrid", num_local_experts=0).save_pretrained(tmp_path / "mamba")
    assert "no attention layer" in cli.error("run", tmp_path / "mamba", "--prompt", "a")
    path = shutil.copytree(checkpoint("qwen3_5"), tmp_path / "gelu") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_act": "gelu"}))
    assert "only silu" in cli.error("run", path.parent, "--prompt", "a")


@pytest.mark.parametrize(("model", "version"), [("granite4h", "5.22.1"), ("nemotron_h", "5.24.0")])
def test_a_transformers_that_computes_another_mamba_is_refused(checkpoint, monkeypatch, model, version):
    path = checkpoint(model)
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.raises(ValueError, match="needs transformers 5"):
        relufy.load_model(path)
