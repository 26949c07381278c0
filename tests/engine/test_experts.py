"""Mixtures of experts. test_families.py compares each with transformers, plain and under each rule."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import relufy
import tiny
from engines import batch_at, decoded, engine_for, float_matmuls
from jobs import launch, metrics
from relufy.calibration.predictors.cutoffs import find_biases
from relufy.calibration.predictors.statistics import Sample
from relufy.calibration.quantization.gptq import Hessian, SiteGptq
from relufy.evaluation.bytes_read import bytes_per_token
from relufy.formats.storage import open_weights
from relufy.kernels import make_backend
from relufy.models.block import blocks_of
from relufy.models.experts import route

IDS, CPU = tiny.token_ids(), torch.device("cpu")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def int4(cli, checkpoint, text_file, tmp_path_factory):
    source, out = checkpoint("qwen2_moe", 1, False, "threshold"), tmp_path_factory.mktemp("int4")
    cli("export", source, "--out", out, "--weights", "int4", "--data", text_file, "--tokens", 2048)
    return out


@pytest.mark.parametrize("variant", tiny.MIXTURES)
def test_state_dicts_and_files_keep_the_names_and_values_of_transformers(checkpoint, tmp_path, variant):
    model, plain = relufy.load_model(path := checkpoint(variant)), AutoModelForCausalLM.from_pretrained(path)
    tiny.assert_near(tiny.logits_of(model, IDS), tiny.logits_of(plain, IDS))
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()), rtol=0, atol=0)
    for weight in model.parameters():
        weight.data.zero_()
    model.load_state_dict(plain.state_dict())
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (tmp_path, path)), rtol=0, atol=0)


@pytest.mark.parametrize("variant", tiny.MIXTURES)
def test_stage_1_loads_in_plain_transformers(checkpoint, variant):
    plain = AutoModelForCausalLM.from_pretrained(path := checkpoint(variant, 1, False))
    tiny.assert_near(relufy.Engine.load(path).logits(IDS), tiny.logits_of(plain, IDS))


@pytest.mark.parametrize(("stage", "activation"), [(1, "threshold"), (2, "relu")])
def test_no_rule_reaches_the_router(checkpoint, stage, activation):
    model, seen = relufy.load_model(checkpoint("mixtral", stage, False, activation)), []
    for module in (model.model.layers[1].mlp.router, model.model.layers[1].mlp.gate_proj):
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    tiny.logits_of(model, IDS)
    assert seen[0].all() and not seen[1].all()


@settings(max_examples=25)
@given(st.integers(1, 110), st.sampled_from([1, 2, 6]), st.booleans(), st.integers(0, 99))
def test_the_cpu_reads_only_chosen_experts_and_gives_a_token_the_bits_that_it_gets_alone(
    int4, tokens, threads, rounds, seed
):
    """With 6 threads, which is more than the experts that a token passes, all share each product."""
    weights, before = open_weights(str(int4), CPU), torch.get_num_threads()
    layer, x = weights.layers[0], torch.randn(tokens, 60, generator=torch.Generator().manual_seed(seed))
    reference = make_backend("reference", weights, torch.float32)
    chosen = route(reference.linear(x, layer.router_norm, layer.router), weights.manifest.config.mlps[0]).chosen
    poisoned = {
        name: replace(each := getattr(layer, name), weight=each.weight.clone()) for name in ("gate", "up", "down")
    }
    for matrix in poisoned.values():
        matrix.weight.view(9, -1)[~torch.isin(torch.arange(9), chosen)] = 255  # Their scales become NaN.
    weights.layers[0] = replace(layer, **poisoned)
    torch.set_num_threads(threads)
    with nullcontext() if rounds else float_matmuls():
        cpu = make_backend("cpu", weights, torch.float32)
    torch.set_num_threads(before)

    def output(backend, rows):
        backend.mlp(0, rows, batch_at(weights, *len(rows) * [[1]])[0], out := torch.zeros_like(rows))
        return out

    found, expected = output(cpu, x), output(reference, x)
    # In integers, a neuron right at its threshold may fall on the other side.
    assert (found - expected).norm() <= (0.02 if rounds else 1e-5) * expected.norm()
    assert torch.equal(found[-1:], output(cpu, x[-1:].clone()))


@float_matmuls()
def test_replayed_steps_follow_the_router(int4):
    found, expected = (relufy.Engine.load(int4, backend=name, dtype="float32") for name in ("cpu", "reference"))
    tiny.assert_near(decoded(found, IDS), expected.logits(IDS))


def test_an_expert_that_the_text_seldom_reaches_is_rounded_as_well_as_with_no_text():
    torch.manual_seed(0)
    matrix, inputs = torch.randn(3 * 64, 96), [torch.randn(count, 64) * (torch.rand(64) < 0.3) for count in (0, 2, 900)]
    hessian = Hessian(torch.stack([x.T @ x for x in inputs]), [len(x) for x in inputs])
    rounded = SiteGptq(hessian).to_int4(matrix, True).dequantize()
    errors = [
        float(error.norm() / whole.norm())
        for error, whole in zip((rounded - matrix).chunk(3), matrix.chunk(3), strict=True)
    ]
    assert max(errors[:2]) < 0.09 and errors[1] == pytest.approx(errors[0], rel=0.05)


def test_bytes_count_only_the_experts_that_a_token_passes(cli, checkpoint, text_file, tmp_path):
    attention, router, expert, head = 60 * (100 + 60), 5 * 60, 3 * 60 * 44, tiny.VOCAB * 60
    found = cli(
        "measure-sparsity", checkpoint("mixtral"), "--data", text_file, "--tokens", 192, "--report", tmp_path / "a.html"
    )
    assert found["dense_multiply_adds"] == 2 * (attention + 2 * expert) + head
    assert found["aggregated_sparsity"]["1"] == pytest.approx(3 / 5, abs=1e-3)
    assert found["aggregated_sparsity"]["32"] < 0.2
    found = cli("bench", checkpoint("mixtral"), "--rounds", 1, "--prompt-tokens", 12, "--max-new-tokens", 4)
    cache = 2 * 2 * 2 * 10 * 9
    assert found["variants"]["dense"]["bytes_per_token"] == 4 * (2 * (attention + router + 2 * expert) + head + cache)


def test_optimize_keeps_its_budget_and_the_router(cli, checkpoint, text_file, tmp_path):
    source, data = checkpoint("granitemoe"), ["--data", text_file, "--tokens", 2048]
    found = cli("optimize", source, "--out", tmp_path, *data, "--sparsity", 0.3)
    assert found["blocks_skipped"] == pytest.approx(0.3, abs=0.04)
    assert cli("evaluate", tmp_path, "--baseline", source, *data)["kl"] == pytest.approx(found["kl"], rel=0.3)
    stored = load_file(source / "model.safetensors")["model.layers.1.block_sparse_moe.router.layer.weight"]
    assert torch.equal(load_file(tmp_path / "layer-001.safetensors")["router"], stored)


@pytest.mark.parametrize("options", [[], ["--lora"], ["--set", "gradient_checkpointing=true"]], ids=str)
def test_training_moves_the_experts_and_not_the_router(cli, checkpoint, text_file, tmp_path, options):
    source, data = checkpoint("qwen2_moe", 1, False), ["--data", text_file, "--tokens", 2048, "--batch-tokens", 192]
    found = cli("finetune", source, "--out", tmp_path, *data, "--config", "quick", *options)
    before, after = (load_file(each / "model.safetensors") for each in (source, tmp_path))
    same = {name for name in before if "layers.0.mlp" in name and torch.equal(before[name], after[name])}
    assert same == {f"model.layers.0.mlp.{name}.weight" for name in ("gate", "shared_expert_gate")}
    assert found["held_out"]["after"]["kl"] < found["held_out"]["before"]["kl"]
    assert cli("evaluate", tmp_path, "--baseline", checkpoint("qwen2_moe"), *data[:4])["kl"] == pytest.approx(
        found["held_out"]["after"]["kl"], rel=0.2
    )


def test_two_processes_under_fsdp_train_experts_through_thresholds_as_one_does(cli, checkpoint, text_file, tmp_path):
    command = ["finetune", checkpoint("granitemoeshared", 1, False, "threshold"), "--data", text_file, "--tokens", 768]
    command += ["--batch-tokens", 384, "--config", "quick"]
    cli(*command, "--out", one := tmp_path / "one")
    launch(*command, "--set", "fsdp=true", out=(two := tmp_path / "two"))
    assert metrics(two, "grad_norm") == pytest.approx(metrics(one, "grad_norm"), rel=1e-2)
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (one, two)), rtol=0, atol=1e-3)


@pytest.mark.parametrize("activation", ["relu", "threshold"])
def test_compress_clusters_the_experts(cli, checkpoint, text_file, tmp_path, activation):
    source, data = checkpoint("granitemoeshared", 1, False, activation), ["--data", text_file, "--tokens", 1024]
    cli("compress", source, "--out", tmp_path, *data, "--bits", 4, "--set", f"teacher={source}")
    formats = json.loads((tmp_path / "manifest.json").read_text())["formats"]["layer-000"]
    assert (formats["down"], formats["router"]) == ("int4-row-column", "fp32")
    assert cli("evaluate", tmp_path, "--baseline", source, *data[:2], "--tokens", 192)["kl"] < 0.1


def test_a_gpu_budget_places_whole_layers_of_experts(cli, int4):
    least = cli.error("run", int4, "--prompt", "a", "--gpu-budget", "1KB")
    assert "too little" in least
    whole = relufy.Engine.load(int4, gpu_budget="1GB", dtype="float32")
    short = relufy.Engine.load(int4, gpu_budget=str(whole.model.placement.gpu_bytes - 1), dtype="float32")
    assert sorted(short.model.placement.neurons) == [0, 180]
    tiny.assert_near(short.logits(IDS), whole.logits(IDS))


@pytest.mark.parametrize("variant", ["mixtral", "qwen2_moe", "granitemoeshared"])
def test_the_repair_of_stage_2_pays_and_leaves_the_router_its_weights_and_its_norm(checkpoint, variant):
    ids = tiny.make_tokenizer().encode(tiny.documents(1, seed=5)[0])[:40]
    paths = checkpoint(variant), checkpoint(variant, 2, False), checkpoint(variant, 2)
    models = [relufy.load_model(path) for path in paths]
    original, swapped, repaired = (tiny.logits_of(model, ids) for model in models)
    assert (repaired - original).norm() < 0.7 * (swapped - original).norm()
    x, seen = torch.randn(9, 60), []
    for block in (blocks_of(model)[1] for model in models):
        mixture = block.mixture
        mixture.router.register_forward_hook(lambda _, __, logits: seen.append(logits))
        mixture(block.module.post_attention_layernorm(x))
    assert torch.equal(seen[0], seen[2])
    for backend in "reference", "cpu":
        tiny.assert_near(relufy.Engine.load(paths[2], backend=backend).logits(ids), repaired)


@pytest.mark.parametrize("variant", ["llama", "granitemoeshared"])
@pytest.mark.parametrize(
    ("stage", "command"),
    [
        (0, ["convert", "--stage", 2]),
        (2, ["finetune", "--config", "quick", "--batch-tokens", 768]),
        (2, ["compress", "--bits", 4, "--batch-tokens", 768]),
    ],
    ids=str,
)
def test_a_seed_gives_the_same_weights_twice(cli, checkpoint, text_file, tmp_path, variant, stage, command):
    """These tests have two threads, and the batches are large enough for PyTorch to use both."""
    options = [checkpoint(variant, stage), "--data", text_file, "--tokens", 3072, "--seed", 0]
    for out in "ab":
        cli(*command, *options, "--out", tmp_path / out)
    first, second = ({file.name: load_file(file) for file in (tmp_path / out).glob("*.safetensors")} for out in "ab")
    assert first
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("options", [[], ["--lora"]], ids=str)
def test_the_biases_of_stage_2_go_through_training_and_rounding(cli, checkpoint, text_file, tmp_path, options):
    source, data = checkpoint("mixtral", 2), ["--data", text_file, "--tokens", 1024]
    cli("finetune", source, "--out", tuned := tmp_path / "tuned", *data, "--config", "quick", *options)
    assert cli("evaluate", tuned, "--baseline", source, *data)["kl"] < 0.3
    cli("export", tuned, "--out", tmp_path / "int8", "--weights", "int8")
    assert cli("evaluate", tmp_path / "int8", "--baseline", tuned, *data)["kl"] < 0.05


def test_an_expert_that_the_text_seldom_reaches_has_no_neuron_skipped():
    torch.manual_seed(0)
    values, chosen = torch.randn(900, 4), torch.tensor(890 * [[0]] + 10 * [[1]])
    sample = Sample(values, values, values.relu().square(), chosen, 3)
    biases = find_biases(values + 0.1 * torch.randn_like(values), sample, torch.ones(12), 0.9)
    assert (biases[:4] < 0).all() and (biases[4:] > 1000).all()


def test_the_bytes_of_a_predictor_that_chooses_nothing_by_hand(predicted):
    weights = open_weights(str(predicted("mixtral")), CPU)
    for layer in weights.layers:
        layer.predictors["neurons"].last.bias.fill_(-1e9)
    own = sum(
        each.weight.nbytes * (2 / 5 if each.experts > 1 else 1)
        for layer in weights.layers
        for each in layer.predictors["neurons"].matrices()
    )
    engine = engine_for(weights, "cpu")
    found = bytes_per_token(engine.model, engine.options, [IDS[:9], IDS[:9]], 1)
    assert found == pytest.approx((own + 4 * (2 * 60 * (100 + 60 + 5) + 331 * 60)) / 2 + 9 * 2 * 2 * 2 * 10 * 4)


def test_predictors_follow_their_experts_to_the_cpu_and_leave_a_prompt_beside_them_exact(predicted):
    path = predicted("qwen2_moe")
    whole = relufy.Engine.load(path, gpu_budget="1GB")
    short = relufy.Engine.load(path, gpu_budget=str(whole.model.placement.gpu_bytes - 1))
    assert sorted(short.model.placement.neurons) == [0, 180]
    early = short.add_scoring(IDS, 0, prompt=True)
    short.wait([early, prompt := short.add_scoring(IDS[::-1], len(IDS) - 1, prompt=True)])
    exact = relufy.Engine.load(path, predictors=False)
    tiny.assert_near(early.logits, whole.logits(IDS))
    tiny.assert_near(prompt.logits, exact.logits(IDS[::-1])[-1:])
    assert not torch.allclose(early.logits, exact.logits(IDS), atol=0.01)


def test_powerinfer_has_no_experts(cli, checkpoint, tmp_path):
    assert "qwen3_moe" in cli.error(
        "export", checkpoint("qwen3_moe", 1, False), "--out", tmp_path, "--format", "powerinfer"
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"shared_expert_intermediate_size": 50}, "whole number of times"),
        ({"num_experts_per_tok": 8}, "num_experts_per_tok"),
    ],
)
def test_configs_that_the_block_cannot_express_are_refused(cli, checkpoint, tmp_path, change, cause):
    config = json.loads((checkpoint("qwen2_moe") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    assert cause in cli.error("run", tmp_path, "--prompt", "a")


@pytest.mark.parametrize("change", [{"active_experts": 8}, {"shared_experts": -1}, {"experts": 0}, {"shared_gate": 2}])
def test_counts_that_would_take_a_kernel_out_of_bounds_are_refused(cli, int4, tmp_path, change):
    manifest = json.loads((shutil.copytree(int4, tmp_path / "copy") / "manifest.json").read_text())
    manifest["shape"] |= change
    (tmp_path / "copy/manifest.json").write_text(json.dumps(manifest))
    assert "do not fit together" in cli.error("run", tmp_path / "copy", "--prompt", "a")
