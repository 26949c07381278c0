"""The family table: an entry for each architecture. No other file branches on a model type."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from relufy.models.family import Family, ModelConfig


def _model_config(config: Any, **particular: Any) -> ModelConfig:
    common = {
        "layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_attention_heads,
        "head_size": config.hidden_size // config.num_attention_heads,
        "vocab": config.vocab_size,
        "context": config.max_position_embeddings,
    }
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this length, transformers swaps the table under all the text
        common["context"] = min(common["context"], rope["original_max_position_embeddings"])
    return ModelConfig(**(common | particular))


def _windows(config: Any) -> tuple[int, ...]:
    return tuple(config.sliding_window if kind == "sliding_attention" else 0 for kind in config.layer_types)


def _llama_like(config: Any, **flags: Any) -> Family:
    return Family(
        config=_model_config(
            config,
            intermediate_size=config.intermediate_size,
            kv_heads=config.num_key_value_heads,
            head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            norm_eps=config.rms_norm_eps,
            rms_norm=True,
            **flags,
        ),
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
    )


def _llama(config: Any) -> Family:
    return replace(_llama_like(config), powerinfer="llama")


def _mistral(config: Any) -> Family:
    if not config.sliding_window:
        return _llama(config)
    return _llama_like(config, windows=(config.sliding_window,) * config.num_hidden_layers)


def _qwen2(config: Any, **flags: Any) -> Family:
    return _llama_like(config, windows=_windows(config), **flags)


def _qwen3(config: Any) -> Family:
    return replace(_qwen2(config, head_norms=True), query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")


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
    gemma = _later_gemma(config, head_norms=True)
    return replace(
        gemma,
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
        rope_by_window=True,
        # transformers ignores this cap in Gemma 3, so there is no result to agree with.
        unsupported=gemma.unsupported | {"attn_logit_softcapping": bool(config.attn_logit_softcapping)},
    )


def _phi3(config: Any) -> Family:
    return replace(
        _mistral(config),
        qkv=("self_attn.qkv_proj",),
        fused_gate_up="mlp.gate_up_proj",
        gate="mlp.gate_up_proj.gate",
        up="mlp.gate_up_proj.up",
        activation="mlp.activation_fn",
        powerinfer=None,
    )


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
    "falcon": _falcon,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "llama": _llama,
    "ministral": _qwen2,  # what transformers makes of a Mistral whose layers differ in their windows
    "mistral": _mistral,
    "opt": _opt,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}


def family_of(config: Any) -> Family:
    return FAMILIES[config.model_type](config)
