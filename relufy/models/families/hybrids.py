"""The families with recurrent layers."""

import math
from dataclasses import replace
from typing import Any

from packaging.version import Version

from relufy.errors import UserError
from relufy.models.families import dense, mixtures
from relufy.models.families.builders import (
    llama_like,
    with_fused_gate,
    with_head_norms,
    with_shared_gate,
    with_sigmoid_routing,
)
from relufy.models.families.family import NEEDS_RELUFY, Family, MixturePaths, RecurrentPaths
from relufy.models.spec import (
    GATED_DELTA_NET,
    MAMBA2,
    SHORT_CONV,
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    RecurrentSpec,
)


def _layer_kinds(config: Any) -> list[str]:
    """Files, and earlier versions of transformers, have other names for two kinds."""
    return [{"mamba": "linear_attention", "attention": "full_attention"}.get(each, each) for each in config.layer_types]


def _limits_time_steps(config: Any) -> bool:
    return tuple(getattr(config, "time_step_limit", None) or (0, math.inf)) != (0, math.inf)


def _require_transformers(version: str, config: Any, fault: str) -> None:
    import transformers

    if Version(transformers.__version__).release < Version(version).release:
        raise UserError(f"{config.name_or_path} needs transformers {version} or later, since earlier ones {fault}.")


def _with_recurrent_layers(
    family: Family, config: Any, layer_type: str, mixer: RecurrentSpec, paths: RecurrentPaths
) -> Family:
    """The convolution's activation function is the MLP's in the config, so the config cannot name ReLU."""
    if not (layers := {layer for layer, kind in enumerate(_layer_kinds(config)) if kind == layer_type}):
        return family
    if len(layers) == family.config.layers:
        raise UserError(f"{config.name_or_path} has no attention layer. relufy takes hybrids, which have some.")
    if family.activation_key and (name := family.activation_in(config)) not in ("silu", NEEDS_RELUFY):
        raise UserError(f"The recurrent layers of {config.name_or_path} use {name}, and relufy has only silu there.")
    specs = tuple(replace(spec, mixer=mixer) if at in layers else spec for at, spec in enumerate(family.config.specs))
    return replace(family, config=replace(family.config, specs=specs), recurrent=paths, fixed_activation="silu")


def granite4(config: Any) -> Family:
    if config.mamba_n_groups > 1 and "linear_attention" in _layer_kinds(config):
        _require_transformers("5.23", config, "do not apply Mamba's gated norm by group")
    rope = config.position_embedding_type == "rope"
    flags: dict[str, Any] = {"nope_layers": () if rope else tuple(range(config.num_hidden_layers))}
    if config.num_local_experts:
        granite = mixtures.granite_moe(config, **flags)
    else:
        granite = dense.granite(config, intermediate_size=config.shared_intermediate_size, **flags)
        granite = replace(granite, down="shared_mlp.output_linear", size_key="shared_intermediate_size")
        granite = with_fused_gate(granite, "shared_mlp.input_linear", "shared_mlp.activation")
    unsupported = {"time_step_limit": _limits_time_steps(config)}
    granite = replace(
        granite, rotary=granite.rotary if rope else None, blocks_take_positions=False, unsupported=unsupported
    )
    sizes = config.mamba_d_conv, config.mamba_n_heads, config.mamba_d_head, config.mamba_n_groups, config.mamba_d_state
    mixer, paths = RecurrentSpec(MAMBA2, *sizes, config.rms_norm_eps), RecurrentPaths.within("mamba", "in_proj")
    return _with_recurrent_layers(granite, config, "linear_attention", mixer, paths)


