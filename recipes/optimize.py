"""optimize: from a checkpoint to the export that is fastest within a KL budget."""

import logging
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from relufy.calibration.optimize import limits
from relufy.calibration.optimize.candidates import QuantizedCandidates
from relufy.calibration.optimize.search import Search, budget_too_small
from relufy.calibration.optimize.trials import Trials
from relufy.calibration.pipeline.budget import MIN_HELD_OUT_TOKENS, Budget
from relufy.calibration.pipeline.measuring import Baseline
from relufy.calibration.pipeline.sweeps import Pipeline, text_key
from relufy.calibration.pipeline.writer import cached_export
from relufy.data.corpus import Corpus, check_bounded, check_calibration
from relufy.data.domain_text import WINDOW, tokens_of_text, with_questions
from relufy.data.domains import ONE_DOMAIN, ByDomain, all_windows
from relufy.data.windows import count_tokens
from relufy.errors import UserError
from relufy.formats.manifest import Manifest
from relufy.formats.storage import metadata_of
from relufy.formats.translate import check_runnable, describe, int8_group
from relufy.hardware import Compute
from relufy.models.checkpoint.card import describe_levels, write_export_card
from relufy.models.checkpoint.fingerprint import digest
from relufy.models.checkpoint.loading import load_config, open_blocks
from relufy.models.checkpoint.originals import find_original, public_sources
from relufy.models.checkpoint.source import BlockSource
from relufy.models.cost import count_weights
from relufy.models.families.table import family_of
from relufy.models.history import History, history_of
from relufy.models.plan import THRESHOLD, Plan, Rule
from relufy.models.predictors import warn_of_dropping
from relufy.models.spec import SITES
from relufy.progress import Progress, Stages, silent
from relufy.recipes.job import open_job
from relufy.text_options import TextOptions

SAMPLING, EXPORTING, MEASURING = "sampling text", "quantizing to int8", "measuring the baseline"
RUNNING, QUANTIZING, TRYING = "running the calibration text", "quantizing to bit planes", "trying exports"
log = logging.getLogger(__name__)


