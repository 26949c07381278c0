"""Every family and awkward setting, against transformers' eager attention. The windows are shorter than the text."""

from functools import cache
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import relufy
import tiny
from engines import decoded, float_matmuls
from jobs import pipeline_for
from relufy.models.block import blocks_of
from relufy.models.checkpoint.loading import load_without_plan
from relufy.models.plan import THRESHOLD, Plan, Rule
from relufy.models.surgery import apply_plan

IDS = tiny.token_ids(40)
INTERPRETED = tiny.TRITON_DEVICE.type == "cpu"
EVERY = [*tiny.VARIANTS, *tiny.AWKWARD, *tiny.RECENT, *tiny.SQUARED, *tiny.SINGLE_SUBLAYERS]
RULES = [*product(["threshold", "relu", "shifted-relu", "fatrelu", "drelu"], [1]), ("relu", 2)]
IN_TRITON = ["gemma2", "gemma3", "opt-350m"] if INTERPRETED else EVERY


@cache
def eager_logits(path):
    return tiny.logits_of(AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager"), IDS)


@pytest.mark.parametrize("variant", EVERY)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_decode_and_prefill(checkpoint, variant, backend):
    engine, expected = relufy.Engine.load(checkpoint(variant), backend=backend), eager_logits(checkpoint(variant))
    tiny.assert_near(engine.logits(IDS), expected)
    engine.scheduler.step_tokens = 13
    tiny.assert_near(decoded(engine, IDS, 35), expected[34:])


@pytest.mark.triton
@pytest.mark.parametrize("variant", IN_TRITON)
def test_triton_decodes_past_the_window(checkpoint, variant):
    engine = relufy.Engine.load(checkpoint(variant), dtype="float32", backend="triton")
    tiny.assert_near(decoded(engine, IDS, 38), eager_logits(checkpoint(variant))[37:])


def cases_with_rules():
    for variant, (activation, stage) in product(tiny.RECENT, [(None, 0), *RULES]):
        if stage < 2 or variant not in ("olmo2", "olmo3", "exaone4"):
            yield from ((variant, activation, stage, backend) for backend in ("reference", "cpu") if stage)
            yield pytest.param(variant, activation, stage, "triton", marks=pytest.mark.triton)


@pytest.mark.parametrize(("variant", "activation", "stage", "backend"), list(cases_with_rules()))
def test_each_rule_gives_the_logits_of_transformers_in_a_batch(checkpoint, variant, activation, stage, backend):
    path = checkpoint(variant, stage, False, activation)
    model, engine = relufy.load_model(path), relufy.Engine.load(path, dtype="float32", backend=backend)
    texts = [IDS[:35], IDS[20:23]]
    sequences = [engine.add_scoring(ids, len(ids) - 2, prompt=True) for ids in texts]
    engine.wait(sequences)
    for ids, sequence in zip(texts, sequences, strict=True):
        tiny.assert_near(sequence.logits, tiny.logits_of(model, ids)[-2:])
    tiny.assert_near(engine.logits(IDS[:1]), tiny.logits_of(model, IDS[:1]))


def test_thresholds_hold_when_transformers_runs_only_the_last_token_through_layers_that_share_a_cache(checkpoint):
    model = relufy.load_model(checkpoint("gemma4-e2b", 1, activation="threshold"))
    found = model(torch.tensor([IDS[:9]]), logits_to_keep=1).logits[0]
    tiny.assert_near(found, tiny.logits_of(model, IDS[:9])[-1:])


@pytest.mark.parametrize("variant", EVERY)
def test_thresholds_spare_only_the_first_token_when_transformers_decodes_from_its_cache(checkpoint, variant):
    model, ids = load_without_plan(str(checkpoint(variant))), torch.tensor([IDS[:5]])
    apply_plan(model, Plan(tuple({"down": Rule(THRESHOLD, 0.5, True)} for _ in blocks_of(model))))
    with torch.no_grad():
        output = model(ids[:, :4], use_cache=True)
        found = model(ids[:, 4:], **{key: output[key] for key in output if key != "logits"}).logits[0]
    tiny.assert_near(found, tiny.logits_of(model, IDS[:5])[4:])


def test_a_model_without_norms_before_its_sublayers_has_no_stage_2(cli, checkpoint, tmp_path):
    assert "no norms before" in cli.error("convert", checkpoint("olmo2"), "--out", tmp_path, "--stage", 2)


@pytest.mark.parametrize(
    "variant", ["granite", "olmo2", "granitemoeshared", "gpt_oss", "qwen3_5", "gemma4-e2b", "gemma4-26b"]
)
def test_repair_comes_nearer_the_original_than_a_plain_swap(checkpoint, variant):
    ids = tiny.make_tokenizer().encode(tiny.documents(1, seed=5)[0])[:40]
    original, swapped, repaired = (
        tiny.logits_of(relufy.load_model(checkpoint(variant, *how)), ids) for how in ((0,), (1, False), (1, True))
    )
    assert (repaired - original).norm() < 0.8 * (swapped - original).norm()


@pytest.mark.parametrize("variant", ["qwen2", "gemma2", "gemma3", "phi3", "opt-350m", "granite4", "olmo3", "glm4"])
@pytest.mark.slow
def test_every_command_takes_it(cli, checkpoint, text_file, tmp_path, variant):
    source, data = checkpoint(variant), ["--data", text_file, "--tokens", 1024]
    zeros, tuned, predicted, small = (tmp_path / name for name in ("zeros", "tuned", "predicted", "small"))
    cli("convert", source, "--out", zeros, *data, "--activation", "threshold", "--sparsity", 0.2)
    assert cli("measure-sparsity", zeros, *data)["blocks_skipped"] == pytest.approx(0.2, abs=0.03)
    cli("finetune", zeros, "--out", tuned, *data, "--lora", "--set", "distill=0.5")
    cli("export", tuned, "--out", tmp_path / "int8", "--weights", "int8")
    assert cli("evaluate", tmp_path / "int8", "--baseline", tuned, *data[:2], "--tokens", 192)["kl"] < 0.1
    assert cli("bench", tmp_path / "int8", "--rounds", 1, "--prompt-tokens", 12)["variants"]["sparse"]["gb_per_s"] > 0
    cli("compress", source, "--out", small, *data, "--bits", 4)
    assert cli("evaluate", small, "--baseline", source, *data[:2], "--tokens", 192)["kl"] < 0.6
    cli("train-predictors", checkpoint(variant, 1), "--out", predicted, *data, "--recall", 0.9, "--heads")
    with float_matmuls():
        found, expected = (relufy.Engine.load(predicted, backend=name).logits(IDS) for name in ("cpu", "reference"))
    tiny.assert_near(found, expected)


@pytest.mark.parametrize("variant", ["gemma2", "gemma3", "opt-350m", "granite"])
def test_evaluate_gives_the_loss_of_transformers(cli, checkpoint, tmp_path, variant):
    (tmp_path / "a.txt").write_text(text := " ".join(tiny.documents(3)))
    ids = torch.tensor([tiny.make_tokenizer().encode(text)[:40]])
    loss = AutoModelForCausalLM.from_pretrained(checkpoint(variant), attn_implementation="eager")(ids, labels=ids).loss
    found = cli("evaluate", checkpoint(variant), "--data", tmp_path / "a.txt", "--tokens", 40)["perplexity"]
    assert found == pytest.approx(loss.exp().item(), rel=1e-4)


@pytest.mark.parametrize("variant", EVERY)
def test_a_sweep_gives_each_block_the_arguments_that_transformers_gives_it(checkpoint, tmp_path, variant):
    pipeline, windows = pipeline_for(checkpoint(variant), tmp_path), [torch.tensor(IDS[:9]), torch.tensor(IDS)]
    scorer = pipeline.head().scorer(windows, pipeline.forward("any", windows).outputs())
    tiny.assert_near(next(scorer(windows[1], 1)), eager_logits(checkpoint(variant))[:-1].log_softmax(1))


def test_a_fused_gate_keeps_its_name_in_files_and_state_dicts(checkpoint, tmp_path):
    model = relufy.load_model(checkpoint("phi3", 1, repair=False))  # Without a bypass, it has the original's shapes.
    plain = AutoModelForCausalLM.from_pretrained(checkpoint("phi3"))
    assert model.state_dict().keys() == plain.state_dict().keys()
    model.save_pretrained(tmp_path)
    tiny.assert_near(eager_logits(tmp_path), tiny.logits_of(model, IDS))
    model.load_state_dict(plain.state_dict())
    assert torch.equal(
        model.model.layers[1].mlp.gate_up_proj.up.weight, plain.model.layers[1].mlp.gate_up_proj.weight[172:]
    )


@pytest.mark.parametrize("backend", ["reference", "cpu", pytest.param("triton", marks=pytest.mark.triton)])
def test_longrope_changes_its_table_under_a_whole_text_as_that_outgrows_the_short_one(checkpoint, backend):
    path, ids = checkpoint("phi3-longrope"), tiny.token_ids(42)
    model, engine = AutoModelForCausalLM.from_pretrained(path), relufy.Engine.load(path, backend=backend, dtype="fp32")
    while len(ids) < 50:
        ids.append(tiny.logits_of(model, ids)[-1, :290].argmax().item())
    prompts = [ids[:42], ids[:46], ids[:40]]  # They share a prefix, but not its keys.
    assert engine.generate_batch(prompts, 4)[:2] == [ids[42:46], ids[46:]]
    for length in 44, 45:
        tiny.assert_near(decoded(engine, ids[:length], length - 1), tiny.logits_of(model, ids[:length])[-2:])


def test_no_draft_reaches_past_the_short_table_of_longrope(checkpoint):
    engine = relufy.Engine.load(path := checkpoint("phi3-longrope"))
    for length in range(36, 42):
        plain, drafted = (engine.generate(IDS[:length], 12, speculate=how) for how in ("off", str(path)))
        assert plain == drafted


@pytest.mark.parametrize("variant", [*tiny.ROUTERS, *tiny.GEMMA4S])
@pytest.mark.slow
def test_biases_and_buffers_survive_repair_training_and_optimize(cli, checkpoint, text_file, tmp_path, variant):
    source, data = (
        tiny.make_model(tmp_path / "source", variant, torch.bfloat16),
        ["--data", text_file, "--tokens", 1024],
    )
    tensors = load_file(source / "model.safetensors")
    exact = {name: torch.rand(len(each)) for name, each in tensors.items() if "correction" in name}
    save_file(tensors | exact, source / "model.safetensors", {"format": "pt"})
    cli("convert", source, "--out", tmp_path / "relu", *data, "--stage", 2)
    for name, options in {"full": [], "lora": ["--lora"]}.items():
        cli("finetune", tmp_path / "relu", "--out", out := tmp_path / name, *data, *options)
        saved = load_file(out / "model.safetensors")
        assert saved.keys() >= tensors.keys() and all(torch.equal(saved[key], exact[key]) for key in exact)
        expected = tiny.logits_of(relufy.load_model(out, dtype="float32"), IDS)
        tiny.assert_near(relufy.Engine.load(out, dtype="float32").logits(IDS), expected)
    with pytest.raises(KeyError, match="needs_relufy"):
        AutoModelForCausalLM.from_pretrained(out)
    cli(
        "train-predictors", checkpoint(variant, 1), "--out", predicted := tmp_path / "predicted", *data, "--recall", 0.9
    )
    with float_matmuls():
        found, expected = (relufy.Engine.load(predicted, backend=name).logits(IDS) for name in ("cpu", "reference"))
    tiny.assert_near(found, expected)
    cli("optimize", checkpoint(variant), "--out", tmp_path / "fast", *data, "--max-kl", 0.1)
    assert cli("evaluate", tmp_path / "fast", "--baseline", checkpoint(variant), *data[:2], "--tokens", 192)["kl"] < 0.2