def qwen3_5(config: Any, **flags: Any) -> Family:
    qwen = with_head_norms(llama_like(config, **flags))
    specs = tuple(replace(spec, mixer=AttentionSpec(gated=True)) for spec in qwen.config.specs)
    mixer = RecurrentSpec(
        GATED_DELTA_NET,
        conv_size=config.linear_conv_kernel_dim,
        heads=config.linear_num_value_heads,
        value_size=config.linear_value_head_dim,
        groups=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        norm_eps=config.rms_norm_eps,
    )
    paths = RecurrentPaths.within("linear_attn", "in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b")
    qwen = replace(qwen, config=replace(qwen.config, specs=specs), norm_offset=1.0)
    return _with_recurrent_layers(qwen, config, "linear_attention", mixer, paths)


def qwen3_5_moe(config: Any) -> Family:
    return with_shared_gate(qwen3_5(config, intermediate_size=config.moe_intermediate_size), config)


def lfm2(config: Any) -> Family:
    size, step = config.intermediate_size, config.block_multiple_of
    if config.block_auto_adjust_ff_dim:
        size = 2 * size // 3
        if config.block_ffn_dim_multiplier is not None:
            size = -(-int(config.block_ffn_dim_multiplier * size) // step) * step
    family = replace(
        llama_like(config, intermediate_size=size, norm_eps=config.norm_eps, head_norms=True),
        activation_key=None,
        fixed_activation="silu",
        settings={"intermediate_size": size, "block_auto_adjust_ff_dim": False},
        final_norm="embedding_norm",
        attention_norm="operator_norm",
        query_norm="self_attn.q_layernorm",
        key_norm="self_attn.k_layernorm",
        o="self_attn.out_proj",
        mlp_norm="ffn_norm",
        gate="feed_forward.w1",
        up="feed_forward.w3",
        activation="feed_forward.act_fn",
        down="feed_forward.w2",
    )
    mixer = RecurrentSpec(SHORT_CONV, config.conv_L_cache, heads=1, value_size=config.hidden_size)
    return _with_recurrent_layers(family, config, "conv", mixer, RecurrentPaths.within("conv", "in_proj", conv="conv"))


def nemotron_h(config: Any) -> Family:
    _require_transformers("5.25", config, "clamp Mamba's time step")
    kinds, name = _layer_kinds(config), config.name_or_path
    if "full_attention" not in kinds:
        raise UserError(f"{name} has no attention layer. relufy takes hybrids, which have some.")
    sizes = config.conv_kernel, config.mamba_num_heads, config.mamba_head_dim, config.n_groups, config.ssm_state_size
    mamba = RecurrentSpec(MAMBA2, *sizes, config.layer_norm_epsilon)
    mixers: dict[str, Any] = {"linear_attention": mamba, "full_attention": AttentionSpec(rope=False)}
    mlps = {"mlp": MlpSpec(config.intermediate_size, gated=False)}
    family = replace(
        llama_like(config, norm_eps=config.layer_norm_epsilon),
        activation_key="mlp_hidden_act",
        final_norm="norm_f",
        rotary=None,
        attention_norm="norm",
        qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        o="mixer.o_proj",
        recurrent=RecurrentPaths.within("mixer", "in_proj"),
        mlp_norm="norm",
        gate="mixer.up_proj",
        up=None,
        activation="mixer.act_fn",
        down="mixer.down_proj",
        unsupported={
            "time_step_limit": _limits_time_steps(config),
            f"mamba_hidden_act={config.mamba_hidden_act}": config.mamba_hidden_act != "silu",
        },
    )
    if "moe" in kinds:
        if config.moe_latent_size or config.mlp_bias:
            raise UserError(f"The experts of {name} have biases or work in a latent space, which relufy does not take.")
        paths = MixturePaths("mixer", "mixer.gate", ("mixer.shared_experts.up_proj", "mixer.shared_experts.down_proj"))
        family = with_sigmoid_routing(family, config, paths, config.moe_shared_expert_intermediate_size)
        mlps["moe"] = replace(family.config.mlps[0], gated=False)
    specs = tuple(LayerSpec(mixers.get(kind), mlps.get(kind, MlpSpec(0, gated=False))) for kind in kinds)
    return replace(family, config=replace(family.config, specs=specs))
