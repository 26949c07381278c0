"""Writing an export, and opening either an export or a checkpoint as the runtime's weights."""

import json
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from relufy.cache import checksum
from relufy.errors import UserError
from relufy.formats.assembly import OUTER, Tensors, assemble, group_names
from relufy.formats.manifest import Manifest
from relufy.formats.packing import FLOATS
from relufy.formats.translate import check_runnable, describe, group_tensors
from relufy.formats.weights import Weights
from relufy.models.checkpoint.location import MANIFEST, is_export, open_tensors, read_json_object
from relufy.models.checkpoint.originals import without_paths
from relufy.models.checkpoint.portable import save_tokenizer
from relufy.models.cost import count_weights
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.models.metadata import Metadata
from relufy.models.predictors import load_predictors
from relufy.models.tokenizer.loading import has_tokenizer, load_tokenizer

CACHE_LINE = 64


def write_export(folder: Path, manifest: Manifest, groups: Iterable[tuple[str, Tensors]], tokenizer: Any) -> None:
    for group, tensors in groups:
        _write_aligned(_file(folder, group), tensors)
    if tokenizer is not None:
        save_tokenizer(tokenizer, folder)
    manifest = _with_formats(folder, replace(manifest, formats={}))
    stored = replace(manifest, history=without_paths(manifest.history)).to_json()
    stored["checksums"] = _checksums(folder, manifest, stored)
    (folder / MANIFEST).write_text(json.dumps(stored, indent=1))


def _write_aligned(path: Path, tensors: Tensors) -> None:
    """Pad the header with spaces, as the format allows, so that the largest matrix starts on a cache line."""
    content = memoryview(save(tensors))
    header = int.from_bytes(content[:8], "little")
    spans = [each["data_offsets"] for each in json.loads(bytes(content[8 : 8 + header])).values()]
    start = max(spans, key=lambda span: span[1] - span[0])[0]
    padding = -(8 + header + start - start % 4) % CACHE_LINE  # The vectors before it must stay aligned too.
    with path.open("wb") as file:
        file.writelines(
            [(header + padding).to_bytes(8, "little"), content[8 : 8 + header], b" " * padding, content[8 + header :]]
        )


def open_weights(name: str, device: torch.device, predictors: bool = True) -> Weights:
    """An export is mapped. A checkpoint is laid out in memory, in the dtype that it is stored in."""
    if is_export(name):
        manifest = Manifest.read(Path(name) / MANIFEST)
        weights = assemble(manifest, partial(map_group, Path(name)), device, predictors)
        if manifest.checksums:
            _check_unchanged(Path(name), manifest)
        return weights

    from relufy.models.checkpoint.loading import (  # imports all of transformers; exports do without
        load_config,
        load_model,
    )

    check_runnable(load_config(name))
    model = load_model(name)
    found = load_predictors(name, model)
    manifest = describe(model, load_tokenizer(name) if has_tokenizer(name) else None, found)
    return assemble(
        manifest, lambda group: group_tensors(model, manifest, group, model.dtype, found), device, predictors
    )


def metadata_of(name: str) -> Metadata:
    if is_export(name):
        manifest = Manifest.read(Path(name) / MANIFEST)
        size = sum(file.stat().st_size for file in Path(name).glob("*.safetensors"))
        embedding = _with_formats(Path(name), manifest).formats.get(OUTER, {}).get("embedding", "")
        return Metadata(name, manifest.config, manifest.history, FLOATS.get(embedding, torch.uint8), size)

    from relufy.models.checkpoint.loading import load_config

    config = load_config(name)
    dtype = config.dtype or torch.float32
    return Metadata(name, family_of(config).config, history_of(config), dtype, count_weights(config) * dtype.itemsize)


def _with_formats(folder: Path, manifest: Manifest) -> Manifest:
    return (
        manifest if manifest.formats else assemble(manifest, partial(map_group, folder), torch.device("cpu")).manifest
    )


def _checksums(folder: Path, manifest: Manifest, stored: dict[str, Any]) -> dict[str, int]:
    """The manifest's is of its `stored` values, so that an editor's line ends and spaces do not count."""
    values = json.dumps(stored | {"checksums": None}, sort_keys=True)
    files = [_file(folder, group) for group in group_names(manifest)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        sums = pool.map(checksum, files)
    return {MANIFEST: zlib.crc32(values.encode())} | {file.name: crc for file, crc in zip(files, sums, strict=True)}


def _check_unchanged(folder: Path, manifest: Manifest) -> None:
    for file, found in _checksums(folder, manifest, read_json_object(folder / MANIFEST)).items():
        if manifest.checksums.get(file) != found:
            raise UserError(f"{folder / file} has been altered or damaged. Copy it again, or export the model again.")


def _file(folder: Path, group: str) -> Path:
    return folder / f"{group}.safetensors"


def map_group(folder: Path, group: str) -> Tensors:
    with open_tensors(_file(folder, group)) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
