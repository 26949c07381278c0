"""Builds a transformers config from GGUF metadata. Missing values take the defaults of llama.cpp."""

from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from relufy.errors import UserError, check_integer
from relufy.models.checkpoint.gguf.contents import Contents
from relufy.models.checkpoint.gguf.hybrids import QWEN3_5, hybrid_settings

MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}
MODEL_TYPES |= {"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text", "granitehybrid": "granitemoehybrid"}
MODEL_TYPES |= {"lfm2": "lfm2", "gpt-oss": "gpt_oss", "arcee": "arcee"}
ROPE_FACTORS = "rope_freqs.weight"
# All Llama 3 RoPE scalings share these values. A GGUF file stores only the factors that are derived from them.
LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
# llama.cpp identifies this model, which scales attention scores differently, by its number of layers.
GEMMA3_27B_LAYERS = 62
GEMMA3_WINDOW_PERIOD = 6  # Every sixth layer has full attention.
# Settings that change the logits, each with the only value that the unpacked model supports.
FIXED_SETTINGS = {"attention.causal": True, "rope.scaling.attn_factor": 1.0}


def check_supported(contents: Contents) -> None:
    file = contents.path
    kind = contents.architecture
    if contents.value("general.type", None) == "adapter":
        raise UserError(f"{file} is a LoRA adapter. Merge it into its model with `llama-export-lora`.")
    if kind not in MODEL_TYPES or (kind == "llama" and contents.setting("expert_count", 0)):
        if kind == "llama":
            kind += " with experts"
        raise UserError(
            f"{file} has the architecture '{kind}'. Known in GGUF files: {', '.join(MODEL_TYPES)}. "
            "Give the model's Hugging Face folder or id."
        )
    for key, supported in FIXED_SETTINGS.items():
        if contents.setting(key, supported) != supported:
            raise _unsupported(contents, key)
    if rotated := next((key for key in contents.metadata if "hadamard" in key), None):
        raise UserError(f"{file} has rotated weights ({rotated}). Give the model's Hugging Face folder or id.")
    check_integer(f"block_count in {file}", contents.layers, 1)
    check_integer(
        f"nextn_predict_layers in {file}", contents.setting("nextn_predict_layers", 0), 0, len(contents.tensors)
    )


