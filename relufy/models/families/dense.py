"""The families with attention and a dense MLP in every layer, except Gemma."""

from dataclasses import replace
from typing import Any

from relufy.models.families.builders import (
    layer_windows,
    llama_like,
    model_config,
    one_window,
    with_fused_gate,
    with_head_norms,
    with_projection_norms,
)
from relufy.models.families.family import Family
from relufy.models.spec import (
    SITES,
)


def llama(config: Any) -> Family:
    return replace(llama_like(config), powerinfer="llama")


def mistral(config: Any) -> Family:
    return llama_like(config, windows=one_window(config)) if config.sliding_window else llama(config)


def ministral3(config: Any) -> Family:
    beta, span = map(config.rope_parameters.get, ("llama_4_scaling_beta", "original_max_position_embeddings"))
    return llama_like(config, windows=one_window(config), query_beta=beta or 0.0, query_span=span or 0)


def qwen2(config: Any, **flags: Any) -> Family:
    return llama_like(config, windows=layer_windows(config), **flags)


def qwen3(config: Any) -> Family:
    return with_head_norms(qwen2(config))


def ernie(config: Any) -> Family:
    family = llama_like(config)
    return replace(family, interleaved_rope=family.config.head_size, bias_key="use_bias", bias_sites=SITES)


def glm(config: Any, **flags: Any) -> Family:
    family = with_fused_gate(llama_like(config, **flags), "mlp.gate_up_proj", "mlp.activation_fn")
    rotated = int(family.config.head_size * config.rope_parameters.get("partial_rotary_factor", 1.0))
    return replace(family, interleaved_rope=rotated + rotated % 2)


def glm4(config: Any) -> Family:
    family = glm(config, output_norms=True)
    return replace(family, after_attention_norm="post_self_attn_layernorm", after_mlp_norm="post_mlp_layernorm")


def smollm3(config: Any) -> Family:
    rotated = config.no_rope_layers[: config.num_hidden_layers]  # Despite its name, it has 1 for a layer with RoPE.
    return qwen2(config, nope_layers=tuple(layer for layer, rope in enumerate(rotated) if not rope))


def granite(config: Any, **flags: Any) -> Family:
    """The residual multiplier can be divided out, since RMSNorm is scale-invariant if its epsilon is scaled too."""
    scale = config.residual_multiplier
    flags |= {"embedding_scale": config.embedding_multiplier / scale, "norm_eps": config.rms_norm_eps / scale**2}
    family = llama_like(config, score_divisor=config.attention_multiplier**-2, **flags)
    return replace(family, residual_scale=scale, logit_scale=1 / config.logits_scaling)


def _normed_after(config: Any, **flags: Any) -> Family:
    return replace(
        llama_like(config, input_norms=False, output_norms=True, **flags),
        attention_norm=None,
        mlp_norm=None,
        after_attention_norm="post_attention_layernorm",
        after_mlp_norm="post_feedforward_layernorm",
    )


def exaone4(config: Any) -> Family:
    """If some layers have a sliding window, the others have no RoPE."""
    windows = layer_windows(config) if config.sliding_window else ()
    unrotated = tuple(layer for layer, window in enumerate(windows) if not window)
    return with_head_norms(_normed_after(config, windows=windows, nope_layers=unrotated))


def olmo2(config: Any, **flags: Any) -> Family:
    return with_projection_norms(_normed_after(config, **flags))


def olmo3(config: Any) -> Family:
    return replace(olmo2(config, windows=layer_windows(config)), rope_by_window=True)


def phi3(config: Any) -> Family:
    phi = replace(mistral(config), qkv=("self_attn.qkv_proj",))
    return with_fused_gate(phi, "mlp.gate_up_proj", "mlp.activation_fn")


def arcee(config: Any, **flags: Any) -> Family:
    """A Llama whose MLP is not gated."""
    family = llama_like(config, **flags)
    specs = tuple(replace(spec, mlp=replace(spec.mlp, gated=False)) for spec in family.config.specs)
    return replace(family, config=replace(family.config, specs=specs), gate="mlp.up_proj", up=None)


def nemotron(config: Any) -> Family:
    family = arcee(config, norm_eps=config.norm_eps)
    return replace(family, config=replace(family.config, rms_norm=False), norm_offset=1.0)


def falcon(config: Any) -> Family:
    new = config.new_decoder_architecture
    if not config.parallel_attn:
        norms = "input_layernorm", "post_attention_layernorm"
    elif new and config.num_ln_in_parallel_attn != 1:
        norms = "ln_attn", "ln_mlp"
    else:
        norms = "input_layernorm", "input_layernorm"
    return Family(
        config=model_config(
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


def opt(config: Any) -> Family:
    before, projected = config.do_layer_norm_before, config.word_embed_proj_dim != config.hidden_size
    final_norm = before and not config._remove_final_layer_norm
    return Family(
        config=model_config(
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


def gpt_neox(config: Any) -> Family:
    return Family(
        config=model_config(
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


def gpt2(config: Any) -> Family:
    return Family(
        config=model_config(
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
