"""Writing an export, and opening either an export or a checkpoint as the runtime's weights."""

import json
import logging
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from relufy.cache import checksum
from relufy.errors import UserError
from relufy.formats.assembly import assemble, assemble_groups
from relufy.formats.groups import (
    OUTER,
    Group,
    all_groups,
    format_names,
    group_name,
    map_tensors,
    read_group,
    write_aligned_group,
)
from relufy.formats.manifest import Manifest
from relufy.formats.translate import check_runnable, describe, float_group
from relufy.formats.weights import Weights
from relufy.models.checkpoint.location import MANIFEST, is_export, read_json_object, repair_advice
from relufy.models.checkpoint.originals import without_paths
from relufy.models.checkpoint.portable import save_tokenizer
from relufy.models.cost import count_weights
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.models.metadata import Metadata
from relufy.models.predictors import load_predictors
from relufy.models.tokenizer.loading import has_tokenizer, load_tokenizer
from relufy.progress import Progress, silent

# Given a file's path and a function that writes it, makes sure that the file exists.
EnsureFile = Callable[[Path, Callable[[Path], None]], object]
log = logging.getLogger(__name__)


def write_export(
    folder: Path,
    manifest: Manifest,
    make_group: Callable[[int | None], Group],
    tokenizer: Any,
    progress: Progress = silent,
    ensure: EnsureFile = lambda path, write: write(path),
) -> None:
    """Write the groups one at a time. A job that can resume passes an `ensure` which skips finished files."""
    groups, formats = all_groups(manifest.config.layers), {}

    def write(layer: int | None, path: Path) -> None:
        write_aligned_group(path, make_group(layer))

    for done, layer in enumerate(groups):
        progress("Exporting", done, len(groups))
        ensure(_file(folder, group_name(layer)), partial(write, layer))
        formats[group_name(layer)] = format_names(read_export_group(folder, layer))
    if tokenizer is not None:
        save_tokenizer(tokenizer, folder)
    stored = replace(manifest, formats=formats, history=without_paths(manifest.history)).to_json()
    stored["checksums"] = _checksums(folder, manifest, stored)
    (folder / MANIFEST).write_text(json.dumps(stored, indent=1))
    progress("Exporting", len(groups), len(groups))


def read_export_group(folder: Path, layer: int | None) -> Group:
    """Map one group of an export that this release wrote."""
    return read_group(_file(folder, group_name(layer)))


def open_weights(name: str, device: torch.device, predictors: bool = True, max_kl: float | None = None) -> Weights:
    """An export is memory-mapped. A checkpoint is converted in memory, and keeps its dtype."""
    manifest = Manifest.read(Path(name) / MANIFEST) if is_export(name) else None
    if max_kl is not None:
        manifest = _at_level(name, manifest, max_kl)
    if manifest:
        folder = Path(name)
        weights = assemble(manifest, lambda group: map_tensors(_file(folder, group)), device, predictors)
        if manifest.checksums:
            _check_unchanged(folder, manifest)
        return weights

    # These import all of transformers, which an export does not need.
    from relufy.models.checkpoint.loading import load_config
    from relufy.models.checkpoint.source import BlockSource

    check_runnable(config := load_config(name))
    source = BlockSource(config, mapped=True)
    found = load_predictors(source)
    manifest = describe(source.model, load_tokenizer(name) if has_tokenizer(name) else None, found)
    layers = all_groups(source.config.layers)
    groups = {group_name(each): float_group(source, manifest, each, predictors=found) for each in layers}
    return assemble_groups(manifest, groups, device, predictors)


def metadata_of(name: str) -> Metadata:
    if is_export(name):
        manifest = Manifest.read(Path(name) / MANIFEST)
        size = sum(file.stat().st_size for file in Path(name).glob("*.safetensors"))
        # If the embeddings are missing, `open_weights` says so.
        embedding = map_tensors(_file(Path(name), OUTER)).get("embedding", torch.empty(0))
        return Metadata(name, manifest.config, manifest.history, embedding.dtype, size)

    from relufy.models.checkpoint.loading import load_config

    config = load_config(name)
    dtype = config.dtype or torch.float32
    return Metadata(name, family_of(config).config, history_of(config), dtype, count_weights(config) * dtype.itemsize)


def _at_level(name: str, manifest: Manifest | None, max_kl: float) -> Manifest:
    if not (manifest and manifest.levels):
        raise UserError(f"--max-kl picks a quality level, and {name} has none. `relufy optimize` makes them.")
    manifest = manifest.within_kl(max_kl)
    if (kl := manifest.levels[0].kl) > max_kl:
        log.warning(f"{name} has no level within a KL of {max_kl}, so it runs at its most accurate one, {kl:.3g}.")
    return manifest


def _checksums(folder: Path, manifest: Manifest, stored: dict[str, Any]) -> dict[str, int]:
    """The manifest's checksum is of its `stored` values, so that an editor's line endings and spaces do not count."""
    values = json.dumps(stored | {"checksums": None}, sort_keys=True)
    files = [_file(folder, group_name(each)) for each in all_groups(manifest.config.layers)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        sums = pool.map(checksum, files)
    return {MANIFEST: zlib.crc32(values.encode())} | {file.name: crc for file, crc in zip(files, sums, strict=True)}


def _check_unchanged(folder: Path, manifest: Manifest) -> None:
    advice = "Copy it again, or export the model again."
    for file, found in _checksums(folder, manifest, read_json_object(folder / MANIFEST)).items():
        if manifest.checksums.get(file) != found:
            raise UserError(f"{folder / file} has been altered or damaged. {repair_advice(folder / file, advice)}")


def _file(folder: Path, group: str) -> Path:
    return folder / f"{group}.safetensors"
