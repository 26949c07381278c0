"""Loading and saving checkpoints: ordinary Hugging Face folders with a `relufy` block in config.json."""

import json
import logging
import os
import re
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, GenerationConfig
from transformers.activations import ACT2FN

from relufy.errors import NotFinite, UserError, check_integer, first_line
from relufy.hardware import parse_device, parse_dtype
from relufy.models.biases import load_biases
from relufy.models.checkpoint.adapter import merge_adapter, without_adapter
from relufy.models.checkpoint.card import model_card
from relufy.models.checkpoint.location import (
    adapter_path,
    base_of,
    config_path,
    open_tensors,
    read_json_object,
    weight_files,
)
from relufy.models.checkpoint.multimodal import text_config, text_model
from relufy.models.checkpoint.originals import without_paths
from relufy.models.checkpoint.portable import save_config, save_tokenizer
from relufy.models.families.public import PUBLIC, as_llama
from relufy.models.families.table import FAMILIES, MULTIMODAL, family_of
from relufy.models.fused import part_fused, rejoined
from relufy.models.history import History, history_of
from relufy.models.surgery import apply_plan
from relufy.output import CARD

MOST_LAYERS = 4096
# transformers patches its own classes while it loads, so two loads at once can leave weights untied for good.
_LOADING = threading.Lock()
# Older files hold these buffers, which the model computes from its config.
_OLD_BUFFERS = re.compile(
    r"\.(inv_freq|position_ids|masked_bias|causal_mask|cos_cached|sin_cached|(attn|attention)\.bias)$"
)


def load_config(name: str) -> Any:
    """Read a model's config, and refuse what relufy cannot convert before any weights are fetched."""
    path = config_path(name)
    stored = read_json_object(path)
    if stored.get("quantization_config"):
        raise UserError(f"{name} is already quantised (its config has quantization_config). Give its original.")
    _check_family(name, kind := str(stored.get("model_type")), [*FAMILIES, *MULTIMODAL, *PUBLIC])
    try:
        json.dumps(stored, allow_nan=False)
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
        config.name_or_path, sizes = name, family_of(config).config
    except UserError:
        raise
    except Exception as error:  # validation errors share no narrower base
        raise UserError(f"transformers cannot read {path}: {' '.join(str(error).split())}") from error
    for size in ("hidden_size", "intermediate_size", "heads", "kv_heads", "head_size", "vocab", "context"):
        check_integer(f"The size '{size}' in {path}", getattr(sizes, size), 1)
    if (pad := getattr(config, "pad_token_id", None)) and pad >= sizes.vocab:
        raise UserError(
            f"{path} has pad_token_id {pad}, past the model's {sizes.vocab} embeddings. Resize them, or set it to null."
        )
    vars(config).pop("auto_map", None)  # it names remote code, which relufy neither runs nor copies
    if (activation := history_of(config).activation) not in ACT2FN:
        raise UserError(f"{path} names the unknown activation '{activation}'.")
    return config


def _check_family(name: str, kind: str, known: list[str]) -> None:
    if kind not in known:
        raise UserError(f"{name} is of the unknown family '{kind}'. Known: {', '.join(sorted(known))}.")


def load_model(path: str | os.PathLike[str], *, dtype: str | torch.dtype | None = None, device: str = "cpu") -> Any:
    """The transformers model at `path` (a folder or a hub id) with its plan applied, by default in its stored dtype."""
    target = parse_device(device)
    model = load_without_plan(os.fspath(path), dtype)
    apply_plan(model, history_of(model.config).plan)
    return model.to(target)


def load_without_plan(name: str, dtype: str | torch.dtype | None = None) -> Any:
    """For a caller that wraps modules first, and then applies the plan to the wrappers."""
    config = load_config(name)
    family, history = family_of(config), history_of(config)
    setattr(config, family.activation_key, history.activation)
    with _LOADING, _without_report():
        model, unused = _load_weights(base := base_of(name), config, parse_dtype(str(dtype)) if dtype else "auto")
    if adapter_path(name):
        model = merge_adapter(model, name)
    if model.config.model_type in MULTIMODAL:
        model = text_model(model, config)
    model.config.name_or_path = name
    part_fused(model)
    if history.plan.biased:
        unused -= load_biases(model, weight_files(config_path(name)))
    if unused:
        raise UserError(
            f"{base} has {len(unused)} tensors that its config does not ask for, so it would run as another model: "
            f"{', '.join(sorted(unused)[:4])}{', ...' * (len(unused) > 4)}. Correct config.json, or remove them."
        )
    check_finite(model.named_parameters(), name)
    if history.steps or history.needs_relufy:
        history.guard(model.config)  # so that a copy made with save_pretrained is guarded too
    return model


