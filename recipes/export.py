"""export: lay a checkpoint out for the runtime, a layer at a time, in 16, 8 or 4 bits."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from relufy.errors import UserError
from relufy.formats.assembly import Tensors, group_names
from relufy.formats.manifest import Manifest
from relufy.formats.packing import WEIGHT_BYTES
from relufy.formats.storage import metadata_of, write_export
from relufy.formats.translate import check_runnable, describe, group_tensors
from relufy.hardware import Compute, parse_dtype
from relufy.models.checkpoint.loading import load_config, load_model
from relufy.models.families.family import ModelConfig
from relufy.models.families.table import family_of
from relufy.models.predictors import LayerPredictors, load_predictors
from relufy.models.tokenizer.loading import has_tokenizer, load_tokenizer
from relufy.progress import Progress, silent
from relufy.recipes.destination import open_destination

log = logging.getLogger(__name__)

Groups = Iterator[tuple[str, Tensors]]
_LARGEST_PACKED = 100 * torch.finfo(torch.float16).max  # scales are fp16, and codebook entries reach past 100


def export(
    name: str,
    out: Path,
    *,
    weights: str,
    overwrite: bool,
    data: Sequence[str] = ("self",),
    text_column: str | None = None,
    tokens: int = 16_000,
    seq_len: int | None = None,
    seed: int = 0,
    compute: Compute | None = None,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Only int4 reads the data."""
    check_runnable(load_config(name))
    compute, windows, read = compute or Compute.choose(), [], None
    with open_destination(out, name, data, overwrite) as output:
        if weights == "int4":
            from relufy.data.corpus import Corpus, check_calibration  # The other formats need no data libraries.

            corpus = Corpus(metadata_of(name), data, text_column, seq_len)
            windows, read = corpus.read("train", tokens, seed, compute, progress), corpus.report()
            check_calibration(sum(map(len, windows)), "int4")
        elif list(data) != ["self"]:
            log.warning(f"--data is not read, since only int4 is rounded to suit a text, and this is {weights}.")
        model, tokenizer = load_model(name), load_tokenizer(name) if has_tokenizer(name) else None
        if tokenizer is None:
            log.warning(f"{name} has no tokenizer, so its export will take token ids alone.")
        predictors = _paying(load_predictors(name, model), weights, family_of(model.config).config)
        manifest, packed = describe(model, tokenizer, predictors), weights in ("int8", "int4")
        if packed:
            groups = packed_groups(model, manifest, predictors, windows, compute, progress)
        else:
            groups = _laid_out(model, manifest, predictors, parse_dtype(weights), progress)
        with output.staged(replace=True) as folder:
            write_export(folder, manifest, groups, tokenizer)
        size = sum((out / file).stat().st_size for file in output.written)
    found = {"tokens": sum(map(len, windows)), "predictors": sum(len(layer.forms) for layer in predictors)}
    found["chat"] = bool(tokenizer is not None and tokenizer.chat_template)
    return {"out": str(out), "weights": weights, "bytes": size, "data": read} | found


def _paying(predictors: list[LayerPredictors], weights: str, config: ModelConfig) -> list[LayerPredictors]:
    kept = [layer.paying(WEIGHT_BYTES[weights], config) for layer in predictors]
    if dropped := sum(len(old.forms) - len(new.forms) for old, new in zip(predictors, kept, strict=True)):
        log.warning(
            f"Left out {dropped} predictors, which cost more than they save beside {weights} weights. "
            f"`relufy train-predictors --weights {weights}` may find smaller ones that pay."
        )
    return kept


def _laid_out(
    model: Any, manifest: Manifest, predictors: list[LayerPredictors], dtype: torch.dtype | None, progress: Progress
) -> Groups:
    """Without a `dtype`, the tensors are for packing."""
    groups, largest = group_names(manifest), torch.inf if dtype else _LARGEST_PACKED
    for done, group in enumerate(groups):
        progress("Exporting", done, len(groups))
        tensors = group_tensors(model, manifest, group, dtype or model.dtype, predictors)
        for name, tensor in tensors.items():
            if not all(abs(extreme.item()) < largest for extreme in tensor.aminmax()):
                raise UserError(
                    f"'{name}' of {group} is not finite in this format. If it overflows, use --weights bf16."
                )
        yield group, tensors
    progress("Exporting", len(groups), len(groups))


def packed_groups(
    model: Any,
    manifest: Manifest,
    predictors: list[LayerPredictors],
    windows: list[torch.Tensor],
    compute: Compute,
    progress: Progress,
) -> Groups:
    """With text, most of the blocks get 4 bits. The embeddings and the head always keep 8."""
    from relufy.calibration.quantization.gptq import in_int4, in_int8
    from relufy.calibration.quantization.hessians import layer_hessians

    groups = _laid_out(model, manifest, predictors, None, progress)
    by_layer, orders = layer_hessians(model, windows, compute), (layer.order(manifest.config) for layer in predictors)
    for layouts, (group, tensors) in zip([None, *manifest.layouts], groups, strict=True):
        if not (layouts and windows):
            yield group, in_int8(tensors, layouts)
            continue
        hessians = next(by_layer)
        if (order := next(orders, None)) is not None:
            order = order.to(compute.device)
            hessians["down"] = hessians["down"]._replace(sums=hessians["down"].sums[:, order][:, :, order])
        yield group, in_int4(tensors, layouts, hessians)
