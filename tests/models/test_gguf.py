"""The files in gguf/ are tiny random models that llama.cpp's convert_hf_to_gguf.py wrote.

logits.json has what transformers gave for each before that. Each has settings that transformers' loader passes over.
"""

import json
import shutil

import gguf
import pytest
import torch
from gguf_files import END, FILES, LOGITS, byte_level, edited, fill, last_logits, read, with_vocabulary
from huggingface_hub import ModelCard
from transformers import LlamaConfig, LlamaForCausalLM

import relufy
import tiny
from relufy.models.tokenizer.loading import load_tokenizer


@pytest.mark.parametrize("family", LOGITS)
def test_a_file_gives_the_logits_and_the_tokens_of_the_model_that_it_was_made_from(family):
    tiny.assert_near(last_logits(path := FILES / f"{family}.gguf"), torch.tensor(LOGITS[family]), 3e-4)
    ours, theirs = load_tokenizer(path), tiny.make_tokenizer(bos=family == "llama")
    assert ours.encode(text := "The café's 12 cats</s> slept") == theirs.encode(text)
    assert ours.chat_template == tiny.CHAT_TEMPLATE


def test_a_llama_3_vocabulary_takes_words_whole_and_has_a_bos_though_an_older_file_does_not_say_so(tmp_path):
    merges = gguf.GGUFReader(FILES / "llama.gguf").get_field("tokenizer.ggml.merges").contents()
    fields = {"pre": "llama-bpe", "add_bos_token": None, "merges": merges[:1]}
    tokenizer = load_tokenizer(edited(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in fields.items()}))
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode(" the")) == ["<s>", "Ġthe"]


def test_smollms_vocabulary_parts_digits_before_it_parts_spaces(tmp_path):
    core = load_tokenizer(edited(tmp_path, {"tokenizer.ggml.pre": "smollm"})).backend_tokenizer
    assert [word for word, _ in core.pre_tokenizer.pre_tokenize_str("a  12")] == ["a", "ĠĠ", "1", "2"]


@pytest.mark.slow
def test_a_quantized_file_goes_through_the_commands_and_is_found_again_as_the_original(cli, text_file, tmp_path):
    source = shutil.copy(FILES / "llama-q8.gguf", tmp_path / "sha256-0123")
    data = ["--data", text_file, "--tokens", 1024]
    shown = cli.raw(
        "convert", source, "--out", tmp_path / "zeros", *data, "--activation", "threshold", "--sparsity", 0.2
    )
    assert shown.exit_code == 0 and shown.stderr.count("is quantized (Q8_0)") == 1
    tiny.assert_near(last_logits(source), torch.tensor(LOGITS["llama"]), 0.05)
    assert cli("finetune", tmp_path / "zeros", "--out", tmp_path / "tuned", *data, "--config", "quick")["held_out"]
    assert cli("optimize", source, "--out", tmp_path / "fast", *data, "--max-kl", 0.1)["kl"] <= 0.1
    assert cli("run", source, "--prompt", "the")["token_ids"]
    for file in (each for name in ("zeros", "fast") for each in (tmp_path / name).glob("*.json")):
        assert str(tmp_path.parent) not in file.read_text("utf-8")


@pytest.mark.parametrize("neighbour", ["tokenizer", "config", "generation_config", "adapter_config"])
def test_no_neighbouring_file_counts(tmp_path, neighbour):
    if neighbour == "tokenizer":
        tiny.make_piece_tokenizer().save_pretrained(tmp_path)
    else:
        other = {"model_type": "gpt2", "eos_token_id": 7, "base_model_name_or_path": "gone", "peft_type": "LORA"}
        (tmp_path / f"{neighbour}.json").write_text(json.dumps(other))
    engine = relufy.Engine.load(edited(tmp_path, {"general.name": neighbour}))  # The name makes it a new cache entry.
    assert engine.encode("The cat sat") == tiny.make_tokenizer(bos=True).encode("The cat sat")
    assert engine.manifest.stop_ids == [1]
    tiny.assert_near(engine.logits(tiny.token_ids())[-1, :16], torch.tensor(LOGITS["llama"]), 3e-4)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("gemma3", {"rope.scaling.type": None}),
        ("gemma3", {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 8.0}),
        ("gemma3", {"attention.sliding_window_pattern": [True] * 5 + [False]}),
        ("qwen2", {"rope.scaling.original_context_length": None, "context_length": 2048}),
        ("qwen3moe", {"expert_feed_forward_length": None, "norm_top_k_prob": True}),
    ],
)
def test_other_converters_spellings_of_a_setting_give_the_same_logits(tmp_path, name, fields):
    path = edited(tmp_path, {f"{name}.{key}": value for key, value in fields.items()}, name=name)
    tiny.assert_near(last_logits(path), torch.tensor(LOGITS[name]), 3e-4)


