"""Opening a checkpoint: its config, its blocks one at a time, or the whole model."""

import json
import logging
import os
from typing import Any

import torch
from transformers import AutoConfig
from transformers.activations import ACT2FN

from relufy.errors import UserError, check_integer
from relufy.hardware import parse_device, parse_dtype
from relufy.models.checkpoint.hub import locate
from relufy.models.checkpoint.location import adapter_path, base_of, config_path, read_json_object
from relufy.models.checkpoint.multimodal import text_config
from relufy.models.checkpoint.quantized import check_quantization
from relufy.models.checkpoint.source import BlockSource
from relufy.models.families.family import NEEDS_RELUFY
from relufy.models.families.public import PUBLIC, as_llama
from relufy.models.families.table import FAMILIES, MULTIMODAL, family_of, has_bypass
from relufy.models.history import history_of
from relufy.models.spec import CLAMPED_SWISH
from relufy.models.surgery import apply_plan

MOST_LAYERS = 4096
# A family without a key for its activation function is guarded by an unknown RoPE type, of which transformers warns.
logging.getLogger("transformers.modeling_rope_utils").addFilter(lambda record: NEEDS_RELUFY not in record.getMessage())


def load_config(name: str) -> Any:
    """Read a model's config, and refuse what relufy cannot convert before any weights are fetched."""
    path = config_path(name)
    stored = read_json_object(path)
    if quantization := stored.get("quantization_config"):
        check_quantization(quantization, name)
    _check_family(name, kind := str(stored.get("model_type")), [*FAMILIES, *MULTIMODAL, *PUBLIC])
    try:
        json.dumps(stored | {"time_step_limit": None}, allow_nan=False)  # Mamba has no upper limit by default.
    except ValueError:
        raise UserError(f"{path} holds a number that is not finite. Correct it.") from None
    for part in (each for each in (stored, stored.get("text_config")) if isinstance(each, dict)):
        for key in part.keys() & {"num_hidden_layers", "n_layer"}:  # transformers makes lists of this length.
            check_integer(f"{key} in {path}", part[key], 1, MOST_LAYERS)
    try:
        if kind in PUBLIC:
            config = AutoConfig.for_model("llama", **as_llama(stored, name))
        else:
            config = AutoConfig.from_pretrained(base_of(name), trust_remote_code=False)
        if kind in MULTIMODAL:
            config = text_config(config, name)
            _check_family(name, config.model_type, list(FAMILIES))
        # An adapter that was trained in plain transformers changes its neurons like any others.
        if has_bypass(config) and adapter_path(name) and history_of(config).plan.stage < 2:
            config.relufy["bypass"] = False
        config.name_or_path = name
        config.update(family_of(config).settings)
        sizes = family_of(config).config
    except UserError:
        raise
    except Exception as error:  # Validation errors share no narrower base class.
        raise UserError(f"transformers cannot read {path}: {' '.join(str(error).split())}") from error
    neurons = [mlp.intermediate_size for mlp in sizes.mlps]
    check_integer(f"The size 'intermediate_size' in {path}", min(filter(None, neurons), default=0), 1)
    for size in ("hidden_size", "heads", "kv_heads", "head_size", "vocab", "context"):
        check_integer(f"The size '{size}' in {path}", getattr(sizes, size), 1)
    if (pad := getattr(config, "pad_token_id", None)) and pad >= sizes.vocab:
        raise UserError(
            f"{path} has pad_token_id {pad}, past the model's {sizes.vocab} embeddings. Resize them, or set it to null."
        )
    vars(config).pop("auto_map", None)  # It names remote code, which relufy neither runs nor copies.
    vars(config).pop("quantization_config", None)  # The weights are dequantized as they are read.
    if (activation := history_of(config).activation) not in (*ACT2FN, CLAMPED_SWISH):
        raise UserError(f"{path} names the unknown activation '{activation}'.")
    return config


def _check_family(name: str, kind: str, known: list[str]) -> None:
    if kind not in known:
        raise UserError(f"{name} is of the unknown family '{kind}'. Known: {', '.join(sorted(known))}.")


def open_blocks(name: str) -> BlockSource:
    return BlockSource(load_config(name))


def load_model(
    path: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype | None = None,
    device: str = "cpu",
    revision: str | None = None,
) -> Any:
    """Load the transformers model at `path` (a folder or a hub id) with its plan, by default in its stored dtype."""
    target = parse_device(device)
    model = load_without_plan(locate(os.fspath(path), revision, exports=False), dtype)
    apply_plan(model, history_of(model.config).plan)
    return model.to(target)


def load_without_plan(name: str, dtype: str | torch.dtype | None = None) -> Any:
    """Load a model for a caller that wraps its modules first, and then applies the plan to the wrappers."""
    return BlockSource(load_config(name), parse_dtype(str(dtype)) if dtype else None, mapped=True).load_all()
