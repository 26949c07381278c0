"""What is loaded is what transformers would load, or it is refused."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import relufy
import tiny

IDS = tiny.token_ids()


def save_adapter(base, folder, **options):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, init_lora_weights=False, **{"target_modules": "all-linear"} | options)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for weight in adapted.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("with_base", [True, False])
@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("llama", {}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"target_modules": ["lm_head", "q_proj"]}),
        ("gpt2", {}),
        ("phi3", {}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_is_applied(cli, checkpoint, text_file, tmp_path, variant, options, with_base):
    folder = shutil.copytree(checkpoint(variant), tmp_path / "model") if with_base else tmp_path / "model"
    save_adapter(checkpoint(variant), folder, **options)
    expected = tiny.logits_of(AutoModelForCausalLM.from_pretrained(folder), IDS)
    assert not torch.allclose(expected, tiny.logits_of(relufy.load_model(checkpoint(variant)), IDS), atol=0.1)
    tiny.assert_near(relufy.Engine.load(folder).logits(IDS), expected)
    cli("convert", folder, "--out", tmp_path / "out", "--data", text_file, "--tokens", 256, "--activation", "threshold")
    # A text's first token is dense, so thresholds leave its logits alone.
    tiny.assert_near(tiny.logits_of(relufy.load_model(tmp_path / "out"), IDS)[0], expected[0])


def test_an_adapter_or_a_base_that_lacks_a_weight_is_refused(checkpoint, tmp_path):
    for name in "adapter_model.safetensors", "model.safetensors":
        folder = save_adapter(checkpoint(), shutil.copytree(checkpoint(), tmp_path / name))
        kept = {key: each.clone() for key, each in load_file(folder / name).items() if "1.mlp.up" not in key}
        save_file(kept, folder / name)
        with pytest.raises(relufy.UserError, match=r"missing.*layers\.1\.mlp\.up_proj"):
            relufy.load_model(folder)


def with_tensors(source, folder, **extra):
    file = shutil.copytree(source, folder) / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items()} | extra, file)
    return folder


def test_tensors_that_the_config_does_not_ask_for_are_refused_but_old_buffers_pass(cli, checkpoint, tmp_path):
    model = with_tensors(checkpoint(), tmp_path / "a", **{"model.layers.0.mlp.up_proj.bias": torch.ones(172)})
    assert "layers.0.mlp.up_proj.bias" in cli.error("run", model, "--prompt", "a")
    names = [f"gpt_neox.layers.0.attention.{name}" for name in ("rotary_emb.inv_freq", "bias", "masked_bias")]
    old = with_tensors(checkpoint("gpt_neox"), tmp_path / "b", **{name: torch.ones(2) for name in names})
    assert torch.equal(*(tiny.logits_of(relufy.load_model(each), IDS) for each in (old, checkpoint("gpt_neox"))))


@pytest.mark.parametrize(
    "damage", [lambda whole: whole[: len(whole) // 2], lambda _: b"", lambda _: b"version 1", None]
)
def test_a_damaged_bin_shard_is_named(cli, checkpoint, tmp_path, damage):
    folder, places = shutil.copytree(checkpoint("llama-biased"), tmp_path / "model"), {}
    weights = list(load_file(folder / "model.safetensors").items())
    for part in range(2):
        torch.save(dict(weights[part::2]), shard := folder / f"pytorch_model-{part}.bin")
        places |= dict.fromkeys(dict(weights[part::2]), shard.name)
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    assert cli("run", folder, "--prompt", "a")["token_ids"]
    shard.write_bytes(damage(shard.read_bytes())) if damage else shard.unlink()
    assert shard.name in cli.error("run", folder, "--prompt", "a")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_json_nested_without_end_is_named(cli, checkpoint, tmp_path, name):
    (shutil.copytree(checkpoint(), tmp_path / "model") / name).write_text("[" * 100_000)
    assert name in cli.error("run", tmp_path / "model", "--prompt", "a")


def test_a_manifest_with_too_many_layers_is_refused(cli, checkpoint, tmp_path):
    cli("export", checkpoint(), "--out", tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["shape"]["layers"] = 10**10
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert "10000000000 layers" in cli.error("run", tmp_path, "--prompt", "a")


def test_an_export_refuses_another_models_tokenizer(cli, checkpoint, tmp_path):
    cli("export", checkpoint(), "--out", tmp_path / "new")
    spec = json.loads((tmp_path / "new/tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (tmp_path / "new/tokenizer.json").write_text(json.dumps(spec))
    old = shutil.copytree(Path(__file__).parents[1] / "stored/v3/export", tmp_path / "old")
    assert cli("run", old, "--prompt", "a", "--max-new-tokens", 1)["token_ids"]
    tiny.make_piece_tokenizer().save_pretrained(old)
    for export in tmp_path / "new", old:
        assert "not the one that it was exported with" in cli.error("run", export, "--prompt", "a")


def test_a_model_with_only_a_sentencepiece_file(cli, tmp_path):
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

    model, file = tiny.make_model(tmp_path / "model", tokenizer=False), io.BytesIO()
    options = {"vocab_size": 300, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    SentencePieceTrainer.train(sentence_iterator=iter(tiny.documents()), model_writer=file, **options)
    (model / "tokenizer.model").write_bytes(file.getvalue())
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    cli("export", model, "--out", tmp_path / "out")
    expected = SentencePieceProcessor(model_proto=file.getvalue()).encode("the cat sat")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("the cat sat", add_special_tokens=False) == expected
    assert cli("run", tmp_path / "out", "--prompt", "the cat sat")["token_ids"]
    assert str(tmp_path) not in (tmp_path / "out/tokenizer_config.json").read_text()


@pytest.mark.parametrize("variant", tiny.FAMILIES)
def test_thresholds_spare_the_first_token_of_a_padded_text(checkpoint, variant):
    model = relufy.load_model(checkpoint(variant, 1, activation="threshold"))
    ids, mask = torch.tensor([[1] * 5 + IDS[:9], IDS[:14]]), torch.tensor([[0] * 5 + [1] * 9, [1] * 14])
    with torch.no_grad():
        padded = model(ids, attention_mask=mask).logits
    tiny.assert_near(padded[0, 5:], tiny.logits_of(model, IDS[:9]))
    tiny.assert_near(padded[1], tiny.logits_of(model, IDS[:14]))
