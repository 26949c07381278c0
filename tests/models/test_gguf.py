"""The files in gguf/ are tiny random models that llama.cpp's convert_hf_to_gguf.py wrote.

logits.json has what transformers gave for each before that. Each has settings that transformers' loader passes over.
"""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch

import relufy
import tiny
from relufy.models.tokenizer import load_tokenizer

FILES = Path(__file__).parent / "gguf"
EXPECTED = json.loads((FILES / "logits.json").read_text())


def last_logits(path):
    return relufy.Engine.load(path).logits(tiny.token_ids())[-1, :16]


def edited(tmp_path, fields=(), tensors=()):
    """A copy of the Llama, in which a field or a tensor of None is left out."""
    reader, fields = gguf.GGUFReader(FILES / "llama.gguf"), dict(fields)
    writer = gguf.GGUFWriter(path := tmp_path / "edited.gguf", fields.pop("general.architecture", "llama"))
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in fields:
            writer.add_key_value(key, field.contents(), field.types[0], sub_type=field.types[-1])
    for key, value in fields.items():
        if value is not None:
            {int: writer.add_uint32, str: writer.add_string, list: writer.add_array}[type(value)](key, value)
    for name, data in (
        {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors} | dict(tensors)
    ).items():
        if data is not None:
            writer.add_tensor(name, data)
    for write in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        write()
    return path


@pytest.mark.parametrize("family", EXPECTED)
def test_a_file_gives_the_logits_and_the_tokens_of_the_model_that_it_was_made_from(family):
    tiny.assert_near(last_logits(path := FILES / f"{family}.gguf"), torch.tensor(EXPECTED[family]), 3e-4)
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
def test_a_quantised_file_goes_through_the_commands_and_is_found_again_as_the_original(cli, text_file, tmp_path):
    source = shutil.copy(FILES / "llama-q8.gguf", tmp_path / "sha256-0123")
    data = ["--data", text_file, "--tokens", 1024]
    shown = cli.raw(
        "convert", source, "--out", tmp_path / "zeros", *data, "--activation", "threshold", "--sparsity", 0.2
    )
    assert shown.exit_code == 0 and shown.stderr.count("is quantised (Q8_0)") == 1
    tiny.assert_near(last_logits(source), torch.tensor(EXPECTED["llama"]), 0.05)
    assert cli("finetune", tmp_path / "zeros", "--out", tmp_path / "tuned", *data, "--config", "quick")["held_out"]
    assert cli("optimize", source, "--out", tmp_path / "fast", *data, "--max-kl", 0.1)["kl"] <= 0.1
    assert cli("run", source, "--prompt", "the")["token_ids"]
    for file in (each for name in ("zeros", "fast") for each in (tmp_path / name).glob("*.json")):
        assert str(tmp_path.parent) not in file.read_text("utf-8")


def test_a_file_that_has_changed_is_unpacked_again(tmp_path):
    for name in "llama", "gemma3":
        shutil.copy(FILES / f"{name}.gguf", tmp_path / "model.gguf")
        tiny.assert_near(last_logits(tmp_path / "model.gguf"), torch.tensor(EXPECTED[name]), 3e-4)


@pytest.mark.parametrize(
    ("fields", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({"llama.expert_count": 8}, {}, "llama with experts"),
        ({"split.count": 2}, {}, "llama-gguf-split"),
        ({}, {"blk.0.attn_q.bias": torch.ones(64).numpy()}, "do not fit"),
        ({}, {"blk.0.ffn_up.weight": None}, "do not fit"),
        ({}, {"rope_freqs.weight": torch.linspace(1, 4, 8).numpy()}, "scales RoPE"),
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
