"""Compares Gemma 3 files as Ollama's converter has written them against the transformers model."""

import gguf
import numpy as np
import pytest
import torch
from gguf import TokenType
from gguf_files import byte_level, sentencepiece, with_vocabulary, write
from transformers import Gemma3ForCausalLM, Gemma3TextConfig

import relufy
import tiny
from relufy.models.tokenizer.loading import load_tokenizer

VOCABULARY = sentencepiece(dict.fromkeys(["<start_of_turn>", "<end_of_turn>", "<image>"], TokenType.NORMAL))
ROWS = len(VOCABULARY["tokens"]) - 1  # Ollama lists an image token that has no embedding.
IDS = [token % ROWS for token in tiny.token_ids()]
VISION = {name: np.ones((4, 4), np.float32) for name in ("v.blk.0.attn_q.weight", "mm.mm_input_projection.weight")}
OF_1B = {"rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4, "final_logit_softcapping": 30.0}
OF_LLAMA_CPP = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
SCALED = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}


def gemma(folder, layers, settings, tensors=(), **changes):
    """Return a random model, and a GGUF file with its weights and the given `settings`."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"head_dim": 12, "query_pre_attn_scalar": 12, "sliding_window": 8, "initializer_range": 0.5}
    model = Gemma3ForCausalLM(Gemma3TextConfig(vocab_size=ROWS, num_hidden_layers=layers, **sizes | changes))
    names, stored = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA3, layers), dict(tensors)
    for name, weight in model.named_parameters():
        weight.data = (weight.data + 0.2 * torch.randn_like(weight) * ("norm" in name)).bfloat16().float()
        stored[names.get_name(name, [".weight"])] = weight.data.numpy() + ("norm" in name)
    own = {"block_count": layers, "context_length": 8192, "embedding_length": 16, "feed_forward_length": 16}
    own |= {"attention.head_count": 2, "attention.head_count_kv": 1, "attention.key_length": 12}
    fields = {f"gemma3.{key}": value for key, value in (own | {"attention.sliding_window": 8} | settings).items()}
    fields |= {f"tokenizer.ggml.{key}": value for key, value in VOCABULARY.items()}
    return model, write(folder / "sha256-0123", {"general.architecture": "gemma3"} | fields, stored)


@pytest.mark.parametrize(
    ("layers", "settings", "tensors", "changes"),
    [
        pytest.param(26, OF_1B, {}, {}, id="1B has no cap"),
        pytest.param(34, {"mm.tokens_per_image": 256}, VISION, SCALED, id="4B is scaled"),
        pytest.param(34, OF_LLAMA_CPP, {}, SCALED, id="so is its text model"),
        pytest.param(6, {"context_length": 131_072}, {}, SCALED, id="and one with its context"),
        pytest.param(6, {"rope.scaling.factor": 1.0}, VISION, {}, id="unless it says otherwise"),
        pytest.param(
            6,
            {"rope.global.freq_base": 500.0, "rope.local.freq_base": 20.0},
            {},
            {"rope_theta": 500.0, "rope_local_base_freq": 20.0},
            id="Ollama's names of the bases",
        ),
        pytest.param(
            2,
            {"attention.sliding_window_pattern": [False, True]},
            {},
            {"layer_types": ["full_attention", "sliding_attention"]},
            id="windows by layer",
        ),
        pytest.param(
            6, OF_LLAMA_CPP | {"final_logit_softcapping": 30.0}, {}, {"final_logit_softcapping": 30.0}, id="a real cap"
        ),
        pytest.param(
            6,
            OF_1B | {"attention.sliding_window": 0},
            {},
            {"final_logit_softcapping": 30.0, "layer_types": ["full_attention"] * 6},
            id="a real cap without windows",
        ),
    ],
)
def test_a_gemma_3_file_gives_the_logits_of_its_original(tmp_path, layers, settings, tensors, changes):
    model, file = gemma(tmp_path, layers, settings, tensors, **changes)
    tiny.assert_near(relufy.Engine.load(file).logits(IDS), tiny.logits_of(model, IDS), 3e-4)


def test_a_gemma_3_file_without_a_template_or_token_types_for_its_turns_can_chat(cli, tmp_path):
    _, file = gemma(tmp_path, 6, {}, VISION)
    assert cli.raw("run", file, "--chat", "--prompt", "a").stderr.count("also takes images") == 1
    engine = relufy.Engine.load(file)
    turns = [("system", "c"), ("user", "a "), ("assistant", "b"), ("user", "<image>")]
    ids = engine.encode_chat([{"role": role, "content": text} for role, text in turns])
    assert engine.tokenizer.decode(ids) == (
        "<s><start_of_turn>user\nc\n\na<end_of_turn>\n<start_of_turn>model\nb<end_of_turn>\n"
        "<start_of_turn>user\n<image><end_of_turn>\n<start_of_turn>model\n"
    )
    start, end = map(VOCABULARY["tokens"].index, ("<start_of_turn>", "<end_of_turn>"))
    assert (ids.count(start), ids.count(end), max(ids)) == (4, 3, ROWS - 1)
    assert engine.manifest.stop_ids == [2, end]


@pytest.mark.slow
def test_a_llama_3_file_that_names_no_pre_tokenizer_is_known_by_its_vocabulary(tmp_path):
    filler = {f"filler{index}": TokenType.NORMAL for index in range(len(byte_level()["tokens"]) - 2, 128_009)}
    tokenizer = load_tokenizer(with_vocabulary(tmp_path, byte_level(None, filler | {"<|eot_id|>": TokenType.CONTROL})))
    assert tokenizer.tokenize(" pay") == ["Ġpay"]
