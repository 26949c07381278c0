"""Writing a checkpoint or an export one block at a time, through the step cache."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from relufy.calibration.pipeline.step_cache import Result
from relufy.calibration.pipeline.sweeps import Pipeline
from relufy.formats.groups import Group
from relufy.formats.manifest import Manifest
from relufy.formats.storage import write_export
from relufy.models.checkpoint.writer import block_file_tensors, outer_file_tensors, save_checkpoint
from relufy.models.history import History


def write_checkpoint(
    pipeline: Pipeline, folder: Path, history: History, tokenizer: Any, blocks: Sequence[Result] = ()
) -> None:
    """`blocks` has each layer's `block_file_tensors`, if they differ from the source's."""
    source, cache = pipeline.source, pipeline.cache

    def unchanged(layer: int) -> Result:
        return cache.get(f"block-{layer}", lambda: block_file_tensors(source, source.stored_block(layer)))

    tensors = outer_file_tensors(source)
    for block in blocks or map(unchanged, range(source.config.layers)):
        tensors |= block
    save_checkpoint(folder, source.model, history, tokenizer, tensors)


def cached_export(
    pipeline: Pipeline, name: str, manifest: Manifest, make_group: Callable[[int | None], Group], tokenizer: Any
) -> Path:
    """Write an export in the cache, and return its folder. Groups that are already there are not made again."""
    cache = pipeline.cache.within(name)
    for file in cache.folder.glob("*"):  # The tokenizer's files are not part of the key, so they are written again.
        if file.suffix != ".safetensors":
            cache.discard(file.name)
    write_export(cache.folder, manifest, make_group, tokenizer, pipeline.progress, cache.ensure_file)
    return cache.folder
