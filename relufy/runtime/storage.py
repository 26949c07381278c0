"""Writing an export, and opening either an export or a checkpoint as the runtime's weights."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from relufy.errors import UserError
from relufy.models.location import MANIFEST, is_export, open_tensors
from relufy.models.tokenizer import has_tokenizer, load_tokenizer
from relufy.progress import Progress
from relufy.runtime.manifest import Manifest
from relufy.runtime.translate import check_runnable, describe, group_tensors
from relufy.runtime.weights import OUTER, Tensors, Weights, assemble, layer_group

CACHE_LINE = 64


def write_export(folder: Path, model: Any, tokenizer: Any, dtype: torch.dtype, progress: Progress) -> None:
    manifest = describe(model, tokenizer)
    groups = [OUTER, *map(layer_group, range(manifest.shape.layers))]
    for done, group in enumerate(groups, 1):
        tensors = group_tensors(model, manifest, group, dtype)
        for name, tensor in tensors.items():
            if not all(extreme.isfinite() for extreme in tensor.aminmax()):
                raise UserError(f"'{name}' of {group} is not finite in {dtype}. If it overflows, use --weights bf16.")
        _write_aligned(folder / f"{group}.safetensors", tensors)
        progress("Exporting", done, len(groups))
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    (folder / MANIFEST).write_text(json.dumps(manifest.to_json(), indent=1))


def _write_aligned(path: Path, tensors: Tensors) -> None:
    """Pad the header with spaces, as the format allows, so that rows start on cache lines once mapped."""
    content = memoryview(save(tensors))
    header = int.from_bytes(content[:8], "little")
    padding = -(8 + header) % CACHE_LINE
    with path.open("wb") as file:
        file.writelines(
            [(header + padding).to_bytes(8, "little"), content[8 : 8 + header], b" " * padding, content[8 + header :]]
        )


def open_weights(name: str, device: torch.device) -> Weights:
    """An export is mapped. A checkpoint is laid out in memory, in the dtype that it is stored in."""
    if is_export(name):
        return assemble(Manifest.read(Path(name) / MANIFEST), lambda group: _map(Path(name), group), device)

    from relufy.models.checkpoint import load_config, load_model  # imports all of transformers; exports do without

    check_runnable(load_config(name))
    model = load_model(name)
    manifest = describe(model, load_tokenizer(name) if has_tokenizer(name) else None)
    return assemble(manifest, lambda group: group_tensors(model, manifest, group, model.dtype), device)


def stored_dtype(folder: Path) -> torch.dtype:
    return _map(folder, OUTER).get("embedding", torch.empty(0)).dtype  # `assemble` reports it, if it is missing


def _map(folder: Path, group: str) -> Tensors:
    with open_tensors(folder / f"{group}.safetensors") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
