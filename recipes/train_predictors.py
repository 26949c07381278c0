"""train-predictors: write a checkpoint again, with its neurons' firing rates and the predictors that save bytes."""

from functools import partial
from pathlib import Path
from typing import Any

from relufy.calibration.pipeline.writer import write_checkpoint
from relufy.calibration.predictors.cutoffs import Metrics
from relufy.calibration.predictors.fitting import Target, fit_layer, read_layer
from relufy.calibration.predictors.statistics import fit_blocks, tokens_to_read
from relufy.data.windows import count_tokens
from relufy.errors import UserError
from relufy.formats.translate import check_runnable
from relufy.formats.weight_formats import WEIGHT_BYTES
from relufy.hardware import Compute
from relufy.models.checkpoint.loading import load_config
from relufy.models.checkpoint.originals import public_sources
from relufy.models.families.table import family_of
from relufy.models.history import PREDICTORS_STEP, history_of
from relufy.models.predictors import FIRING, HEADS, NEURONS, LayerPredictors, save_predictors
from relufy.models.spec import MlpSpec
from relufy.progress import Progress, silent
from relufy.recipes.job import open_job
from relufy.text_options import TextOptions


def train_predictors(
    name: str,
    out: Path,
    *,
    recall: float,
    weights: str,
    heads: bool,
    look_ahead: bool,
    text: TextOptions,
    compute: Compute,
    overwrite: bool,
    progress: Progress = silent,
) -> dict[str, Any]:
    check_runnable(config := load_config(name))
    if not (history := history_of(config)).plan.stage:
        raise UserError(
            f"Predictors tell which neurons a ReLU will silence, and {name} has none. "
            f"Run `relufy convert` on {history.original} first, without --activation threshold."
        )
    if history.plan.has_thresholds:  # A predicted matrix is stored as [out, in], and so could not apply them.
        raise UserError(f"{name} has thresholds beside its ReLU, and predictors cannot be combined with those.")
    if not family_of(config).config.has_all_sites:
        raise UserError(f"Each layer of {name} has only a mixer or only an MLP, and predictors need both.")
    if heads and not family_of(config).config.has_plain_attention:
        raise UserError("--heads does not work with recurrent layers, or with Gemma 4's attention. Leave it out.")
    target = Target(recall, WEIGHT_BYTES[weights], look_ahead)
    with open_job(name, out, text, overwrite, compute, progress, PREDICTORS_STEP, repr(target), heads) as job:
        windows = job.corpus.read("train", tokens_to_read(text.tokens), text.seed, compute, progress)
        fitted = list(map(read_layer, fit_blocks(job.pipeline, windows, partial(fit_layer, target), heads, look_ahead)))
        step = {
            "step": PREDICTORS_STEP,
            "tokens": count_tokens(windows),
            "recall": recall,
            "sources": public_sources(text.data),
        }
        with job.output.staged(replace=True) as folder:
            write_checkpoint(job.pipeline, folder, history.then(step), job.corpus.tokenizer)
            save_predictors(folder, job.pipeline.source, [layer for layer, _ in fitted])
        mlps = job.pipeline.source.config.mlps
        layers = [_layer_figures(*each, mlp, heads) for each, mlp in zip(fitted, mlps, strict=True)]
        size = sum(layer.size(kind) for layer, _ in fitted for kind in layer.forms)
        del fitted  # Windows deletes no cached file that is still mapped.
    return {"out": str(out), "tokens": step["tokens"], "size": size, "layers": layers, "data": job.corpus.report()}


def _layer_figures(layer: LayerPredictors, metrics: dict[str, Metrics], mlp: MlpSpec, heads: bool) -> dict[str, Any]:
    found = _figures(layer, NEURONS, metrics) | {"active": layer.tensors[FIRING].sum().item() / mlp.intermediate_size}
    return found | ({HEADS: _figures(layer, HEADS, metrics)} if heads else {})


def _figures(layer: LayerPredictors, kind: str, metrics: dict[str, Metrics]) -> dict[str, Any]:
    """Without a predictor, every unit is computed."""
    found, form = metrics.get(kind, Metrics(1.0, 1.0, 1.0, 1.0)), layer.forms.get(kind)
    recalls = {"recall": found.recall, "firing_recall": found.firing_recall}
    return recalls | {"predicted_active": found.chosen, "size": layer.size(kind), "rank": form and form.rank}
