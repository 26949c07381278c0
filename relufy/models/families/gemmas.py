"""The Gemma families."""

from dataclasses import replace
from typing import Any

from relufy.errors import UserError, check_integer
from relufy.models.families.builders import layer_windows, llama_like, with_head_norms
from relufy.models.families.family import NEEDS_RELUFY, Family, MixturePaths, PerLayerPaths
from relufy.models.spec import (
    AttentionSpec,
    LayerSpec,
    MlpSpec,
)


def gemma(config: Any, **flags: Any) -> Family:
    return replace(
        llama_like(config, embedding_scale=config.hidden_size**0.5, **flags),
        norm_offset=1.0,
        unsupported={"use_bidirectional_attention": bool(getattr(config, "use_bidirectional_attention", False))},
    )


def _later_gemma(config: Any, **flags: Any) -> Family:
    flags |= {"score_divisor": config.query_pre_attn_scalar, "logit_cap": config.final_logit_softcapping or 0.0}
    return replace(
        gemma(config, windows=layer_windows(config), output_norms=True, **flags),
        activation_key="hidden_activation",
        after_attention_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        after_mlp_norm="post_feedforward_layernorm",
    )


def gemma2(config: Any) -> Family:
    return _later_gemma(config, score_cap=config.attn_logit_softcapping or 0.0)


def gemma3(config: Any) -> Family:
    family = with_head_norms(_later_gemma(config))
    return replace(
        family,
        rope_by_window=True,
        # transformers ignores this cap in Gemma 3, so there is no result to agree with.
        unsupported=family.unsupported | {"attn_logit_softcapping": bool(config.attn_logit_softcapping)},
    )


def gemma4(config: Any) -> Family:
    has_branches = config.hidden_size_per_layer_input or config.enable_moe_block  # These read the MLP's activation.
    if has_branches and config.hidden_activation not in ("gelu_pytorch_tanh", NEEDS_RELUFY):
        raise UserError(f"{config.name_or_path} uses {config.hidden_activation}, and relufy needs GELU there.")
    kinds, per_layer = config.layer_types, config.hidden_size_per_layer_input
    own_layers = config.num_hidden_layers - config.num_kv_shared_layers
    sources = {kind: layer for layer, kind in enumerate(kinds[:own_layers])}
    first, full = (config.per_layer_config[sources.get(kind, -1)] for kind in ("sliding_attention", "full_attention"))
    family = llama_like(
        first,
        embedding_scale=config.hidden_size**0.5,
        score_divisor=1,
        logit_cap=config.final_logit_softcapping or 0.0,
        full_kv_heads=full.num_key_value_heads,
        full_head_size=full.head_dim,
        per_layer_size=per_layer,
        **dict.fromkeys(("output_norms", "value_norms", "layer_scales"), True),
    )
    specs = []
    for layer, window in enumerate(layer_windows(config)):
        source = sources[kinds[layer]] if layer >= own_layers else None
        mixer = AttentionSpec(window, values_from_keys=config.attention_k_eq_v and not window, kv_source=source)
        size = config.intermediate_size * (2 if config.use_double_wide_mlp and source is not None else 1)
        specs.append(LayerSpec(mixer, MlpSpec(size), per_layer_input=bool(per_layer)))
    family = replace(
        with_head_norms(replace(family, config=replace(family.config, specs=tuple(specs)))),
        activation_key="hidden_activation",
        after_attention_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        after_mlp_norm="post_feedforward_layernorm",
        layer_scale="layer_scalar",
        fixed_activation="gelu_pytorch_tanh" if has_branches else None,
        rope_by_window=True,
        unsupported={"use_bidirectional_attention": config.use_bidirectional_attention == "all"},
    )
    if config.enable_moe_block:
        family = _with_gemma4_experts(family, config)
    if not per_layer:
        return family
    return replace(
        family,
        per_layer=PerLayerPaths("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"),
        per_layer_gate="per_layer_input_gate",
        per_layer_out="per_layer_projection",
        per_layer_norm="post_per_layer_input_norm",
        unsupported=family.unsupported
        | {"vocab_size_per_layer_input": config.vocab_size_per_layer_input != config.vocab_size},
    )


def _with_gemma4_experts(dense: Family, config: Any) -> Family:
    if len(set(dense.config.mlps)) > 1:
        raise UserError(f"{config.name_or_path} has both experts and double-wide MLPs, which relufy does not take.")
    check_integer("num_experts", config.num_experts, 2)
    check_integer("top_k_experts", active := config.top_k_experts, 1, config.num_experts)
    mlp = MlpSpec(
        intermediate_size=active * config.moe_intermediate_size,
        experts=config.num_experts,
        active_experts=active,
        normalized_routing=True,
        side_size=config.intermediate_size,
    )
    norm = "pre_feedforward_layernorm_2"
    vectors = {"router.gains": "router.scale", "router.expert_scales": "router.per_expert_scale"}
    vectors["input_gains.weight"] = f"{norm}.weight"
    return replace(
        dense,
        config=replace(dense.config, specs=tuple(replace(spec, mlp=mlp) for spec in dense.config.specs)),
        mixture=MixturePaths("experts", "router.proj", separate_router="router", vectors=vectors),
        mlp_norm=norm,
        side_norm=dense.mlp_norm,
        side_gate=dense.gate,
        side_up=dense.up,
        side_down=dense.down,
        after_side_norm="post_feedforward_layernorm_1",
        after_experts_norm="post_feedforward_layernorm_2",
    )
