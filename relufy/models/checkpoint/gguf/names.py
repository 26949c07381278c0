"""The GGUF tensors that make up each of transformers' parameters."""

import re

from relufy.models.checkpoint.gguf.contents import Contents

_GATED = ("gate", "up", "down")
# By module. Where two are listed, the parameter holds both. A name that ends in a dot takes no ".weight".
_MODULES = {
    "model.embed_tokens": ["token_embd"],
    "model.norm": ["output_norm"],
    "lm_head": ["output"],
    "input_layernorm": ["attn_norm"],
    **{f"self_attn.{name}_proj": [f"attn_{name}"] for name in "qkv"},
    **{f"self_attn.{name}_norm": [f"attn_{name}_norm"] for name in "qk"},
    "self_attn.o_proj": ["attn_output"],
    "post_attention_layernorm": ["ffn_norm"],
    **{f"mlp.{name}_proj": [f"ffn_{name}"] for name in _GATED},
    "mlp.gate": ["ffn_gate_inp"],
    "mlp.experts.gate_up_proj": ["ffn_gate_exps", "ffn_up_exps"],
    "mlp.experts.down_proj": ["ffn_down_exps"],
}
_POST_ATTENTION = {"post_attention_layernorm": ["post_attention_norm"]}
_GEMMA3 = _POST_ATTENTION | {"pre_feedforward_layernorm": ["ffn_norm"], "post_feedforward_layernorm": ["post_ffw_norm"]}
_GPT_OSS = _POST_ATTENTION | {"self_attn.sinks": ["attn_sinks"], "mlp.router": ["ffn_gate_inp"]}


def _recurrent(module: str, **names: str) -> dict[str, list[str]]:
    names |= {"A_log": "ssm_a.", "dt_bias": "ssm_dt.bias.", "conv1d": "ssm_conv1d", "norm": "ssm_norm"}
    return {f"{module}.{ours}": [theirs] for ours, theirs in (names | {"out_proj": "ssm_out"}).items()}


_QWEN3_5 = _POST_ATTENTION | {
    **_recurrent(
        "linear_attn", in_proj_qkv="attn_qkv", in_proj_z="attn_gate", in_proj_a="ssm_alpha", in_proj_b="ssm_beta"
    ),
    **{f"mlp.shared_expert.{name}_proj": [f"ffn_{name}_shexp"] for name in _GATED},
    "mlp.shared_expert_gate": ["ffn_gate_inp_shexp"],
}
_LFM2 = {
    "model.embedding_norm": ["token_embd_norm"],
    "operator_norm": ["attn_norm"],
    "ffn_norm": ["ffn_norm"],
    "self_attn.out_proj": ["attn_output"],
    **{f"self_attn.{name}_layernorm": [f"attn_{name}_norm"] for name in "qk"},
    **{f"conv.{name}": [f"shortconv.{name}"] for name in ("conv", "in_proj", "out_proj")},
    **{f"feed_forward.{ours}": [f"ffn_{name}"] for ours, name in zip(("w1", "w3", "w2"), _GATED, strict=True)},
}
_PARTICULAR = {"gemma3": _GEMMA3, "gpt-oss": _GPT_OSS, "qwen35": _QWEN3_5, "qwen35moe": _QWEN3_5, "lfm2": _LFM2}
_PARAMETER = re.compile(
    r"(?:model\.layers\.(?P<block>\d+)\.)?(?P<module>.+?)(?:\.weight|(?P<bias>\.bias|(?<=proj)_bias))?"
)


def stored_names(contents: Contents, parameter: str) -> list[str]:
    parts = _PARAMETER.fullmatch(parameter)
    assert parts
    own = _granite(contents) if contents.architecture == "granitehybrid" else _PARTICULAR.get(contents.architecture, {})
    prefix, suffix = f"blk.{parts['block']}." if parts["block"] else "", ".bias" if parts["bias"] else ".weight"
    names = own.get(parts["module"]) or _MODULES[parts["module"]]
    return [prefix + (name[:-1] if name.endswith(".") else name + suffix) for name in names]


def _granite(contents: Contents) -> dict[str, list[str]]:
    shared = "_shexp" if contents.setting("expert_count", 0) else ""
    return _recurrent("mamba", in_proj="ssm_in", D="ssm_d.") | {
        "shared_mlp.input_linear": [f"ffn_gate{shared}", f"ffn_up{shared}"],
        "shared_mlp.output_linear": [f"ffn_down{shared}"],
        "block_sparse_moe.router": _MODULES["mlp.gate"],
        **{
            f"block_sparse_moe.experts.{name}": _MODULES[f"mlp.experts.{name}"]
            for name in ("gate_up_proj", "down_proj")
        },
    }
