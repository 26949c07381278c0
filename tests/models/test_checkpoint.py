import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, LlamaForCausalLM

import relufy
import tiny

IDS = tiny.token_ids()
# Written out apart from the family table, which they check.
ACTIVATION_KEYS = dict.fromkeys(["llama", "gpt_neox", "qwen3", "phi3"], "hidden_act") | {"falcon": "activation"}
ACTIVATION_KEYS |= dict.fromkeys(["gemma2", "gemma3_text"], "hidden_activation")


def edited(source, folder, **changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_transformers_loads_stage_1_and_agrees(checkpoint, family):
    path = checkpoint(family, 1)
    plain = AutoModelForCausalLM.from_pretrained(path)
    assert getattr(plain.config, ACTIVATION_KEYS.get(tiny.VARIANTS[family][0], "activation_function")) == "relu"
    assert torch.equal(tiny.logits_of(plain, IDS), tiny.logits_of(relufy.load_model(path), IDS))


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("loader", [AutoModelForCausalLM, AutoModel])
def test_transformers_refuses_stage_2(checkpoint, family, loader):
    with pytest.raises(KeyError, match="relu_needs_relufy_load_model"):
        loader.from_pretrained(checkpoint(family, 2))


def test_a_copy_saved_by_the_user_is_refused_too(checkpoint, tmp_path):
    model = relufy.load_model(checkpoint("llama", 2))
    model.save_pretrained(tmp_path)
    with pytest.raises(KeyError, match="relu_needs_relufy_load_model"):
        LlamaForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(tiny.logits_of(relufy.load_model(tmp_path), IDS), tiny.logits_of(model, IDS))


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_stage_2_is_relu_in_the_mlp_and_after_each_norm_of_a_block(checkpoint, variant):
    key = ACTIVATION_KEYS.get(tiny.VARIANTS[variant][0], "activation_function")
    by_hand = AutoModelForCausalLM.from_pretrained(checkpoint(variant), **{key: "relu"})
    others = ("q_norm", "k_norm", *(("post_attention_layernorm", "post_feedforward_layernorm") * ("gemma" in variant)))
    for name, module in by_hand.named_modules():
        if "Norm" in type(module).__name__ and (".0." in name or ".1." in name) and not name.endswith(others):
            module.register_forward_hook(lambda _, __, output: output.clamp(min=0))
    converted = relufy.load_model(checkpoint(variant, 2, repair=False))
    assert torch.equal(tiny.logits_of(converted, IDS), tiny.logits_of(by_hand, IDS))


def test_what_comes_with_a_model_survives_every_step(cli, text_file, tmp_path):
    source = tiny.make_model(tmp_path / "tiny", dtype=torch.bfloat16)
    source = edited(source, tmp_path / "a", auto_map={"AutoModel": "remote.Model"})
    (source / "remote.py").write_text("raise SystemExit('remote code ran')")
    (source / "generation_config.json").write_text('{"eos_token_id": [1, 7], "temperature": 0.6}')
    cli("convert", source, "--out", tmp_path / "b", "--data", text_file, "--tokens", 512)
    cli("finetune", tmp_path / "b", "--out", tmp_path / "c", "--data", text_file, "--tokens", 256)
    for folder in (tmp_path / "b", tmp_path / "c"):
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert (model.dtype, len(model.lm_head.weight)) == (torch.bfloat16, tiny.VOCAB)
        assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}
        assert AutoTokenizer.from_pretrained(folder).chat_template == tiny.CHAT_TEMPLATE
        generation = GenerationConfig.from_pretrained(folder)
        assert (generation.eos_token_id, generation.temperature) == ([1, 7], 0.6)
        assert "auto_map" not in (folder / "config.json").read_text() and not list(folder.glob("*.py"))
    block = AutoConfig.from_pretrained(tmp_path / "c").relufy
    assert (block["format_version"], block["original"]) == (7, "a")
    assert block["plan"] == [{"down": {"kind": "relu"}}] * 2
    assert [(step["step"], step["tokens"]) for step in block["steps"]] == [("convert", 512), ("finetune", 256)]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "unknown family 'mamba'. Known: arcee, bamboo, ernie4_5, exaone4, falcon, gemma, "),
        ({"model_type": "deepseek_v3", "n_routed_experts": 8}, "unknown family 'deepseek_v3'"),
        ({"model_type": "llava", "vision_config": {"depth": 1}}, "unknown family 'llava'"),
        ({"quantization_config": {"bits": 4}}, "already quantized"),
        ({"hidden_act": "fancy"}, "unknown activation 'fancy'"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 100}, "do not fit its config"),
        ({"num_hidden_layers": 10**10}, "num_hidden_layers"),
        ({"num_hidden_layers": 1}, "does not ask for, so it would run as another model: model.layers.1."),
        ({"num_key_value_heads": 0}, "kv_heads"),
        ({"rms_norm_eps": float("nan")}, "not finite"),
        ({"pad_token_id": 331}, "pad_token_id 331"),
        ({"relufy": {"format_version": 99}}, "format version 99"),
        ({"relufy": {"format_version": 1}}, "damaged"),
        ({"relufy": {"format_version": 1, "plan": [{"o": {"kind": "new"}}], "original": "", "steps": []}}, "plan"),
    ],
)
def test_models_that_cannot_be_taken_are_refused_by_cause(cli, checkpoint, text_file, tmp_path, changes, cause):
    model = edited(checkpoint(), tmp_path / "model", **changes)
    assert cause in cli.error("convert", model, "--out", tmp_path / "out", "--data", text_file)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("kept", [None, 0, 0.5])
def test_a_missing_empty_or_cut_off_model_file_is_named(cli, checkpoint, tmp_path, name, kept):
    file = shutil.copytree(checkpoint(), tmp_path / "model") / name
    content = file.read_bytes()
    file.unlink()
    if kept is not None:
        file.write_bytes(content[: int(len(content) * kept)])
    assert name.removesuffix(".json") in cli.error("run", file.parent, "--prompt", "a")


def test_a_missing_weight_is_not_made_up(checkpoint, tmp_path):
    file = shutil.copytree(checkpoint(), tmp_path / "model") / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if "1.mlp.up" not in name}, file)
    with pytest.raises(relufy.UserError, match=r"layers\.1\.mlp\.up_proj"):
        relufy.load_model(file.parent)


@pytest.mark.parametrize("name", ["./nowhere", "nowhere", "no/such"])
def test_a_missing_model_is_named(cli, name):
    assert name in cli.error("measure-sparsity", name)