def optimize(
    name: str,
    out: Path,
    *,
    max_kl: float | None,
    sparsity: float | None,
    max_size: int | None,
    text: TextOptions,
    compute: Compute,
    overwrite: bool,
    progress: Progress = silent,
) -> dict[str, Any]:
    check_runnable(config := load_config(name))
    history, tokens, seed, sampled = history_of(config), text.tokens, text.seed, text.sampled
    sizes = family_of(config).config
    text = replace(text, seq_len=min(WINDOW, sizes.context))
    warn_of_dropping(name, history)
    check_calibration(tokens, "optimize")
    check_bounded(tokens, "optimize")
    if max_size and max_size < (least := count_weights(config) // 4):  # One plane of everything.
        raise limits.size_too_small(least)
    stages, original = (
        Stages("Optimizing", _stage_costs(tokens, sampled), progress),
        _original(name, history, sizes.vocab),
    )
    with open_job(name, out, text, overwrite, compute, silent, "optimize") as job:
        corpus = job.corpus
        if sampled:
            arguments = tokens_of_text(tokens), seed, compute, stages.of(SAMPLING)
            windows, held_out = corpus.sample_by_domain(original or name, *arguments)
        else:
            windows, held_out = _read_text(corpus, history, tokens, seed, compute, bool(max_kl or not sparsity))
        windows, tokenizer = with_questions(windows, corpus.tokenizer, corpus.seq_len, seed), corpus.tokenizer
        source = job.pipeline.source
        manifest = _manifest(source, tokenizer)
        template = None if tokenizer is None else tokenizer.chat_template
        key = digest(manifest.to_json(), template, text_key(windows), text_key(all_windows(held_out)))
        pipeline = replace(job.pipeline, cache=job.cache.within(key))
        make_int8 = partial(int8_group, source, manifest)
        int8 = cached_export(pipeline.reporting_to(stages.of(EXPORTING)), "int8", manifest, make_int8, tokenizer)
        own = Baseline(pipeline.reporting_to(stages.of(MEASURING, 0, 3)), "checkpoint", held_out)
        baseline, spent = _baseline(pipeline, own, original, held_out, max_kl)
        trials = Trials(pipeline, tokenizer, baseline)
        floor = spent + (trials.estimate_int8_kl(int8, own, stages.of(MEASURING, 1, 3)) if max_kl else 0)
        if max_kl and max_kl <= floor:
            raise budget_too_small(floor)
        int8_generations = trials.generations("int8", lambda: int8, stages.of(MEASURING, 2, 3))

        running = replace(pipeline, compute=compute.for_estimates(), progress=stages.of(RUNNING))
        candidates = QuantizedCandidates(running, manifest, int8, windows, stages.of(QUANTIZING))
        budget = Budget(dict.fromkeys(held_out, max_kl)) if max_kl else None
        if not (max_kl or sparsity):
            budget = limits.q4_k_m_budget(pipeline, candidates, own, baseline)
        step = {"step": "optimize", "activation": THRESHOLD, "tokens": count_tokens(windows), "seed": seed}
        step |= {"sources": public_sources(text.data), "max_kl": max_kl, "sparsity": sparsity, "max_size": max_size}
        trying = partial(stages.of, TRYING)
        search = Search(pipeline, candidates, candidates.choices, trials, manifest, step, tokenizer, trying)
        choice, budget = limits.search_within(search, budget, floor, sparsity, max_size, is_default=not max_kl)
        levels = search.levels(search.keeping_generations(choice, int8_generations, budget))
        result, folder = search.report(levels, int8_generations, own.states), search.export(levels)
        result |= {"baseline": name if baseline is own else original, "checkpoint_kl": spent}
        result["held_out_tokens"] = count_tokens(all_windows(held_out))
        details = describe_levels(result)
        if history.steps and baseline is own:
            details += ["", "These KLs are from the checkpoint that the earlier steps made, and not from the original."]
        write_export_card(folder, name, history.then(step), details, bool(template))
        del own, baseline, trials, candidates, search  # They map cached files, which Windows would then not delete.
        job.output.publish(folder)
    stages.finish()
    return result | {
        "out": str(out),
        "max_kl": budget and budget.max_kl,
        "chat": bool(template),
        "data": None if sampled else corpus.report(),
        "tokens": count_tokens(windows),
        "bytes": job.bytes_written(),
    }


def _original(name: str, history: History, vocab: int) -> str | None:
    """Return the model that a converted checkpoint was made from, if it can be found and compared with it."""
    if not history.steps:
        return None
    try:
        if metadata_of(original := find_original(history, name)).config.vocab != vocab:
            raise UserError(f"{name} has another vocabulary than its original, {original}.")
    except UserError as error:
        log.warning(f"{error} The KL is measured from {name} itself instead.")
        return None
    return original


def _baseline(
    pipeline: Pipeline, own: Baseline, original: str | None, held_out: ByDomain, max_kl: float | None
) -> tuple[Baseline, float]:
    """Return the model that the budget counts from, and how much of the budget the checkpoint has already spent."""
    if not original:
        return own, 0.0
    baseline = Baseline(replace(pipeline, source=open_blocks(original)), "original", held_out)
    spent = baseline.compare_changed(pipeline, "checkpoint")["kl"]
    if max_kl and spent >= max_kl:
        name = pipeline.source.name
        log.warning(f"{name} already has a KL of {spent:.3g} from its original, so --max-kl counts from {name} itself.")
        return own, 0.0
    return baseline, spent


def _read_text(
    corpus: Corpus, history: History, tokens: int, seed: int, compute: Compute, budgeted: bool
) -> tuple[list[torch.Tensor], ByDomain]:
    wanted, fewest = tokens_of_text(tokens), MIN_HELD_OUT_TOKENS if budgeted else 2
    # Repair fits the start of its data closely. If this is the same data, the held-out text must come after that part.
    repaired = max((step["tokens"] for step in history.steps if step.get("repaired")), default=0)
    text, held_out = corpus.read_with_held_out(max(wanted, repaired), seed, compute, silent, fewest=fewest)
    text = text[: math.ceil(wanted / corpus.seq_len)] if repaired > wanted else text
    if count_tokens(text) < wanted - 1:
        check_calibration(count_tokens(text), "optimize")
    return text, {ONE_DOMAIN: held_out}


def _manifest(source: BlockSource, tokenizer: Any) -> Manifest:
    """Return the manifest of an export with the checkpoint's rules, and a threshold of zero at every other site."""
    history = source.history
    rule = Rule(THRESHOLD, 0.0, dense_sink=history.plan.dense_sink or not history.plan.has_thresholds)
    plan = Plan(tuple({site: rules.get(site, rule) for site in SITES} for rules in history.plan.layers))
    manifest = describe(source.model, tokenizer, history=replace(history, plan=plan))
    # Weights that were fine-tuned with thresholds have never run without them.
    tuned = history.plan.has_thresholds and any(step["step"] == "finetune" for step in history.steps)
    return replace(manifest, dense_prompt=not tuned)


def _stage_costs(tokens: int, sampled: bool) -> dict[str, float]:
    """Return about how long each stage takes on a CPU, as the tokens of a forward pass that takes as long."""
    held_out = 5400 if sampled else 2000
    return {
        SAMPLING: (1500 + tokens + held_out) * sampled,
        EXPORTING: 1500,
        MEASURING: held_out + 2000,
        RUNNING: 0.6 * tokens,
        QUANTIZING: min(2 * tokens, 8000) + 8000,
        TRYING: 2.5 * held_out + 4000,
    }
