"""train-predictors: write a checkpoint again, with its neurons' firing rates and the predictors that pay."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from relufy.calibration.predictors.cutoffs import Verdict
from relufy.calibration.predictors.evidence import gather, tokens_to_read
from relufy.calibration.predictors.fitting import Aim, fit_layer
from relufy.data.corpus import Corpus
from relufy.data.windows import count_tokens
from relufy.errors import UserError
from relufy.formats.packing import WEIGHT_BYTES
from relufy.formats.storage import metadata_of
from relufy.formats.translate import check_runnable
from relufy.hardware import Compute
from relufy.models.checkpoint.loading import load_config, load_model, save_checkpoint
from relufy.models.families.table import family_of
from relufy.models.history import PREDICTORS_STEP, history_of
from relufy.models.predictors import FIRING, HEADS, NEURONS, LayerPredictors, save_predictors
from relufy.progress import Progress, silent
from relufy.recipes.destination import open_destination


def train_predictors(
    name: str,
    out: Path,
    *,
    recall: float,
    weights: str,
    heads: bool,
    look_ahead: bool,
    data: Sequence[str],
    text_column: str | None,
    tokens: int,
    seq_len: int | None,
    seed: int,
    compute: Compute,
    overwrite: bool,
    progress: Progress = silent,
) -> dict[str, Any]:
    config = load_config(name)
    family, history = family_of(config), history_of(config)
    check_runnable(config)
    if not history.plan.stage:
        raise UserError(
            f"Predictors tell which neurons a ReLU will silence, and {name} has none. "
            f"Run `relufy convert` on {history.original} first, without --activation threshold."
        )
    aim, found, layers = Aim(recall, WEIGHT_BYTES[weights], look_ahead), list[LayerPredictors](), []
    with open_destination(out, name, data, overwrite) as output:
        corpus = Corpus(metadata_of(name), data, text_column, seq_len)
        windows = corpus.read("train", tokens_to_read(tokens), seed, compute, progress)
        model = load_model(name)
        progress("Fitting predictors", 0, family.config.layers)
        for evidence in gather(model, windows, compute, heads, look_ahead):
            layer, verdicts = fit_layer(family, evidence, aim)
            found.append(layer)
            active = layer.tensors[FIRING].sum().item() / family.config.intermediate_size
            layers.append(_figures(layer, NEURONS, verdicts) | {"active": active})
            if heads:
                layers[-1][HEADS] = _figures(layer, HEADS, verdicts)
            progress("Fitting predictors", len(found), family.config.layers)
        step = {"step": PREDICTORS_STEP, "tokens": count_tokens(windows), "recall": recall}
        with output.staged(replace=True) as folder:
            save_checkpoint(folder, model, history.then(step), corpus.tokenizer)
            save_predictors(folder, model, found)
    size = sum(layer.size(kind) for layer in found for kind in layer.forms)
    return {"out": str(out), "tokens": count_tokens(windows), "size": size, "layers": layers, "data": corpus.report()}


def _figures(layer: LayerPredictors, kind: str, verdicts: dict[str, Verdict]) -> dict[str, Any]:
    """Without a predictor, every unit is computed."""
    verdict, form = verdicts.get(kind, Verdict(1.0, 1.0, 1.0, 1.0)), layer.forms.get(kind)
    recalls = {"recall": verdict.recall, "firing_recall": verdict.firing_recall}
    return recalls | {"predicted_active": verdict.chosen, "size": layer.size(kind), "rank": form and form.rank}
