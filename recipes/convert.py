"""convert: run a calibration method on a model, save the result, and measure both on held-out text."""

import logging
from dataclasses import astuple, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch

from relufy.calibration.pipeline.measuring import perplexity_of, run_changed
from relufy.calibration.pipeline.method import Method, Options, Outcome
from relufy.calibration.pipeline.sweeps import Pipeline, text_key
from relufy.calibration.pipeline.writer import write_checkpoint
from relufy.convert_methods import METHODS
from relufy.data.domains import all_windows
from relufy.data.windows import count_tokens
from relufy.evaluation.sparsity import mean_by_site
from relufy.hardware import Compute
from relufy.models.checkpoint.loading import load_config, open_blocks
from relufy.models.checkpoint.originals import public_sources
from relufy.models.checkpoint.writer import save_description
from relufy.models.cost import blocks_skipped
from relufy.models.history import history_of
from relufy.models.plan import SQUARED
from relufy.models.predictors import warn_of_dropping
from relufy.progress import Progress, silent
from relufy.recipes.job import open_job
from relufy.text_options import TextOptions

MAX_PERPLEXITY_RATIO = 3  # Above this, the result is reported as not usable.
log = logging.getLogger(__name__)


class _Measurement(NamedTuple):
    perplexity: float
    sparsity: dict[str, float]
    blocks_skipped: float


def convert(
    name: str,
    out: Path,
    *,
    stage: int,
    activation: str | None,
    sparsity: float | None,
    norm_sparsity: float | None = None,
    max_kl: float | None = None,
    repair: bool,
    passes: int | None,
    bypass: bool | None = None,
    rotate: bool | None = None,
    text: TextOptions,
    compute: Compute,
    overwrite: bool,
    progress: Progress = silent,
) -> dict[str, Any]:
    history = history_of(config := load_config(name))
    activation = activation or history.plan.kind or "relu"
    options = Options(
        activation, stage, sparsity, norm_sparsity, max_kl, repair, passes, text.tokens, text.seed, bypass, rotate
    )
    method: Method = resolve_name(METHODS["relu" if activation == SQUARED else activation])(config, options)
    method.check()
    warn_of_dropping(name, history)
    with open_job(name, out, text, overwrite, compute, progress, "convert", astuple(options)) as job:
        calibration, by_domain = method.read_text(job.corpus, compute, progress)
        pipeline = replace(job.pipeline, cache=job.cache.within(text_key(calibration)))
        held_out = all_windows(by_domain)
        before = after = _measure(pipeline, "before", held_out)
        outcome = method.run(pipeline, calibration, by_domain)
        changed, outcome = outcome is not None, outcome or Outcome(history.plan, 0)
        step = {"step": "convert", "stage": outcome.plan.stage, "activation": activation}
        step |= {key: getattr(outcome, key) for key in ("sparsity", "norm_sparsity", "repaired", "bypass", "tokens")}
        step |= {"rotations": len(outcome.rotations), "max_kl": max_kl, "seed": text.seed}
        step["sources"] = public_sources(text.data) if outcome.tokens else []
        rotations = history.rotations or outcome.rotations
        history = replace(history, bypass=history.bypass or outcome.bypass, rotations=rotations)
        converted = history.then(step, outcome.plan) if changed else history
        with job.output.staged(replace=True) as folder:
            write_checkpoint(pipeline, folder, converted, job.corpus.tokenizer, outcome.blocks)
            outcome = replace(outcome, blocks=())  # Windows deletes no cached file that is still mapped.
            if changed:
                after = _measure(replace(pipeline, source=open_blocks(str(folder))), "after", held_out)
            figures = {"perplexity_before": before.perplexity, "perplexity_after": after.perplexity}
            figures["blocks_skipped"] = after.blocks_skipped
            if changed:
                step["held_out"] = figures | {"tokens": count_tokens(held_out)}
                source = pipeline.source
                save_description(
                    folder, source.model, history.then(step, outcome.plan), source.dtype, job.corpus.tokenizer
                )
    ratio = after.perplexity / before.perplexity
    if ratio >= MAX_PERPLEXITY_RATIO and not converted.plan.stage:  # A ReLU model goes on to fine-tuning.
        log.warning(f"The perplexity is {ratio:,.1f}x what it was. Lower --sparsity.")
    return {
        "data": job.corpus.report(),
        "usable": ratio < MAX_PERPLEXITY_RATIO,
        "out": str(out),
        **{key: step[key] for key in ("stage", "activation", "norm_sparsity", "repaired", "tokens")},
        "changed": changed,
        "bypass": converted.bypass,
        "rotations": len(converted.rotations),
        "needs_relufy": converted.needs_relufy(method.family),
        "held_out_tokens": count_tokens(held_out),
        **dict.fromkeys(("kl", "worst_domain", "mean_kl", "kl_by_domain", "max_kl")),
        **outcome.report,
        **figures,
        "sparsity_before": before.sparsity,
        "sparsity": after.sparsity,
    }


def _measure(pipeline: Pipeline, name: str, windows: list[torch.Tensor]) -> _Measurement:
    states, layers = run_changed(pipeline, name, windows, task=f"Measuring {name}")
    skipped = blocks_skipped(pipeline.source.config, pipeline.source.history.plan, layers)
    return _Measurement(perplexity_of(pipeline, name, windows, states), mean_by_site(layers), skipped)