def test_a_llama_with_biases_and_yarns_own_settings_gives_the_logits_of_its_original(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096, "beta_fast": 512.0}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 16, "vocab_size": 331, "num_hidden_layers": 1, "max_position_embeddings": 16384}
    config = LlamaConfig(attention_bias=True, mlp_bias=True, rope_parameters=rope | {"rope_theta": 5e5}, **sizes)
    model, names = LlamaForCausalLM(config), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    tensors = {"rope_freqs.weight": None}
    for name, weight in model.named_parameters():
        stored = weight.data = (0.3 * torch.randn_like(weight)).bfloat16().float()
        if "q_proj" in name or "k_proj" in name:  # A file interleaves the two halves of each head.
            stored = torch.cat([head[[at // 2 + at % 2 * 8 for at in range(16)]] for head in stored.split(16)])
        tensors[names.get_name(name, [".weight", ".bias"])] = stored.numpy()
    scaling = {"type": "yarn", "factor": 4.0, "original_context_length": 4096, "yarn_beta_fast": 512.0}
    path = edited(tmp_path, {f"llama.rope.scaling.{key}": value for key, value in scaling.items()}, tensors)
    tiny.assert_near(last_logits(path), tiny.logits_of(model, tiny.token_ids())[-1, :16], 3e-4)


def test_a_tensor_is_dequantized_alike_in_any_number_of_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("relufy.models.checkpoint.gguf.weights.CHUNK_WEIGHTS", 100)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = relufy.load_model(shutil.copy(FILES / "llama-q8.gguf", tmp_path))
    assert torch.equal(model.lm_head.weight, torch.tensor(read("llama-q8")[1]["output.weight"]).bfloat16())


def test_a_split_model_is_read_from_any_of_its_parts_through_links(cli, tmp_path):
    fields, tensors = read("llama")
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", fields.pop("general.architecture"), split_max_tensors=6)
    fill(writer, fields, tensors)
    parts = sorted(tmp_path.iterdir())
    for index, part in enumerate(parts):  # As in the hub's cache.
        part.symlink_to(part.rename(tmp_path / f"blob{index}"))
    assert len(parts) > 1
    tiny.assert_near(last_logits(parts[1]), torch.tensor(LOGITS["llama"]), 3e-4)
    parts[-1].unlink()
    assert parts[-1].name in cli.error("run", parts[0], "--prompt", "a")


def test_blocks_for_multi_token_prediction_are_left_out(tmp_path):
    fields, tensors = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}, read("qwen35")[1]
    extra = {name.replace("blk.1", "blk.2"): each for name, each in tensors.items() if "blk.1" in name}
    tiny.assert_near(last_logits(edited(tmp_path, fields, extra, "qwen35")), torch.tensor(LOGITS["qwen35"]), 3e-4)


def test_an_export_inherits_the_license_of_the_file(cli, tmp_path):
    file = edited(tmp_path, {"general.license": "other", "general.license.name": "a: b"})
    cli("export", file, "--out", tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md").data
    assert (card.license, card.license_name) == ("other", "a: b")


def test_harmony_ends_a_reply_at_a_call_or_a_return_and_not_between_its_messages(tmp_path):
    vocabulary = byte_level(added=dict.fromkeys(["<|end|>", "<|call|>", "<|return|>"], gguf.TokenType.CONTROL))
    stop_ids = relufy.Engine.load(with_vocabulary(tmp_path, vocabulary)).manifest.stop_ids
    assert {vocabulary["tokens"][each] for each in stop_ids} == {END, "<|call|>", "<|return|>"}


def test_a_file_that_has_changed_is_unpacked_again(tmp_path):
    for name in "llama", "gemma3":
        shutil.copy(FILES / f"{name}.gguf", tmp_path / "model.gguf")
        tiny.assert_near(last_logits(tmp_path / "model.gguf"), torch.tensor(LOGITS[name]), 3e-4)


@pytest.mark.parametrize(
    ("fields", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({"llama.expert_count": 8}, {}, "llama with experts"),
        ({"split.count": 2}, {}, "llama-gguf-split"),
        ({}, {"blk.0.attn_q.bias": torch.ones(64).numpy()}, "do not fit"),
        ({}, {"blk.0.ffn_up.weight": None}, "do not fit"),
        ({}, {"rope_freqs.weight": torch.linspace(1, 4, 8).numpy()}, "scales RoPE"),
        ({"llama.rope.scaling.factor": 2.0}, {}, "scales RoPE"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "rope.scaling.type to longrope"),
        ({"llama.rope.dimension_count": 4}, {}, "rope.dimension_count to 4"),
        ({"llama.attention.causal": False}, {}, "attention.causal"),
        ({"llama.attention.layer_norm_rms_epsilon": None}, {}, "lacks the key llama.attention.layer_norm_rms_epsilon"),
        ({"general.type": "adapter"}, {}, "LoRA adapter"),
        ({}, {"blk.0.attn_k.weight": torch.ones(16, 64).numpy()}, "blk.0.attn_k.weight has the shape (16, 64)"),
        ({}, {"output_norm.weight": torch.ones(32, dtype=torch.int8).numpy()}, "has the type I8"),
    ],
)
def test_a_file_that_would_load_as_another_model_is_refused(cli, tmp_path, fields, tensors, cause):
    assert cause in cli.error("run", edited(tmp_path, fields, tensors), "--prompt", "a")


@pytest.mark.parametrize("kept", [None, 0, 30, 3000, -100])
def test_a_missing_or_cut_off_file_is_named(cli, tmp_path, kept):
    if kept is not None:
        (tmp_path / "a.gguf").write_bytes((FILES / "llama.gguf").read_bytes()[:kept])
    message = cli.error("run", tmp_path / "a.gguf", "--prompt", "a")
    assert "a.gguf" in message and ("does not exist" if kept is None else "cut off") in message