@contextmanager
def _without_report() -> Iterator[None]:
    """transformers' table of tensors that do not fit would list our biases. Any other is refused here by name."""
    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(unless_report := lambda record: "LOAD REPORT" not in record.getMessage())
    try:
        yield
    finally:
        logger.removeFilter(unless_report)


def check_finite(weights: Iterable[tuple[str, torch.Tensor]], owner: str) -> None:
    for name, weight in weights:
        if weight.numel() and not torch.stack(weight.detach().aminmax()).isfinite().all():
            raise NotFinite(f"The weight {name} of {owner}")


def _load_weights(name: str, config: Any, dtype: str | torch.dtype) -> tuple[Any, set[str]]:
    """Return the model without any adapter, and the names of the tensors that are left over."""
    # transformers passes over one that it cannot read.
    if has_generation := os.path.exists(generation := Path(name) / "generation_config.json"):
        read_json_object(generation)
    kind, capped = read_json_object(config_path(name)).get("model_type"), family_of(config).config.score_cap
    if kind in MULTIMODAL:  # It is loaded whole, since its files and any adapter have the whole model's names.
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if kind in MULTIMODAL else MODEL_FOR_CAUSAL_LM_MAPPING
    try:
        model, report = classes[type(config)].from_pretrained(
            **without_adapter(name),
            config=config,
            dtype=dtype,
            # torch's fused attention has no cap.
            attn_implementation="eager" if capped else None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except Exception as error:  # A damaged file raises whatever torch, pickle or zipfile meets first.
        if isinstance(error, PermissionError | UserError):
            raise
        for file in weight_files(config_path(name)):
            _check_opens(file)
        raise UserError(f"Cannot load the weights of {name}: {first_line(error)}") from error
    if has_generation and adapter_path(name):  # transformers was given the weights alone.
        model.generation_config = GenerationConfig.from_pretrained(name)
    # transformers fills these with random numbers and carries on.
    if faulty := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise UserError(f"{len(faulty)} weights of {name} are missing or do not fit its config, first {faulty[0]}.")
    unused = {key for key in report["unexpected_keys"] if not _OLD_BUFFERS.search(key)}
    if kind in PUBLIC:  # Their own predictors only save time.
        unused = {key for key in unused if ".predictor." not in key}
    return model, unused


def _check_opens(file: Path) -> None:
    if file.suffix == ".safetensors":
        open_tensors(file)
        return
    try:
        torch.load(file, map_location="meta", weights_only=True)
    except Exception as error:  # It comes from torch, pickle or zipfile.
        raise UserError(f"{file} is missing, cut off or damaged. Copy or download it again.") from error


def save_checkpoint(
    folder: Path, model: Any, history: History, tokenizer: Any, weights: dict[str, torch.Tensor] | None = None
) -> None:
    """Write `model`, or `weights` in its shape."""
    check_finite(weights.items() if weights else model.named_parameters(), "the result")
    history = without_paths(history)
    history.write_to(model.config)
    # Many published generation configs set a temperature without do_sample, which load but refuse to save.
    generation, model.generation_config = model.generation_config, type(model.generation_config)()
    if family_of(model.config).mixture:
        # Experts would keep the layout of the files that they came from. transformers 4 reads only the default one.
        model._weight_conversions = None
    model.save_pretrained(folder, state_dict=weights and rejoined(model, weights))
    model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
    if weights:
        model.config.dtype = next(iter(weights.values())).dtype
    save_config(model.config, folder)
    (folder / CARD).write_text(model_card(history), "utf-8", errors="replace")
    if tokenizer is not None:
        save_tokenizer(tokenizer, folder)
    for file in folder.glob("*.safetensors"):  # the library makes them readable by their owner alone
        shutil.copymode(folder / "config.json", file)
