"""export --format powerinfer: a GGUF file with predictors of PowerInfer's own form, and the firing counts."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from relufy.calibration.predictors.evidence import gather, tokens_to_read
from relufy.calibration.predictors.powerinfer import fit_predictor
from relufy.data.corpus import Corpus
from relufy.data.windows import count_tokens
from relufy.errors import UserError
from relufy.formats.assembly import OUTER, layer_group
from relufy.formats.powerinfer.tensors import architecture_of, check_biases, layer_tensors, outer_tensors
from relufy.formats.powerinfer.writer import describe_model, write_tensors
from relufy.formats.storage import metadata_of
from relufy.formats.translate import check_runnable, describe, group_tensors
from relufy.hardware import Compute
from relufy.models.checkpoint.loading import load_config, load_model
from relufy.models.families.table import family_of
from relufy.models.predictors import NEURONS
from relufy.models.tokenizer.loading import load_tokenizer
from relufy.progress import Progress, silent
from relufy.recipes.destination import open_destination

FILE = "model.powerinfer.gguf"

RECALL = 0.998  # under that of train-predictors, since these are of low rank and choose many more


def export_powerinfer(
    name: str,
    out: Path,
    *,
    weights: str,
    overwrite: bool,
    data: Sequence[str],
    text_column: str | None,
    tokens: int,
    seq_len: int | None,
    seed: int,
    compute: Compute,
    progress: Progress = silent,
) -> dict[str, Any]:
    config = load_config(name)
    check_runnable(config)
    architecture, family = architecture_of(config), family_of(config)
    if weights in ("int8", "int4"):
        raise UserError(f"--format powerinfer writes fp16, not {weights}. PowerInfer's `quantize` makes Q4_0 of that.")

    def tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
        manifest, blocks = describe(model, None), family.blocks_of(model)
        yield from outer_tensors(group_tensors(model, manifest, OUTER, model.dtype), family).items()
        (folder / "activation").mkdir()
        for index, layer in enumerate(gather(model, windows, compute)):
            evidence = layer.kinds[NEURONS]
            found = layer_tensors(group_tensors(model, manifest, layer_group(index), model.dtype), family)
            *pair, verdict = fit_predictor(family, family.norm(blocks[index], "up"), evidence, RECALL)
            found["fc1.weight"], found["fc2.weight"] = pair
            yield from ((f"blk.{index}.{key}", tensor) for key, tensor in found.items())
            counts = (evidence.firing() * evidence.tokens).round().to("cpu", torch.int32)
            torch.save(counts, folder / f"activation/activation_{index}.pt")
            layers.append({"recall": verdict.recall, "predicted_active": verdict.chosen})
            progress("Exporting", index + 1, len(blocks))

    layers: list[dict[str, float]] = []
    with open_destination(out, name, data, overwrite) as output:
        corpus, model = Corpus(metadata_of(name), data, text_column, seq_len), load_model(name)
        check_biases(model, architecture)
        with output.staged(replace=True) as folder:
            writer = describe_model(folder / FILE, architecture, config, load_tokenizer(name))
            windows = corpus.read("train", tokens_to_read(tokens), seed, compute, progress)
            write_tensors(writer, tensors(folder))
        size = sum((out / file).stat().st_size for file in output.written)
    found = {"tokens": count_tokens(windows), "file": str(out / FILE), "layers": layers, "data": corpus.report()}
    return {"out": str(out), "weights": "fp16", "bytes": size} | found
