"""The family table: an entry for each architecture."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from relufy.models.families import dense, gemmas, hybrids, mixtures
from relufy.models.families.builders import llama_like
from relufy.models.families.family import Family
from relufy.models.spec import (
    MlpSpec,
)

FAMILIES: dict[str, Callable[[Any], Family]] = {
    "arcee": dense.arcee,
    "ernie4_5": dense.ernie,
    "exaone4": dense.exaone4,
    "falcon": dense.falcon,
    "gemma": gemmas.gemma,
    "gemma2": gemmas.gemma2,
    "gemma3_text": gemmas.gemma3,
    "gemma4_text": gemmas.gemma4,
    "glm": dense.glm,
    "glm4": dense.glm4,
    "glm4_moe": mixtures.glm4_moe,
    "gpt2": dense.gpt2,
    "gpt_neox": dense.gpt_neox,
    "gpt_oss": mixtures.gpt_oss,
    "granite": dense.granite,
    "granitemoe": mixtures.granite_moe,
    "granitemoehybrid": hybrids.granite4,
    "granitemoeshared": mixtures.granite_moe,
    "lfm2": hybrids.lfm2,
    "llama": dense.llama,
    "ministral": dense.qwen2,  # what transformers makes of a Mistral whose layers differ in their windows
    "ministral3": dense.ministral3,
    "mistral": dense.mistral,
    "mixtral": mixtures.mixtral,
    "nemotron": dense.nemotron,
    "nemotron_h": hybrids.nemotron_h,
    "olmo2": dense.olmo2,
    "olmo3": dense.olmo3,
    "olmoe": mixtures.olmoe,
    "opt": dense.opt,
    "phi3": dense.phi3,
    "qwen2": dense.qwen2,
    "qwen2_moe": mixtures.qwen2_moe,
    "qwen3": dense.qwen3,
    "qwen3_5_moe_text": hybrids.qwen3_5_moe,
    "qwen3_5_text": hybrids.qwen3_5,
    "qwen3_moe": mixtures.qwen3_moe,
    "seed_oss": llama_like,
    "smollm3": dense.smollm3,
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
