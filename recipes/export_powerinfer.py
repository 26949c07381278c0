"""export --format powerinfer: a GGUF file with predictors of PowerInfer's own form, and the firing counts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from relufy.calibration.predictors.powerinfer import fit_predictor
from relufy.calibration.predictors.statistics import fit_blocks, tokens_to_read
from relufy.data.windows import count_tokens
from relufy.errors import UserError
from relufy.formats.groups import flatten
from relufy.formats.powerinfer.tensors import architecture_of, check_biases, layer_tensors, outer_tensors
from relufy.formats.powerinfer.writer import describe_model, write_tensors
from relufy.formats.translate import check_runnable, describe, float_group
from relufy.hardware import Compute
from relufy.models.checkpoint.loading import load_config
from relufy.models.tokenizer.loading import load_tokenizer
from relufy.progress import Progress, silent
from relufy.recipes.job import open_job
from relufy.text_options import TextOptions

FILE = "model.powerinfer.gguf"


def export_powerinfer(
    name: str,
    out: Path,
    *,
    weights: str,
    overwrite: bool,
    text: TextOptions,
    compute: Compute,
    progress: Progress = silent,
) -> dict[str, Any]:
    check_runnable(config := load_config(name))
    architecture = architecture_of(config)
    if weights in ("int8", "int4"):
        raise UserError(f"--format powerinfer writes fp16, not {weights}. PowerInfer's `quantize` makes Q4_0 of that.")

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        manifest = describe(source.model, None)
        yield from outer_tensors(flatten(float_group(source, manifest, None)), source.family).items()
        for layer, result in enumerate(fitted):
            group = flatten(float_group(source, manifest, layer))
            found = layer_tensors(group, source.family) | {key: result[key] for key in ("fc1.weight", "fc2.weight")}
            yield from ((f"blk.{layer}.{key}", tensor) for key, tensor in found.items())

    with open_job(name, out, text, overwrite, compute, progress, "powerinfer") as job:
        corpus, source = job.corpus, job.pipeline.source
        check_biases(source.model, architecture)
        with job.output.staged(replace=True) as folder:
            writer = describe_model(folder / FILE, architecture, config, load_tokenizer(name))
            windows = corpus.read("train", tokens_to_read(text.tokens), text.seed, compute, progress)
            fitted = fit_blocks(job.pipeline, windows, fit_predictor)
            write_tensors(writer, tensors())
            (folder / "activation").mkdir()
            for layer in range(len(fitted)):
                torch.save(fitted[layer]["counts"].clone(), folder / f"activation/activation_{layer}.pt")
        layers = [each["metrics"] for each in fitted]
        fitted.clear()  # Windows deletes no cached file that is still mapped.
    found = {"tokens": count_tokens(windows), "file": str(out / FILE), "layers": layers}
    return {"out": str(out), "weights": "fp16", "bytes": job.bytes_written(), "data": corpus.report()} | found
