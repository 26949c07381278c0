"""The settings that GGUF files of hybrid models add, and the ways in which those files rearrange tensors."""

from typing import Any

import torch

from relufy.models.checkpoint.gguf.contents import Contents

QWEN3_5 = "qwen35", "qwen35moe"
# Newer files join projections that share their input.
_JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def hybrid_settings(contents: Contents, layers: int) -> dict[str, Any]:
    """Return what the config needs beyond a Llama's settings, or nothing if the model is no hybrid."""
    setting, kind = contents.setting, contents.architecture
    recurrent = "conv" if kind == "lfm2" else "linear_attention"
    types = [
        "full_attention" if f"blk.{layer}.attn_q.weight" in contents.tensors else recurrent for layer in range(layers)
    ]
    if kind == "lfm2":
        conv = {"conv_L_cache": setting("shortconv.l_cache"), "conv_bias": _has(contents, "shortconv.conv.bias")}
        norm_eps = setting("attention.layer_norm_rms_epsilon")
        return conv | {"layer_types": types, "norm_eps": norm_eps, "block_auto_adjust_ff_dim": False}
    if kind not in (*QWEN3_5, "granitehybrid"):
        return {}
    conv_size, key_size, groups, heads, width = (
        setting(f"ssm.{key}") for key in ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
    )
    if kind in QWEN3_5:
        keys = {"linear_num_key_heads": groups, "linear_key_head_dim": key_size, "linear_conv_kernel_dim": conv_size}
        return keys | {"layer_types": types, "linear_num_value_heads": heads, "linear_value_head_dim": width // heads}
    return {
        "layer_types": types,
        "position_embedding_type": "rope" if setting("rope.scaling.finetuned", True) else "nope",
        "shared_intermediate_size": setting("expert_shared_feed_forward_length"),
        "num_local_experts": setting("expert_count", 0),
        "num_experts_per_tok": setting("expert_used_count", 0),
        "attention_multiplier": setting("attention.scale"),
        "embedding_multiplier": setting("embedding_scale"),
        "residual_multiplier": setting("residual_scale"),
        "logits_scaling": setting("logit_scale"),
        "mamba_d_conv": conv_size,
        "mamba_d_state": key_size,
        "mamba_n_groups": groups,
        "mamba_n_heads": heads,
        "mamba_expand": width // setting("embedding_length"),
        "mamba_conv_bias": _has(contents, "ssm_conv1d.bias"),
        "mamba_proj_bias": _has(contents, "ssm_in.bias"),
    }


def split_joined(contents: Contents) -> None:
    for name in list(contents.tensors):
        if (joined := name.split(".")[-2]) not in _JOINED:
            continue
        tensor, rows = contents.tensors.pop(name), contents.setting("ssm.inner_size")
        first = len(tensor.data) - rows if joined == "attn_qkv_gate" else len(tensor.data) // 2
        for part, data in zip(_JOINED[joined], (tensor.data[:first], tensor.data[first:]), strict=True):
            own = name.replace(joined, part)
            contents.tensors[own] = tensor._replace(name=own, data=data, shape=(tensor.shape[0], len(data)))


def grouped_value_heads(weight: torch.Tensor, parameter: str, config: Any) -> torch.Tensor:
    """Reorder a Gated DeltaNet's value heads. A file cycles through the key heads, and transformers groups by them."""
    if ".linear_attn." not in parameter or parameter.endswith("norm.weight"):
        return weight
    groups, heads = config.linear_num_key_heads, config.linear_num_value_heads
    first = 2 * groups * config.linear_key_head_dim if "in_proj_qkv" in parameter or "conv1d" in parameter else 0
    order = torch.arange(weight.shape[dimension := int("out_proj" in parameter)])
    order[first:] = order[first:].view(heads // groups, groups, -1).transpose(0, 1).flatten().clone()
    return weight.index_select(dimension, order)


def _has(contents: Contents, suffix: str) -> bool:
    return any(name.endswith(suffix) for name in contents.tensors)
