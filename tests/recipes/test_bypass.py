"""The default of `convert`: a shift for each neuron and a linear bypass. Plain transformers is the reference."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import relufy
import tiny
from engines import decoded
from relufy.models.block import blocks_of

IDS = tiny.token_ids(24)
# These get no bypass, or plain transformers cannot run their ReLU.
OTHERS = *tiny.MIXTURES, *tiny.ROUTERS, *tiny.HYBRIDS, "gemma4-e2b", "gemma4-26b", "opt"
DENSE = [name for name in tiny.VARIANTS | tiny.RECENT if name not in OTHERS]


def in_transformers(path):
    model, report = AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("variant", [*DENSE, "mistral", "qwen2", "gemma"])
def test_plain_transformers_and_every_cpu_backend_compute_the_same_model(checkpoint, variant):
    path = checkpoint(variant, 1)
    expected = tiny.logits_of(in_transformers(path), IDS)
    tiny.assert_near(tiny.logits_of(relufy.load_model(path), IDS), expected)
    for backend in "reference", "cpu":
        tiny.assert_near(decoded(relufy.Engine.load(path, backend=backend), IDS, 20), expected[19:])


@pytest.mark.parametrize("variant", ["llama", "phi3"])
def test_the_files_have_a_neuron_for_each_hidden_channel_and_the_runtime_one_matrix(checkpoint, tmp_path, variant):
    relufy.load_model(checkpoint(variant, 1)).save_pretrained(path := tmp_path)
    assert torch.equal(in_transformers(path).model.layers[0].mlp.down_proj.weight[:, 172:], torch.eye(60))
    layer = relufy.Engine.load(path).model.weights.layers[0]
    assert (layer.gate.outputs, layer.bypass.inputs, layer.bypass.outputs) == (172, 60, 60)
    assert (layer.carrier is None) == (variant == "llama")  # Phi-3 cannot have biases.


def test_the_weights_skipped_are_net_of_the_bypass(cli, checkpoint, text_file, tmp_path):
    path, data, zeros = checkpoint("llama", 1), ["--data", text_file, "--tokens", 96], []
    model = in_transformers(path)
    for layer in model.model.layers:
        layer.mlp.down_proj.register_forward_pre_hook(lambda _, x: zeros.append((x[0][..., :172] == 0).float().mean()))
    tiny.logits_of(model, tiny.make_tokenizer().encode(" ".join(tiny.documents(3)))[:96])
    found = cli("measure-sparsity", path, *data)
    assert found["sparsity"]["down"] == pytest.approx(sum(zeros).item() / 2, abs=0.02)
    original = 60 * (100 + 60 + 3 * 172)
    assert found["blocks_skipped"] == pytest.approx(60 * (2 * 172 * found["sparsity"]["down"] - 60) / original)
    cli("export", path, "--out", tmp_path)
    assert cli("measure-sparsity", tmp_path, *data)["blocks_skipped"] == pytest.approx(
        found["blocks_skipped"], abs=0.01
    )


def test_it_is_nearer_the_original_than_repair_without_it_which_changes_no_shape(cli, checkpoint, text_file, tmp_path):
    options = ["--data", text_file, "--tokens", "2k", "--passes", 0, "--no-bypass"]
    plain = cli("convert", checkpoint(), "--out", tmp_path / "plain", *options)
    options[-1:] = "--sparsity", plain["sparsity"]["down"]
    shifted = cli("convert", checkpoint(), "--out", tmp_path / "shifted", *options)
    assert shifted["bypass"] and not plain["bypass"] and shifted["sparsity"]["down"] > plain["sparsity"]["down"] - 0.02
    models = [in_transformers(path) for path in (checkpoint(), plain["out"], shifted["out"])]
    assert [each.shape for each in models[0].parameters()] == [each.shape for each in models[1].parameters()]
    ids = tiny.make_tokenizer().encode(" ".join(tiny.documents(3, seed=5)))[:96]
    original, without, with_it = (tiny.logits_of(model, ids) for model in models)
    assert (with_it - original).norm() < 0.8 * (without - original).norm()


@pytest.mark.parametrize("variant", ["llama", "gpt2"])
def test_shifts_alone_reach_a_sparsity(cli, checkpoint, text_file, tmp_path, variant):
    options = ["--data", text_file, "--tokens", "1k", "--passes", 0, "--sparsity", 0.85]
    found = cli("convert", checkpoint(variant), "--out", tmp_path, *options)
    assert found["sparsity"]["down"] == pytest.approx(0.85, abs=0.02) and not found["needs_relufy"]


@pytest.mark.parametrize(("variant", "options"), [("llama", ["--lora"]), ("phi3", [])])
def test_fine_tuning_trains_it_and_keeps_it_a_bypass(cli, checkpoint, text_file, tmp_path, variant, options):
    cli("finetune", checkpoint(variant, 1), "--out", tmp_path, "--data", text_file, "--tokens", 192, *options)
    before, after = map(relufy.load_model, (checkpoint(variant, 1), tmp_path))
    assert not torch.equal(*(blocks_of(model)[0].get("bypass").weight for model in (before, after)))
    tiny.assert_near(tiny.logits_of(after, IDS), tiny.logits_of(in_transformers(tmp_path), IDS))


def test_neurons_that_were_changed_elsewhere_are_refused_until_they_count_as_ordinary(checkpoint, tmp_path):
    path = shutil.copytree(checkpoint("llama", 1), tmp_path / "model")
    weights = load_file(path / "model.safetensors")
    weights["model.layers.1.mlp.gate_proj.weight"][-3] += 0.5
    save_file(weights, path / "model.safetensors", {"format": "pt"})
    with pytest.raises(relufy.UserError, match=r'no longer a linear bypass.*set "bypass" to false'):
        relufy.Engine.load(path)
    config = json.loads((path / "config.json").read_text())
    config["relufy"]["bypass"] = False
    (path / "config.json").write_text(json.dumps(config))
    tiny.assert_near(relufy.Engine.load(path).logits(IDS), tiny.logits_of(in_transformers(path), IDS))


def test_an_adapter_may_change_its_neurons(checkpoint, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["gate_proj", "down_proj"], init_lora_weights=False)
    model = get_peft_model(in_transformers(checkpoint("llama", 1)), config)
    model.save_pretrained(tmp_path)
    tiny.assert_near(relufy.Engine.load(tmp_path).logits(IDS), tiny.logits_of(model, IDS))


def test_powerinfer_refuses_it_and_names_the_way_out(cli, checkpoint, text_file, tmp_path):
    source = tiny.make_model(tmp_path / "in", hidden_size=48)
    cli("convert", source, "--out", tmp_path / "relu", "--data", text_file, "--tokens", 400, "--passes", 0)
    assert "--no-bypass" in cli.error("export", tmp_path / "relu", "--out", tmp_path / "out", "--format", "powerinfer")


def test_it_is_refused_where_it_cannot_be_added(cli, checkpoint, tmp_path):
    assert "no experts" in cli.error("convert", checkpoint("mixtral"), "--out", tmp_path, "--bypass")


def test_quick_lowers_the_learning_rate_for_a_model_with_a_bypass(cli, checkpoint, text_file, tmp_path):
    options = ["--data", text_file, "--tokens", 64, "--config", "quick", "--set", "held_out_tokens=0"]
    with_bypass, without = (
        cli("finetune", checkpoint("llama", 1), "--out", tmp_path / str(index), *options, *more)["lr"]
        for index, more in enumerate([[], ["--set", "bypass_lr_scale=1"]])
    )
    assert with_bypass == pytest.approx(without / 4)
