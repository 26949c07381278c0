"""The families with attention in every layer, and mixtures of experts."""

from dataclasses import replace
from typing import Any

from relufy.errors import UserError
from relufy.models.families import dense
from relufy.models.families.builders import (
    MLP_MIXTURE,
    layer_windows,
    llama_like,
    one_window,
    with_experts,
    with_head_norms,
    with_projection_norms,
    with_shared_gate,
    with_sigmoid_routing,
)
from relufy.models.families.family import Family, MixturePaths
from relufy.models.spec import (
    CLAMPED_SWISH,
    SWISH_BETA,
    AttentionSpec,
)


def mixtral(config: Any) -> Family:
    return with_experts(dense.mistral(config), config, MLP_MIXTURE, config.intermediate_size)


def qwen2_moe(config: Any) -> Family:
    return with_shared_gate(dense.qwen2(config), config)


def qwen3_moe(config: Any) -> Family:
    family = with_head_norms(llama_like(config, windows=one_window(config)))
    return with_experts(family, config, MLP_MIXTURE, config.moe_intermediate_size)


def glm4_moe(config: Any) -> Family:
    family = with_head_norms(llama_like(config)) if config.use_qk_norm else llama_like(config)
    paths = replace(MLP_MIXTURE, shared=tuple(f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")))
    return with_sigmoid_routing(family, config, paths, config.moe_intermediate_size * config.n_shared_experts)


def gpt_oss(config: Any) -> Family:
    if getattr(config, "swiglu_alpha", SWISH_BETA) != SWISH_BETA:
        raise UserError(
            f"{config.name_or_path} has a swiglu_alpha other than {SWISH_BETA}, which relufy does not take."
        )
    family = llama_like(config)
    mixers = (AttentionSpec(window, sinks=True) for window in layer_windows(config))
    specs = tuple(replace(spec, mixer=mixer) for spec, mixer in zip(family.config.specs, mixers, strict=True))
    family = replace(family, config=replace(family.config, specs=specs), sinks="self_attn.sinks")
    family = replace(family, activation_key=None, fixed_activation=CLAMPED_SWISH)
    paths = MixturePaths(
        "mlp", "mlp.router", interleaved=True, returns_scores=True, vectors={"router.bias": "mlp.router.bias"}
    )
    return with_experts(family, config, paths, config.intermediate_size, limit=getattr(config, "swiglu_limit", 7.0))


def olmoe(config: Any) -> Family:
    family = replace(with_projection_norms(llama_like(config)), unsupported={"clip_qkv": config.clip_qkv is not None})
    return with_experts(family, config, MLP_MIXTURE, config.intermediate_size)


def granite_moe(config: Any, **flags: Any) -> Family:
    shared_size = config.shared_intermediate_size if config.model_type != "granitemoe" else 0
    shared = ("shared_mlp.input_linear", "shared_mlp.output_linear") if shared_size else ()
    paths = MixturePaths("block_sparse_moe", "block_sparse_moe.router", shared)
    return with_experts(dense.granite(config, **flags), config, paths, config.intermediate_size, shared_size)
