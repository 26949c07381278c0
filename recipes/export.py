"""export: write a checkpoint in the runtime's format, one layer at a time, in 16, 8 or 4 bits."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from relufy.calibration.pipeline.sweeps import text_key
from relufy.calibration.pipeline.writer import cached_export
from relufy.formats.groups import Group, rest_in_int8
from relufy.formats.translate import check_runnable, describe, float_group
from relufy.formats.weight_formats import FLOATS, WEIGHT_BYTES
from relufy.hardware import Compute
from relufy.models.checkpoint.card import describe_data, write_export_card
from relufy.models.checkpoint.loading import load_config
from relufy.models.checkpoint.originals import public_sources
from relufy.models.checkpoint.source import BlockSource
from relufy.models.predictors import LayerPredictors, load_predictors, predictors_checksum
from relufy.models.tokenizer.loading import has_chat_template, has_tokenizer, load_tokenizer
from relufy.progress import Progress, silent
from relufy.recipes.job import open_job
from relufy.text_options import TextOptions

log = logging.getLogger(__name__)


def export(
    name: str,
    out: Path,
    *,
    weights: str,
    overwrite: bool,
    text: TextOptions,
    compute: Compute,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Only int4 reads the data. Its embeddings and LM head are in int8."""
    check_runnable(load_config(name))
    windows, read = [], None
    with open_job(name, out, text, overwrite, compute, progress, "export", weights) as job:
        if weights == "int4":
            from relufy.calibration.quantization.blocks import quantize_blocks  # Only this needs Numba.
            from relufy.data.corpus import check_calibration

            windows, read = job.corpus.read("train", text.tokens, text.seed, compute, progress), job.corpus.report()
            check_calibration(sum(map(len, windows)), "int4")
        elif not text.sampled:
            log.warning(f"--data is not read, since only int4 is calibrated, and this is {weights}.")
        source, tokenizer = job.pipeline.source, load_tokenizer(name) if has_tokenizer(name) else None
        if tokenizer is None:
            log.warning(f"{name} has no tokenizer, so its export will take token ids alone.")
        predictors = _worthwhile_predictors(source, weights)
        pipeline = replace(job.pipeline, cache=job.cache.within(str(predictors_checksum(predictors))))
        manifest = describe(source.model, tokenizer, predictors)
        int4 = quantize_blocks(pipeline, manifest, windows, predictors) if windows else None

        def make_group(layer: int | None) -> Group:
            if int4 and layer is not None:
                return int4.result(layer)
            floats = float_group(source, manifest, layer, FLOATS.get(weights), predictors)
            return floats if weights in FLOATS else rest_in_int8(floats)

        folder = cached_export(pipeline, f"export-{text_key(windows)}", manifest, make_group, tokenizer)
        calibration = f" Calibration data: {describe_data(public_sources(text.data))}." * bool(windows)
        details = [f"This export has {weights} weights, and its own quality was not measured.{calibration}"]
        write_export_card(folder, name, manifest.history, details, has_chat_template(tokenizer))
        job.output.publish(folder)
    return {
        "out": str(out),
        "weights": weights,
        "bytes": job.bytes_written(),
        "data": read,
        "tokens": sum(map(len, windows)),
        "predictors": sum(len(layer.forms) for layer in predictors),
        "chat": has_chat_template(tokenizer),
    }


def _worthwhile_predictors(source: BlockSource, weights: str) -> list[LayerPredictors]:
    stored = load_predictors(source)
    kept = [
        layer.worthwhile(WEIGHT_BYTES[weights], mlp) for layer, mlp in zip(stored, source.config.mlps, strict=False)
    ]
    if dropped := sum(len(old.forms) - len(new.forms) for old, new in zip(stored, kept, strict=True)):
        log.warning(
            f"Left out {dropped} predictors, which cost more than they save with {weights} weights. "
            f"`relufy train-predictors --weights {weights}` may find smaller ones that are worthwhile."
        )
    return kept
