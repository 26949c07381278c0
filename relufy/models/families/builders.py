"""The parts from which the entries of the family table are built."""

from dataclasses import replace
from typing import Any

from relufy.errors import UserError, check_integer
from relufy.models.families.family import Family, MixturePaths
from relufy.models.spec import (
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    ModelConfig,
)

CORRECTION_BIAS = "e_score_correction_bias"


MLP_MIXTURE = MixturePaths("mlp", "mlp.gate")


def model_config(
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


def layer_windows(config: Any) -> tuple[int, ...]:
    return tuple(config.sliding_window if kind == "sliding_attention" else 0 for kind in config.layer_types)


def one_window(config: Any) -> tuple[int, ...]:
    return (config.sliding_window,) * config.num_hidden_layers if config.sliding_window else ()


def llama_like(config: Any, **flags: Any) -> Family:
    sizes = {
        "intermediate_size": getattr(config, "intermediate_size", None),
        "kv_heads": config.num_key_value_heads,
        "head_size": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "norm_eps": getattr(config, "rms_norm_eps", None),
    }
    has_bias_key = hasattr(type(config), "mlp_bias")  # A stray key in config.json would be on the instance alone.
    return Family(
        config=model_config(config, gated=True, rms_norm=True, **(sizes | flags)),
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


def with_head_norms(family: Family) -> Family:
    config = replace(family.config, head_norms=True)
    return replace(family, config=config, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")


def with_fused_gate(family: Family, path: str, activation: str) -> Family:
    return replace(
        family, fused_gate_up=path, gate=f"{path}.gate", up=f"{path}.up", activation=activation, powerinfer=None
    )


def with_projection_norms(family: Family) -> Family:
    config = replace(family.config, projection_norms=True)
    return replace(family, config=config, q_proj_norm="self_attn.q_norm", k_proj_norm="self_attn.k_norm")


def with_experts(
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


def with_shared_gate(dense: Family, config: Any) -> Family:
    shared = tuple(f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down"))
    paths = replace(MLP_MIXTURE, shared=shared, shared_gate="mlp.shared_expert_gate")
    sizes = config.moe_intermediate_size, config.shared_expert_intermediate_size
    return with_experts(dense, config, paths, *sizes)


def with_sigmoid_routing(dense: Family, config: Any, paths: MixturePaths, shared_size: int) -> Family:
    if config.n_group != config.topk_group:
        raise UserError(f"{config.name_or_path} limits a token to some groups of experts, which relufy does not.")
    paths = replace(paths, vectors={"correction_bias": f"{paths.router}.{CORRECTION_BIAS}"})
    routing = {"sigmoid_routing": True, "routing_scale": config.routed_scaling_factor}
    return with_experts(dense, config, paths, config.moe_intermediate_size, shared_size, **routing)
