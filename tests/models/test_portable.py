"""The stored values that transformers 4.57 reads. scripts/compare_transformers.py runs that version itself."""

import json

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GemmaTokenizer, GPT2Tokenizer, LlamaTokenizer

import relufy
import tiny
from relufy.models.checkpoint.writer import file_tensors, save_checkpoint
from relufy.models.history import history_of
from relufy.models.tokenizer.loading import load_tokenizer

LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"type": "longrope", "short_factor": [1.0, 1.1, 1.3, 1.7, 2.0], "long_factor": [4.0] * 5}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 12}
LINEAR = {"rope_type": "linear", "factor": 8.0}
CONFIGS = {
    "llama-biased": {"rope_theta": 500.0, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}},
    "gemma3": {"rope_theta": 1000.0, "rope_local_base_freq": 50.0, "rope_scaling": LINEAR},
    "gpt_neox": {"rotary_pct": 0.4, "rotary_emb_base": 10000.0},
    "phi3": {"partial_rotary_factor": 0.8, "rope_scaling": None},
    "phi3-longrope": {"rope_scaling": LONG, "original_max_position_embeddings": 44},
    "olmo3": {"rope_theta": 900.0, "rope_scaling": YARN},
    "qwen3_moe": {"num_experts": 7},
    "granite4": {"layer_types": ["attention", "attention"]},
    "granite4-experts": {"layer_types": ["attention", "attention"]},
}


def stored(folder, name):
    return json.loads((folder / name).read_text("utf-8"))


def saved_again(source, folder, tokenizer=None):
    model = relufy.load_model(source)
    save_checkpoint(folder, model, history_of(model.config), tokenizer, file_tensors(model, model.state_dict()))
    return folder


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_has_the_keys_of_version_4(cli, checkpoint, text_file, tmp_path, name):
    cli("convert", checkpoint(name), "--out", tmp_path, "--data", text_file, "--tokens", 256, "--no-repair")
    found, expected = stored(tmp_path, "config.json"), CONFIGS[name] | {"torch_dtype": "float32"}
    assert {key: found.get(key, "missing") for key in expected} == expected


@pytest.mark.parametrize("variant", tiny.VARIANTS | tiny.AWKWARD | tiny.RECENT)
def test_those_keys_change_nothing_for_version_5(checkpoint, tmp_path, variant):
    twice = saved_again(saved_again(checkpoint(variant), tmp_path / "once"), tmp_path / "twice")
    before, after = (
        tiny.logits_of(relufy.load_model(each), tiny.token_ids(60)) for each in (checkpoint(variant), twice)
    )
    assert before.equal(after)


def test_experts_are_saved_one_by_one_though_they_came_stacked(checkpoint, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(checkpoint("qwen3_moe"))
    model.save_pretrained(tmp_path / "in", save_original_format=False)
    weights = load_file(saved_again(tmp_path / "in", tmp_path / "out") / "model.safetensors")
    assert weights["model.layers.1.mlp.experts.6.down_proj.weight"].equal(
        model.model.layers[1].mlp.experts.down_proj[6]
    )


def test_every_writer_saves_them(cli, text_file, tmp_path):
    source = tiny.make_model(tmp_path / "in", rope_parameters={"rope_theta": 77.0})
    (tokenizer := tiny.make_tokenizer()).add_special_tokens({"extra_special_tokens": ["<tool>"]})
    tokenizer.save_pretrained(source)
    data = ["--data", text_file, "--tokens", 512]
    cli("convert", source, "--out", relu := tmp_path / "relu", *data, "--no-repair")
    cli("finetune", relu, "--out", tuned := tmp_path / "tuned", *data, "--batch-tokens", 192, "--save-every", 1)
    cli("export", tuned, "--out", export := tmp_path / "export")
    checkpoints = [relu, tuned, *(tuned / "checkpoints").iterdir()]
    assert len(checkpoints) > 2 and {stored(each, "config.json")["rope_theta"] for each in checkpoints} == {77.0}
    assert AutoConfig.from_pretrained(tuned).rope_parameters["rope_theta"] == 77.0
    for folder in (*checkpoints, export):
        found = stored(folder, "tokenizer_config.json")
        assert found["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in found
        assert found["additional_special_tokens"] == load_tokenizer(folder).extra_special_tokens == ["<tool>"]
        assert found["model_input_names"] == ["input_ids", "attention_mask"]


def vocabulary(tokenizer):
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(each) for each in model["merges"]]}


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (LlamaTokenizer, {"add_bos_token": False}, {"add_bos_token": False, "add_prefix_space": None}),
        (LlamaTokenizer, {"add_bos_token": True}, {"add_bos_token": True, "tokenizer_class": "LlamaTokenizer"}),
        (LlamaTokenizer, {"add_prefix_space": False}, {"tokenizer_class": "PreTrainedTokenizerFast"}),
        (LlamaTokenizer, {"legacy": True}, {"legacy": True}),
        (GemmaTokenizer, {"add_eos_token": True}, {"add_bos_token": False, "add_eos_token": True}),
        (
            GemmaTokenizer,
            {"extra_special_tokens": {"boi_token": "<s>"}},
            {"extra_special_tokens": {"boi_token": "<s>"}},
        ),
    ],
)
def test_a_tokenizers_class_gets_the_arguments_that_keep_its_ids(checkpoint, tmp_path, kind, options, expected):
    tokenizer = kind(**vocabulary(tiny.make_piece_tokenizer()), **options)
    found = stored(saved_again(checkpoint(), tmp_path, tokenizer), "tokenizer_config.json")
    assert {key: found.get(key, "missing") for key in expected} == expected
    assert load_tokenizer(tmp_path).encode("the café</s>sat") == tokenizer.encode("the café</s>sat")


def test_the_files_of_a_slow_tokenizer_come_along(checkpoint, tmp_path):
    original = GPT2Tokenizer(**vocabulary(tiny.make_tokenizer()))
    original.save_pretrained(source := tmp_path / "in")
    original.backend_tokenizer.model.save(str(source))
    out = saved_again(checkpoint(), tmp_path / "out", AutoTokenizer.from_pretrained(source))
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in ("vocab.json", "merges.txt"))
    added = stored(out, "tokenizer_config.json")["added_tokens_decoder"]
    assert added[str(original.eos_token_id)]["content"] == "<|endoftext|>"