def model_config(contents: Contents) -> Any:
    kind = contents.architecture
    setting = contents.setting
    width = setting("embedding_length")
    heads = setting("attention.head_count")
    layers = contents.layers
    queries = next((name for name in contents.tensors if name.endswith("attn_q.weight")), "blk.0.attn_q.weight")
    head_size = setting("attention.key_length", contents.shape(queries)[0] // heads)
    kv_heads = setting("attention.head_count_kv", heads)  # A hybrid lists them by layer, with 0 for a recurrent one.
    # Ollama's converter writes width // heads, regardless of the actual head size.
    if kind not in QWEN3_5 and setting("rope.dimension_count", head_size) not in (head_size, width // heads):
        raise _unsupported(contents, "rope.dimension_count")
    values = {
        "vocab_size": contents.shape("token_embd.weight")[0],
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(kv_heads) if isinstance(kv_heads, list) else kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": setting("context_length"),
        "rms_norm_eps": setting("attention.layer_norm_rms_epsilon"),
        "rope_parameters": {"rope_theta": setting("rope.freq_base", 10_000.0)} | _rope_scaling(contents),
        "tie_word_embeddings": "output.weight" not in contents.tensors,
        "dtype": torch.bfloat16,
    }
    values |= hybrid_settings(contents, layers)
    if kind != "qwen35moe":
        values["intermediate_size"] = setting("feed_forward_length")
    if kind in QWEN3_5:
        values["rope_parameters"]["partial_rotary_factor"] = setting("rope.dimension_count") / head_size
    if kind in ("llama", "arcee"):
        values["attention_bias"] = "blk.0.attn_output.bias" in contents.tensors
        values["mlp_bias"] = "blk.0.ffn_down.bias" in contents.tensors
    if kind == "gpt-oss":
        values |= {"num_local_experts": setting("expert_count"), "num_experts_per_tok": setting("expert_used_count")}
        values["sliding_window"] = setting("attention.sliding_window")
        values["rope_parameters"].setdefault("truncate", False)  # Older files omit the original's setting.
    if kind in ("qwen3moe", "qwen35moe"):
        values["num_experts"] = setting("expert_count")
        values["num_experts_per_tok"] = setting("expert_used_count")
        # Ollama's files omit this setting, so read it from a tensor shape.
        values["moe_intermediate_size"] = contents.shape("blk.0.ffn_up_exps.weight")[1]
    if kind == "qwen35moe":
        values["shared_expert_intermediate_size"] = contents.shape("blk.0.ffn_up_shexp.weight")[0]
    if kind == "qwen3moe":
        values["norm_topk_prob"] = setting("norm_top_k_prob", True)
    if kind == "gemma3":
        values |= _gemma3_attention(contents, values["rope_parameters"])
        values["query_pre_attn_scalar"] = width // heads if layers == GEMMA3_27B_LAYERS else head_size
        values["final_logit_softcapping"] = setting("final_logit_softcapping", 0) or None
    config = AutoConfig.for_model(MODEL_TYPES[kind], **values)
    if ROPE_FACTORS in contents.tensors:
        _check_rope_factors(contents, config)
    return config


def _gemma3_attention(contents: Contents, full_rope: dict[str, Any]) -> dict[str, Any]:
    window = contents.setting("attention.sliding_window", 0)
    pattern = contents.setting("attention.sliding_window_pattern", GEMMA3_WINDOW_PERIOD)
    if not isinstance(pattern, list):  # A number is a period, where 0 means that no layer has full attention.
        pattern = [not pattern or (layer + 1) % pattern > 0 for layer in range(contents.setting("block_count"))]
    window_rope = {"rope_type": "default", "rope_theta": contents.setting("rope.freq_base_swa", 10_000.0)}
    return {
        "sliding_window": window or contents.setting("context_length"),
        "layer_types": ["sliding_attention" if window and sliding else "full_attention" for sliding in pattern],
        "rope_parameters": {"full_attention": full_rope, "sliding_attention": window_rope},
    }


def _rope_scaling(contents: Contents) -> dict[str, Any]:
    setting = contents.setting
    kind = setting("rope.scaling.type", "linear")
    factor = setting("rope.scaling.factor", setting("rope.scale_linear", 0))
    if kind not in ("none", "linear", "yarn"):
        raise _unsupported(contents, "rope.scaling.type")
    if kind == "none" or factor in (0, 1):
        if ROPE_FACTORS in contents.tensors:
            return {"rope_type": "llama3", "factor": _rope_factors(contents).max().item()} | LLAMA3_ROPE
        return {"rope_type": "default"}
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        trained = setting("rope.scaling.original_context_length", 0) or setting("context_length")
        optional = {key: setting(f"rope.scaling.yarn_{key}", None) for key in ("beta_fast", "beta_slow", "truncate")}
        scaling["original_max_position_embeddings"] = trained
        scaling |= {key: value for key, value in optional.items() if value is not None}
    return scaling


def _rope_factors(contents: Contents) -> torch.Tensor:
    return torch.tensor(contents.tensors[ROPE_FACTORS].data)


def _check_rope_factors(contents: Contents, config: Any) -> None:
    factors = _rope_factors(contents)
    rope = config.rope_parameters
    if rope.get("rope_type") == "llama3" and 2 * len(factors) == config.head_dim:
        unscaled = rope["rope_theta"] ** -(torch.arange(len(factors)) / len(factors))
        if torch.allclose(unscaled / factors, ROPE_INIT_FUNCTIONS["llama3"](config)[0], rtol=1e-3, atol=0):
            return
    raise UserError(f"{contents.path} scales RoPE differently from Llama 3. Give the model's Hugging Face folder.")


def _unsupported(contents: Contents, key: str) -> UserError:
    return UserError(
        f"{contents.path} sets {key} to {contents.setting(key)}, which relufy does not read from GGUF files. "
        "Give the model's Hugging Face folder or id."
    )
