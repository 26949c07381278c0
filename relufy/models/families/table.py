"""The family table: an entry for each architecture. No other file branches on a model type."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from relufy.errors import UserError, check_integer
from relufy.models.families.family import NEEDS_RELUFY, Family, MixturePaths, PerLayerPaths, RecurrentPaths
from relufy.models.spec import (
    CLAMPED_SWISH,
    GATED_DELTA_NET,
    MAMBA2,
    SHORT_CONV,
    SITES,
    SWISH_BETA,
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    ModelConfig,
    RecurrentSpec,
)


def _model_config(
    config: Any,
    intermediate_size: int,
    gated: bool = False,
    windows: tuple[int, ...] = (),
    nope_layers: tuple[int, ...] = (),
    **particular: Any,
) -> ModelConfig:
    mixers = (
        AttentionSpec(windows[layer] if windows else 0, rope=layer not in nope_layers)
        for layer in range(config.num_hidden_layers)
    )
    common = {
        "specs": tuple(LayerSpec(mixer, MlpSpec(intermediate_size, gated)) for mixer in mixers),
        "hidden_size": config.hidden_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_attention_heads,
        "head_size": config.hidden_size // config.num_attention_heads,
        "vocab": config.vocab_size,
        "context": config.max_position_embeddings,
    }
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        common["short_context"] = rope["original_max_position_embeddings"]
    return ModelConfig(**(common | particular))


def _windows(config: Any) -> tuple[int, ...]:
    return tuple(config.sliding_window if kind == "sliding_attention" else 0 for kind in config.layer_types)


def _one_window(config: Any) -> tuple[int, ...]:
    return (config.sliding_window,) * config.num_hidden_layers if config.sliding_window else ()


def _llama_like(config: Any, **flags: Any) -> Family:
    sizes = {
        "intermediate_size": getattr(config, "intermediate_size", None),
        "kv_heads": config.num_key_value_heads,
        "head_size": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "norm_eps": getattr(config, "rms_norm_eps", None),
    }
    has_bias_key = hasattr(type(config), "mlp_bias")  # A stray key in config.json would be on the instance alone.
    return Family(
        config=_model_config(config, gated=True, rms_norm=True, **(sizes | flags)),
        activation_key="hidden_act",
        blocks="layers",
        final_norm="norm",
        rotary="rotary_emb",
        attention_norm="input_layernorm",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        o="self_attn.o_proj",
        mlp_norm="post_attention_layernorm",
        gate="mlp.gate_proj",
        up="mlp.up_proj",
        activation="mlp.act_fn",
        down="mlp.down_proj",
        bias_key="mlp_bias" if has_bias_key else None,
        bias_sites=("up", "down") if has_bias_key else (),
    )


def _llama(config: Any) -> Family:
    return replace(_llama_like(config), powerinfer="llama")


def _mistral(config: Any) -> Family:
    return _llama_like(config, windows=_one_window(config)) if config.sliding_window else _llama(config)


def _ministral3(config: Any) -> Family:
    beta, span = map(config.rope_parameters.get, ("llama_4_scaling_beta", "original_max_position_embeddings"))
    return _llama_like(config, windows=_one_window(config), query_beta=beta or 0.0, query_span=span or 0)


def _qwen2(config: Any, **flags: Any) -> Family:
    return _llama_like(config, windows=_windows(config), **flags)


def _with_head_norms(family: Family) -> Family:
    config = replace(family.config, head_norms=True)
    return replace(family, config=config, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")


def _with_fused_gate(family: Family, path: str, activation: str) -> Family:
    return replace(
        family, fused_gate_up=path, gate=f"{path}.gate", up=f"{path}.up", activation=activation, powerinfer=None
    )


def _qwen3(config: Any) -> Family:
    return _with_head_norms(_qwen2(config))


def _ernie(config: Any) -> Family:
    ernie = _llama_like(config)
    return replace(ernie, interleaved_rope=ernie.config.head_size, bias_key="use_bias", bias_sites=SITES)


def _glm(config: Any, **flags: Any) -> Family:
    glm = _with_fused_gate(_llama_like(config, **flags), "mlp.gate_up_proj", "mlp.activation_fn")
    rotated = int(glm.config.head_size * config.rope_parameters.get("partial_rotary_factor", 1.0))
    return replace(glm, interleaved_rope=rotated + rotated % 2)


def _glm4(config: Any) -> Family:
    glm = _glm(config, output_norms=True)
    return replace(glm, after_attention_norm="post_self_attn_layernorm", after_mlp_norm="post_mlp_layernorm")


def _smollm3(config: Any) -> Family:
    rotated = config.no_rope_layers[: config.num_hidden_layers]  # Despite its name, it has 1 for a layer with RoPE.
    return _qwen2(config, nope_layers=tuple(layer for layer, rope in enumerate(rotated) if not rope))


def _granite(config: Any, **flags: Any) -> Family:
    """The residual multiplier can be divided out, since RMSNorm is scale-invariant if its epsilon is scaled too."""
    scale = config.residual_multiplier
    flags |= {"embedding_scale": config.embedding_multiplier / scale, "norm_eps": config.rms_norm_eps / scale**2}
    granite = _llama_like(config, score_divisor=config.attention_multiplier**-2, **flags)
    return replace(granite, residual_scale=scale, logit_scale=1 / config.logits_scaling)


def _with_recurrent_layers(
    family: Family, config: Any, layer_type: str, mixer: RecurrentSpec, paths: RecurrentPaths
) -> Family:
    """The convolution's activation function is the MLP's in the config, so the config cannot name ReLU."""
    if not (layers := {layer for layer, kind in enumerate(config.layer_types) if kind == layer_type}):
        return family
    if len(layers) == family.config.layers:
        raise UserError(f"{config.name_or_path} has no attention layer. relufy takes hybrids, which have some.")
    if family.activation_key and (name := family.activation_in(config)) not in ("silu", NEEDS_RELUFY):
        raise UserError(f"The recurrent layers of {config.name_or_path} use {name}, and relufy has only silu there.")
    specs = tuple(replace(spec, mixer=mixer) if at in layers else spec for at, spec in enumerate(family.config.specs))
    return replace(family, config=replace(family.config, specs=specs), recurrent=paths, fixed_activation="silu")


def _granite4(config: Any) -> Family:
    rope = config.position_embedding_type == "rope"
    flags: dict[str, Any] = {"nope_layers": () if rope else tuple(range(config.num_hidden_layers))}
    if config.num_local_experts:
        granite = _granite_moe(config, **flags)
    else:
        granite = _granite(config, intermediate_size=config.shared_intermediate_size, **flags)
        granite = replace(granite, down="shared_mlp.output_linear", size_key="shared_intermediate_size")
        granite = _with_fused_gate(granite, "shared_mlp.input_linear", "shared_mlp.activation")
    unsupported = {"time_step_limit": tuple(config.time_step_limit) != (0, math.inf)}
    granite = replace(
        granite, rotary=granite.rotary if rope else None, blocks_take_positions=False, unsupported=unsupported
    )
    sizes = config.mamba_d_conv, config.mamba_n_heads, config.mamba_d_head, config.mamba_n_groups, config.mamba_d_state
    mixer, paths = RecurrentSpec(MAMBA2, *sizes, config.rms_norm_eps), RecurrentPaths.within("mamba", "in_proj")
    return _with_recurrent_layers(granite, config, "linear_attention", mixer, paths)


def _qwen3_5(config: Any, **flags: Any) -> Family:
    qwen = _with_head_norms(_llama_like(config, **flags))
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


def _qwen3_5_moe(config: Any) -> Family:
    return _with_shared_gate(_qwen3_5(config, intermediate_size=config.moe_intermediate_size), config)


def _lfm2(config: Any) -> Family:
    size, step = config.intermediate_size, config.block_multiple_of
    if config.block_auto_adjust_ff_dim:
        size = 2 * size // 3
        if config.block_ffn_dim_multiplier is not None:
            size = -(-int(config.block_ffn_dim_multiplier * size) // step) * step
    lfm2 = replace(
        _llama_like(config, intermediate_size=size, norm_eps=config.norm_eps, head_norms=True),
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
    return _with_recurrent_layers(lfm2, config, "conv", mixer, RecurrentPaths.within("conv", "in_proj", conv="conv"))


def _with_projection_norms(family: Family) -> Family:
    config = replace(family.config, projection_norms=True)
    return replace(family, config=config, q_proj_norm="self_attn.q_norm", k_proj_norm="self_attn.k_norm")


def _normed_after(config: Any, **flags: Any) -> Family:
    return replace(
        _llama_like(config, input_norms=False, output_norms=True, **flags),
        attention_norm=None,
        mlp_norm=None,
        after_attention_norm="post_attention_layernorm",
        after_mlp_norm="post_feedforward_layernorm",
    )


def _exaone4(config: Any) -> Family:
    """If some layers have a sliding window, the others have no RoPE."""
    windows = _windows(config) if config.sliding_window else ()
    unrotated = tuple(layer for layer, window in enumerate(windows) if not window)
    return _with_head_norms(_normed_after(config, windows=windows, nope_layers=unrotated))


def _olmo2(config: Any, **flags: Any) -> Family:
    return _with_projection_norms(_normed_after(config, **flags))


def _olmo3(config: Any) -> Family:
    return replace(_olmo2(config, windows=_windows(config)), rope_by_window=True)


def _with_experts(
    dense: Family, config: Any, paths: MixturePaths, size: int, shared_size: int = 0, **flags: Any
) -> Family:
    """Give a family the experts that `config` counts, each with `size` neurons."""
    experts = getattr(config, "num_experts", None) or config.num_local_experts
    check_integer("The number of experts", experts, 2)
    check_integer("num_experts_per_tok", config.num_experts_per_tok, 1, experts)
    if shared_size % size:
        raise UserError(f"The shared expert of {config.name_or_path} is not a whole number of times as wide as others.")
    mlp = MlpSpec(
        intermediate_size=config.num_experts_per_tok * size + shared_size,
        experts=experts,
        active_experts=config.num_experts_per_tok,
        normalized_routing=config.norm_topk_prob if hasattr(type(config), "norm_topk_prob") else True,
        shared_experts=shared_size // size,
        shared_gate=bool(paths.shared_gate),
        **flags,
    )
    dense_layers, step = getattr(config, "mlp_only_layers", None) or (), getattr(config, "decoder_sparse_step", 1)
    check_integer("decoder_sparse_step", step, 1)
    if hasattr(type(config), "first_k_dense_replace"):
        dense_layers = range(config.first_k_dense_replace)
    specs = tuple(
        spec if layer in dense_layers or (layer + 1) % step else replace(spec, mlp=mlp)
        for layer, spec in enumerate(dense.config.specs)
    )
    return replace(dense, config=replace(dense.config, specs=specs), mixture=paths, powerinfer=None)


_MIXTURE = MixturePaths("mlp", "mlp.gate")
CORRECTION_BIAS = "e_score_correction_bias"


def _mixtral(config: Any) -> Family:
    return _with_experts(_mistral(config), config, _MIXTURE, config.intermediate_size)


def _qwen2_moe(config: Any) -> Family:
    return _with_shared_gate(_qwen2(config), config)


def _with_shared_gate(dense: Family, config: Any) -> Family:
    shared = tuple(f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down"))
    paths = replace(_MIXTURE, shared=shared, shared_gate="mlp.shared_expert_gate")
    sizes = config.moe_intermediate_size, config.shared_expert_intermediate_size
    return _with_experts(dense, config, paths, *sizes)


def _qwen3_moe(config: Any) -> Family:
    dense = _with_head_norms(_llama_like(config, windows=_one_window(config)))
    return _with_experts(dense, config, _MIXTURE, config.moe_intermediate_size)


def _with_sigmoid_routing(dense: Family, config: Any, paths: MixturePaths, shared_size: int) -> Family:
    if config.n_group != config.topk_group:
        raise UserError(f"{config.name_or_path} limits a token to some groups of experts, which relufy does not.")
    paths = replace(paths, vectors={"correction_bias": f"{paths.router}.{CORRECTION_BIAS}"})
    routing = {"sigmoid_routing": True, "routing_scale": config.routed_scaling_factor}
    return _with_experts(dense, config, paths, config.moe_intermediate_size, shared_size, **routing)


def _glm4_moe(config: Any) -> Family:
    dense = _with_head_norms(_llama_like(config)) if config.use_qk_norm else _llama_like(config)
    paths = replace(_MIXTURE, shared=tuple(f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")))
    return _with_sigmoid_routing(dense, config, paths, config.moe_intermediate_size * config.n_shared_experts)


def _gpt_oss(config: Any) -> Family:
    if getattr(config, "swiglu_alpha", SWISH_BETA) != SWISH_BETA:
        raise UserError(
            f"{config.name_or_path} has a swiglu_alpha other than {SWISH_BETA}, which relufy does not take."
        )
    dense = _llama_like(config)
    mixers = (AttentionSpec(window, sinks=True) for window in _windows(config))
    specs = tuple(replace(spec, mixer=mixer) for spec, mixer in zip(dense.config.specs, mixers, strict=True))
    dense = replace(dense, config=replace(dense.config, specs=specs), sinks="self_attn.sinks")
    dense = replace(dense, activation_key=None, fixed_activation=CLAMPED_SWISH)
    paths = MixturePaths(
        "mlp", "mlp.router", interleaved=True, returns_scores=True, vectors={"router.bias": "mlp.router.bias"}
    )
    return _with_experts(dense, config, paths, config.intermediate_size, limit=getattr(config, "swiglu_limit", 7.0))


def _olmoe(config: Any) -> Family:
    dense = replace(_with_projection_norms(_llama_like(config)), unsupported={"clip_qkv": config.clip_qkv is not None})
    return _with_experts(dense, config, _MIXTURE, config.intermediate_size)


def _granite_moe(config: Any, **flags: Any) -> Family:
    shared_size = config.shared_intermediate_size if config.model_type != "granitemoe" else 0
    shared = ("shared_mlp.input_linear", "shared_mlp.output_linear") if shared_size else ()
    paths = MixturePaths("block_sparse_moe", "block_sparse_moe.router", shared)
    return _with_experts(_granite(config, **flags), config, paths, config.intermediate_size, shared_size)


def _gemma(config: Any, **flags: Any) -> Family:
    return replace(
        _llama_like(config, embedding_scale=config.hidden_size**0.5, **flags),
        norm_offset=1.0,
        unsupported={"use_bidirectional_attention": bool(getattr(config, "use_bidirectional_attention", False))},
    )


def _later_gemma(config: Any, **flags: Any) -> Family:
    flags |= {"score_divisor": config.query_pre_attn_scalar, "logit_cap": config.final_logit_softcapping or 0.0}
    return replace(
        _gemma(config, windows=_windows(config), output_norms=True, **flags),
        activation_key="hidden_activation",
        after_attention_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        after_mlp_norm="post_feedforward_layernorm",
    )


def _gemma2(config: Any) -> Family:
    return _later_gemma(config, score_cap=config.attn_logit_softcapping or 0.0)


def _gemma3(config: Any) -> Family:
    gemma = _with_head_norms(_later_gemma(config))
    return replace(
        gemma,
        rope_by_window=True,
        # transformers ignores this cap in Gemma 3, so there is no result to agree with.
        unsupported=gemma.unsupported | {"attn_logit_softcapping": bool(config.attn_logit_softcapping)},
    )


def _gemma4(config: Any) -> Family:
    has_branches = config.hidden_size_per_layer_input or config.enable_moe_block  # These read the MLP's activation.
    if has_branches and config.hidden_activation not in ("gelu_pytorch_tanh", NEEDS_RELUFY):
        raise UserError(f"{config.name_or_path} uses {config.hidden_activation}, and relufy needs GELU there.")
    kinds, per_layer = config.layer_types, config.hidden_size_per_layer_input
    own_layers = config.num_hidden_layers - config.num_kv_shared_layers
    sources = {kind: layer for layer, kind in enumerate(kinds[:own_layers])}
    first, full = (config.per_layer_config[sources.get(kind, -1)] for kind in ("sliding_attention", "full_attention"))
    gemma = _llama_like(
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
    for layer, window in enumerate(_windows(config)):
        source = sources[kinds[layer]] if layer >= own_layers else None
        mixer = AttentionSpec(window, values_from_keys=config.attention_k_eq_v and not window, kv_source=source)
        size = config.intermediate_size * (2 if config.use_double_wide_mlp and source is not None else 1)
        specs.append(LayerSpec(mixer, MlpSpec(size), per_layer_input=bool(per_layer)))
    gemma = replace(
        _with_head_norms(replace(gemma, config=replace(gemma.config, specs=tuple(specs)))),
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
        gemma = _with_gemma4_experts(gemma, config)
    if not per_layer:
        return gemma
    return replace(
        gemma,
        per_layer=PerLayerPaths("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"),
        per_layer_gate="per_layer_input_gate",
        per_layer_out="per_layer_projection",
        per_layer_norm="post_per_layer_input_norm",
        unsupported=gemma.unsupported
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


def _phi3(config: Any) -> Family:
    phi = replace(_mistral(config), qkv=("self_attn.qkv_proj",))
    return _with_fused_gate(phi, "mlp.gate_up_proj", "mlp.activation_fn")


def _arcee(config: Any, **flags: Any) -> Family:
    """A Llama whose MLP is not gated."""
    llama = _llama_like(config, **flags)
    specs = tuple(replace(spec, mlp=replace(spec.mlp, gated=False)) for spec in llama.config.specs)
    return replace(llama, config=replace(llama.config, specs=specs), gate="mlp.up_proj", up=None)


def _nemotron(config: Any) -> Family:
    nemotron = _arcee(config, norm_eps=config.norm_eps)
    return replace(nemotron, config=replace(nemotron.config, rms_norm=False), norm_offset=1.0)


def _nemotron_h(config: Any) -> Family:
    kinds, name = config.layers_block_type, config.name_or_path
    if "full_attention" not in kinds:
        raise UserError(f"{name} has no attention layer. relufy takes hybrids, which have some.")
    sizes = config.conv_kernel, config.mamba_num_heads, config.mamba_head_dim, config.n_groups, config.ssm_state_size
    mamba = RecurrentSpec(MAMBA2, *sizes, config.layer_norm_epsilon)
    mixers: dict[str, Any] = {"linear_attention": mamba, "full_attention": AttentionSpec(rope=False)}
    mlps = {"mlp": MlpSpec(config.intermediate_size, gated=False)}
    family = replace(
        _llama_like(config, norm_eps=config.layer_norm_epsilon),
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
            "time_step_limit": tuple(config.time_step_limit) != (0, math.inf),
            f"mamba_hidden_act={config.mamba_hidden_act}": config.mamba_hidden_act != "silu",
        },
    )
    if "moe" in kinds:
        if config.moe_latent_size or config.mlp_bias:
            raise UserError(f"The experts of {name} have biases or work in a latent space, which relufy does not take.")
        paths = MixturePaths("mixer", "mixer.gate", ("mixer.shared_experts.up_proj", "mixer.shared_experts.down_proj"))
        family = _with_sigmoid_routing(family, config, paths, config.moe_shared_expert_intermediate_size)
        mlps["moe"] = replace(family.config.mlps[0], gated=False)
    specs = tuple(LayerSpec(mixers.get(kind), mlps.get(kind, MlpSpec(0, gated=False))) for kind in kinds)
    return replace(family, config=replace(family.config, specs=specs))


def _falcon(config: Any) -> Family:
    new = config.new_decoder_architecture
    if not config.parallel_attn:
        norms = "input_layernorm", "post_attention_layernorm"
    elif new and config.num_ln_in_parallel_attn != 1:
        norms = "ln_attn", "ln_mlp"
    else:
        norms = "input_layernorm", "input_layernorm"
    return Family(
        config=_model_config(
            config,
            intermediate_size=config.ffn_hidden_size,
            kv_heads=config.num_kv_heads if new or not config.multi_query else 1,
            norm_eps=config.layer_norm_epsilon,
            parallel_residual=config.parallel_attn,
        ),
        activation_key="activation",
        blocks="h",
        final_norm="ln_f",
        rotary="rotary_emb",
        attention_norm=norms[0],
        qkv=("self_attention.query_key_value",),
        o="self_attention.dense",
        mlp_norm=norms[1],
        gate="mlp.dense_h_to_4h",
        activation="mlp.act",
        down="mlp.dense_4h_to_h",
        bias_key="bias",
        bias_sites=SITES,
        qkv_by_group=True,
        powerinfer="falcon",
        unsupported={"alibi": config.alibi},
    )


def _opt(config: Any) -> Family:
    before, projected = config.do_layer_norm_before, config.word_embed_proj_dim != config.hidden_size
    final_norm = before and not config._remove_final_layer_norm
    return Family(
        config=_model_config(
            config, intermediate_size=config.ffn_dim, norm_eps=1e-5, post_norm=not before, final_norm=final_norm
        ),
        activation_key="activation_function",
        blocks="decoder.layers",
        final_norm="decoder.final_layer_norm" if final_norm else None,
        positions="decoder.embed_positions",
        project_in="decoder.project_in" if projected else None,
        project_out="decoder.project_out" if projected else None,
        attention_norm="self_attn_layer_norm" if before else None,
        after_attention_norm=None if before else "self_attn_layer_norm",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        o="self_attn.out_proj",
        mlp_norm="final_layer_norm" if before else None,
        after_mlp_norm=None if before else "final_layer_norm",
        gate="fc1",
        activation="activation_fn",
        down="fc2",
        position_offset=2,
        powerinfer="opt",
        unsupported={"layer_norm_elementwise_affine=false": not config.layer_norm_elementwise_affine},
    )


def _gpt_neox(config: Any) -> Family:
    return Family(
        config=_model_config(
            config,
            intermediate_size=config.intermediate_size,
            norm_eps=config.layer_norm_eps,
            parallel_residual=config.use_parallel_residual,
        ),
        activation_key="hidden_act",
        blocks="layers",
        final_norm="final_layer_norm",
        rotary="rotary_emb",
        attention_norm="input_layernorm",
        qkv=("attention.query_key_value",),
        o="attention.dense",
        mlp_norm="post_attention_layernorm",
        gate="mlp.dense_h_to_4h",
        activation="mlp.act",
        down="mlp.dense_4h_to_h",
        qkv_by_group=True,
    )


def _gpt2(config: Any) -> Family:
    return Family(
        config=_model_config(
            config, intermediate_size=config.n_inner or 4 * config.n_embd, norm_eps=config.layer_norm_epsilon
        ),
        activation_key="activation_function",
        blocks="h",
        final_norm="ln_f",
        positions="wpe",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        o="attn.c_proj",
        mlp_norm="ln_2",
        gate="mlp.c_fc",
        activation="mlp.act",
        down="mlp.c_proj",
        transposed=True,
        unsupported={
            "scale_attn_weights=false": not config.scale_attn_weights,
            "scale_attn_by_inverse_layer_idx": config.scale_attn_by_inverse_layer_idx,
            "add_cross_attention": config.add_cross_attention,
        },
    )


FAMILIES: dict[str, Callable[[Any], Family]] = {
    "arcee": _arcee,
    "ernie4_5": _ernie,
    "exaone4": _exaone4,
    "falcon": _falcon,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gemma4_text": _gemma4,
    "glm": _glm,
    "glm4": _glm4,
    "glm4_moe": _glm4_moe,
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "gpt_oss": _gpt_oss,
    "granite": _granite,
    "granitemoe": _granite_moe,
    "granitemoehybrid": _granite4,
    "granitemoeshared": _granite_moe,
    "lfm2": _lfm2,
    "llama": _llama,
    "ministral": _qwen2,  # what transformers makes of a Mistral whose layers differ in their windows
    "ministral3": _ministral3,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "nemotron": _nemotron,
    "nemotron_h": _nemotron_h,
    "olmo2": _olmo2,
    "olmo3": _olmo3,
    "olmoe": _olmoe,
    "opt": _opt,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen2_moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen3_5_moe_text": _qwen3_5_moe,
    "qwen3_5_text": _qwen3_5,
    "qwen3_moe": _qwen3_moe,
    "seed_oss": _llama_like,
    "smollm3": _smollm3,
}
# Each of these holds a text model. Where a family is named, that model has a type of its own, which computes the same
# as that family with those settings when there is no image.
MULTIMODAL: dict[str, dict[str, Any]] = {
    "gemma3": {},
    "gemma4": {},
    "mistral3": {},
    "qwen2_vl": {"model_type": "qwen2"},
    "qwen2_5_vl": {"model_type": "qwen2"},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen3_vl": {"model_type": "qwen3"},
    "qwen3_vl_moe": {"model_type": "qwen3_moe", "norm_topk_prob": True},
}


def family_of(config: Any) -> Family:
    family = FAMILIES[config.model_type](config)
    sizes, specs = family.config, family.config.specs
    if family.up and has_bypass(config):  # config.json counts the bypass among the neurons.
        mlp = MlpSpec(sizes.mlps[0].intermediate_size - sizes.hidden_size, bypass=True)
        specs = tuple(replace(spec, mlp=mlp) for spec in specs)
    if isinstance(rotations := _stored(config, "rotations"), list):
        specs = tuple(replace(spec, rotation=layer in rotations) for layer, spec in enumerate(specs))
    return replace(family, config=replace(sizes, specs=specs))


def has_bypass(config: Any) -> bool:
    return _stored(config, "bypass") is True


def _stored(config: Any, key: str) -> object:
    """Return an entry of the `relufy` block. history.py validates it."""
    return block.get(key) if isinstance(block := getattr(config, "relufy", None), dict) else None
