import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import relufy
import tiny
from relufy.models.tokenizer.loading import load_tokenizer

IDS = tiny.token_ids()
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 28, "patch_size": 14}
KINDS = {"gemma3": "gemma3", "mistral": "mistral3", "ministral3": "mistral3"}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "embed_dim": 16, "num_heads": 2, "intermediate_size": 16}
QWENS = {"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3", "qwen3_vl_moe": "qwen3_moe"}


def multimodal(folder, variant, **saving):
    kind, text = copy.deepcopy((tiny.VARIANTS | tiny.AWKWARD | tiny.RECENT)[variant])
    options = {"text_config": tiny.COMMON | text | {"model_type": kind}, "vision_config": dict(VISION)}
    options |= {"mm_tokens_per_image": 4, "tie_word_embeddings": variant != "mistral", "eos_token_id": [1, 7]}
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(KINDS[variant], **options))
    model.save_pretrained(folder, **saving)
    tiny.make_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("variant", KINDS)
def test_the_text_model_gives_the_logits_of_the_whole(cli, tmp_path, variant, original_names):
    expected = tiny.logits_of(multimodal(tmp_path / "in", variant, save_original_format=original_names), IDS)
    shown = cli.raw("export", tmp_path / "in", "--out", tmp_path / "out")
    assert shown.exit_code == 0 and shown.stderr.count("also takes images") == 1
    engine = relufy.Engine.load(tmp_path / "in")
    tiny.assert_near(engine.logits(IDS), expected)
    assert 7 in engine.manifest.stop_ids and engine.manifest.tied_head == (variant != "mistral")


@pytest.mark.parametrize("variant", KINDS)
def test_its_checkpoint_is_a_plain_text_model_that_the_whole_can_teach(cli, text_file, tmp_path, variant):
    multimodal(source := tmp_path / "in", variant)
    data = ["--data", text_file, "--tokens", 512]
    cli("convert", source, "--out", tmp_path / "relu", *data, "--no-repair")
    cli("finetune", tmp_path / "relu", "--out", out := tmp_path / "tuned", *data, "--config", "quick")
    plain, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()) and not hasattr(plain.config, "vision_config")
    tiny.assert_near(relufy.Engine.load(out).logits(IDS), tiny.logits_of(plain, IDS))


@pytest.mark.slow
@pytest.mark.parametrize("kind", QWENS)
def test_a_qwen_that_takes_images_becomes_a_plain_one(cli, text_file, tmp_path, kind):
    text = tiny.COMMON | (tiny.VARIANTS | tiny.AWKWARD | tiny.RECENT)[QWENS[kind]][1]
    text.pop("norm_topk_prob", None)
    text["rope_parameters"] = {"rope_theta": 70.0, "mrope_section": [1, 2, text.get("head_dim", 10) // 2 - 3]}
    text["rope_parameters"] |= {"type": "mrope"} if "2" in kind else tiny.YARN | {"mrope_interleaved": True}
    config = AutoConfig.for_model(
        kind, text_config=text, vision_config=dict(QWEN_VISION), tie_word_embeddings="3" in kind
    )
    torch.manual_seed(0)
    (whole := AutoModelForImageTextToText.from_config(config)).save_pretrained(source := tmp_path / "in")
    tiny.make_tokenizer().save_pretrained(source)
    tiny.assert_near(relufy.Engine.load(source).logits(IDS), tiny.logits_of(whole, IDS))
    cli("convert", source, "--out", out := tmp_path / "relu", "--data", text_file, "--tokens", 512, "--no-repair")
    plain, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()) and plain.config.model_type == QWENS[kind]
    tiny.assert_near(relufy.Engine.load(out).logits(IDS), tiny.logits_of(plain, IDS))


def test_an_adapter_of_the_whole_model_is_merged(tmp_path):
    multimodal(tmp_path / "base", "gemma3")
    lora = LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForImageTextToText.from_pretrained(tmp_path / "base"), lora)
    adapted.save_pretrained(tmp_path / "adapter")
    tiny.assert_near(tiny.logits_of(relufy.load_model(tmp_path / "adapter"), IDS), tiny.logits_of(adapted, IDS))


def test_the_processors_chat_template_serves_a_tokenizer_that_has_none(tmp_path):
    tiny.make_piece_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT_TEMPLATE}))
    assert load_tokenizer(tmp_path).chat_template == tiny.CHAT_TEMPLATE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "kind"), [("qwen3_5", "qwen3_5"), ("qwen3_5_moe", "qwen3_5_moe"), ("gemma4-e2b", "gemma4")]
)
def test_qwen3_5_and_gemma_4_load_as_they_are_published(cli, text_file, tmp_path, variant, kind):
    text = tiny.COMMON | copy.deepcopy(tiny.RECENT[variant][1]) | {"pad_token_id": 0}
    vision = {"vision_config": dict(QWEN_VISION)} if "qwen" in kind else {"vision_config": dict(VISION)}
    whole = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, text_config=text, **vision))
    whole.save_pretrained(source := tmp_path / "in")
    tiny.make_tokenizer().save_pretrained(source)
    tiny.assert_near(relufy.Engine.load(source).logits(IDS), tiny.logits_of(whole, IDS))
    cli("convert", source, "--out", out := tmp_path / "relu", "--data", text_file, "--tokens", 512, "--no-repair")
    tiny.assert_near(relufy.Engine.load(out).logits(IDS), tiny.logits_of(relufy.load_model(out), IDS))
