"""Which models PowerInfer can compute, and their tensors under its names."""

from typing import Any

import torch
from torch.nn import functional

from relufy.errors import UserError
from relufy.formats.groups import Tensors
from relufy.models.block import blocks_of
from relufy.models.families.family import Family
from relufy.models.families.table import family_of, has_bypass
from relufy.models.history import history_of
from relufy.models.plan import DRELU
from relufy.models.spec import SITES, ModelConfig

OPT_POSITIONS = 2050  # its reader takes no other number
_NAMES = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "final_norm": "output_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "qkv": "attn_qkv",
    "o": "attn_output",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down_t",
}


def architecture_of(config: Any) -> str:
    """Return PowerInfer's name for the model, and refuse whatever PowerInfer would compute wrongly."""
    family, plan = family_of(config), history_of(config).plan
    sizes, name = family.config, family.powerinfer
    windowed = any(mixer.window for mixer in sizes.attentions.values())
    faults = {
        f"the {config.model_type} family": not name and not windowed,
        "sliding windows": windowed,
        "post-norm, or no final norm": not sizes.final_norm,
        "word_embed_proj_dim": bool(family.project_in),
        "a model without ReLU": not plan.stage,
        "stage 2": plan.stage == 2,
        "thresholds": bool(plan.stage) and plan.has_thresholds,
        str(plan.kind): plan.kind not in (None, "relu", DRELU),
        **{f"rope_type={rope}": rope != "default" for rope in family.rope_types(config)},
        "heads that do not add up to the width": sizes.heads * sizes.head_size != sizes.hidden_size,
        "a width that is not a multiple of 8": sizes.hidden_size % 8 != 0,
        "parallel_attn=false": name == "falcon" and not sizes.parallel_residual,
        "a head apart from the embeddings": name == "opt" and not config.tie_word_embeddings,
        "a context past 2,048": name == "opt" and sizes.context + family.position_offset > OPT_POSITIONS,
    }
    _refuse(config.name_or_path, [fault for fault, present in faults.items() if present])
    if has_bypass(config):
        raise UserError(
            f"PowerInfer's format cannot express the shifts and the bypass of {config.name_or_path}. "
            "Convert the original with --no-bypass, or use --format relufy."
        )
    return "bamboo" if plan.kind == DRELU else str(name)


def check_biases(model: Any, architecture: str) -> None:
    blocks = blocks_of(model)
    biased = [site for site in SITES if any(block.readers(site)[0].bias is not None for block in blocks)]
    if (architecture == "opt") != bool(biased):
        _refuse(model.config.name_or_path, [f"biases at {', '.join(biased)}" if biased else "OPT without biases"])


def outer_tensors(tensors: Tensors, family: Family) -> Tensors:
    """Convert the runtime's outer group."""
    if family.positions:
        rows = family.position_offset, OPT_POSITIONS - family.position_offset - family.config.context
        tensors = tensors | {"positions": functional.pad(tensors["positions"], (0, 0, *rows))}
    else:
        tensors = {"head": tensors["embedding"]} | tensors
    return _renamed(tensors, _NAMES)


def layer_tensors(tensors: Tensors, family: Family) -> Tensors:
    """Convert a layer's group at stage 1, where only `down` is [in, out]."""
    config, names, tensors = family.config, _NAMES | ({} if family.up else {"gate": "ffn_up"}), dict(tensors)
    if family.powerinfer == "falcon":  # its first norm feeds the MLP, and attention too unless there is a second
        return _renamed(tensors, names | {"mlp_norm": "attn_norm", "attention_norm": "attn_norm_2"})
    sizes = [count * config.head_size for count in (config.heads, config.kv_heads, config.kv_heads)]
    for suffix in [suffix for suffix in ("", ".bias") if f"qkv{suffix}" in tensors]:
        for name, part in zip("qkv", tensors.pop(f"qkv{suffix}").split(sizes), strict=True):
            tensors[f"attn_{name}{suffix}"] = _pairs_adjacent(part, config) if family.rotary and name != "v" else part
    return _renamed(tensors, names)


def _pairs_adjacent(rows: torch.Tensor, config: ModelConfig) -> torch.Tensor:
    """Its Llama rotates neighbouring channels, where transformers pairs the two halves of a head."""
    return rows.unflatten(0, (-1, 2, config.head_size // 2)).transpose(1, 2).flatten(0, 2)


def _renamed(tensors: Tensors, names: dict[str, str]) -> Tensors:
    parts = ((*name.partition("."), tensor) for name, tensor in tensors.items())
    return {f"{names.get(stem, stem)}.{suffix or 'weight'}": tensor for stem, _, suffix, tensor in parts}


def _refuse(name: str, faults: list[str]) -> None:
    if faults:
        raise UserError(
            f"PowerInfer's format cannot express {', '.join(faults)}, so it cannot hold {name}. "
            "It takes Llama, Falcon and OPT at stage 1, with relu or drelu. Use --format relufy."
        )
