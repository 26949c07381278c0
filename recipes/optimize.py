"""optimize: from a model to the export that reads the fewest bytes within a budget of KL."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from relufy.calibration.optimize.candidates import Parts
from relufy.calibration.optimize.search import Search, budget_too_small
from relufy.calibration.optimize.trials import Trials, load_engine
from relufy.calibration.pipeline.budget import FEWEST_HELD_OUT, MOST_DEFAULT_KL
from relufy.calibration.pipeline.step_cache import Work
from relufy.calibration.pipeline.text import WINDOW, TextSampler, tokens_of_text, with_questions
from relufy.data.corpus import SELF, Corpus, check_bounded, check_calibration
from relufy.data.domains import ONE_DOMAIN, all_windows
from relufy.data.windows import count_tokens
from relufy.formats.manifest import Manifest
from relufy.formats.storage import metadata_of, write_export
from relufy.formats.translate import describe
from relufy.hardware import Compute
from relufy.models.checkpoint.fingerprint import digest
from relufy.models.checkpoint.loading import load_config, load_model
from relufy.models.families.family import SITES
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.models.plan import THRESHOLD, Plan, Rule
from relufy.models.predictors import warn_of_leaving
from relufy.progress import Progress, Stages, silent
from relufy.recipes.convert import check_rules
from relufy.recipes.destination import open_destination
from relufy.recipes.export import packed_groups
from relufy.recipes.model_key import model_key

EXPORTING, SAMPLING, MEASURING = "packing to 8 bits", "sampling text", "measuring the original"
ROUNDING, WEIGHING, TRYING = "rounding to 4 bits", "weighing each site", "trying exports"


def optimize(
    name: str,
    out: Path,
    *,
    max_kl: float | None,
    sparsity: float | None,
    data: Sequence[str],
    text_column: str | None,
    tokens: int,
    seed: int,
    compute: Compute,
    overwrite: bool,
    progress: Progress = silent,
) -> dict[str, Any]:
    config, metadata, sampled = load_config(name), metadata_of(name), list(data) == [SELF]
    check_rules(config, 1, THRESHOLD, {}, False)
    warn_of_leaving(name, metadata.history)
    check_calibration(tokens, "optimize")
    check_bounded(tokens, "optimize")
    stages, length = Stages("Optimizing", _stage_costs(tokens, sampled), progress), min(WINDOW, metadata.config.context)
    with open_destination(out, name, data, overwrite) as output:
        corpus = Corpus(metadata, data, text_column, length)
        if not sampled:
            fewest, wanted = FEWEST_HELD_OUT if max_kl or not sparsity else 2, tokens_of_text(tokens)
            text, following = corpus.read_with_held_out(wanted, seed, compute, progress, fewest=fewest)
            held_out = {ONE_DOMAIN: following}
            if count_tokens(text) < wanted - 1:
                check_calibration(count_tokens(text), "optimize")
        model, tokenizer = load_model(name), corpus.tokenizer
        key = model_key(name, model, tokenizer, compute)
        with output.resumable(digest(key, sampled, tokens, seed)) as folder:
            work, manifest = Work(folder), _without_zeros(model, tokenizer)
            groups = packed_groups(model, manifest, [], [], compute, stages.of(EXPORTING))
            int8 = work.folder("int8", lambda draft: write_export(draft, manifest, groups, tokenizer))
            if sampled:
                sampler = TextSampler(tokenizer, length, tokens_of_text(tokens), seed)
                arguments = digest(key, "int8"), partial(load_engine, int8, compute), stages.of(SAMPLING)
                # The work has its own copy, so that it can go on without the user's cache.
                text, held_out = sampler.split(work.value("text", lambda: sampler.cached(*arguments)))
            text = with_questions(text, tokenizer, length, seed)
            work = work.within(digest([[each.tolist() for each in part] for part in (text, *held_out.values())]))

            trials = Trials(model, tokenizer, held_out, compute, work)
            trials.measure_original(stages.of(MEASURING, 0, 4))
            if not (max_kl or sparsity):
                max_kl = min(MOST_DEFAULT_KL, trials.kl_of_plain_rounding(stages.of(MEASURING, 1, 4)))
            floor = trials.floor(int8, stages.of(MEASURING, 2, 4)) if max_kl else 0.0
            if max_kl and max_kl <= floor:
                raise budget_too_small(floor)
            marks = trials.marks("int8", lambda: int8, stages.of(MEASURING, 3, 4))

            parts = Parts(model, manifest, int8, text, compute, work)
            parts.round_blocks(stages.of(ROUNDING))
            costs = parts.costs(stages.of(WEIGHING))

            step = {"step": "optimize", "activation": THRESHOLD, "tokens": count_tokens(text)}
            search = Search(parts, costs, manifest, step, tokenizer, trials, work, partial(stages.of, TRYING))
            first = search.for_sparsity(family_of(config), sparsity) if sparsity else None
            choice = search.keeping_answers(search.best(max_kl, floor, first), marks, max_kl)
            result = search.report(choice, marks)
        with output.staged(replace=True) as staging:
            search.write(staging, choice)
        del trials, parts, costs, search  # They map the work's files, which Windows would then not delete.
        size = sum((out / file).stat().st_size for file in output.written)
    stages.finish()
    counts = {"tokens": count_tokens(text), "held_out_tokens": count_tokens(all_windows(held_out)), "bytes": size}
    chat, read = bool(tokenizer is not None and tokenizer.chat_template), None if sampled else corpus.report()
    return {"out": str(out), "max_kl": max_kl, "chat": chat, "data": read} | result | counts


def _stage_costs(tokens: int, sampled: bool) -> dict[str, float]:
    """Return about how long each stage takes on a CPU, as the tokens of a forward pass that takes as long."""
    held_out = 5400 if sampled else 2000
    return {
        EXPORTING: 1200,
        SAMPLING: 0.6 * (tokens + held_out) * sampled,
        MEASURING: 2 * held_out + 5000,
        ROUNDING: 1.6 * tokens + 5000,
        WEIGHING: min(1.2 * tokens, 12_000) + 2000,
        TRYING: 2 * held_out + 5000,
    }


def _without_zeros(model: Any, tokenizer: Any) -> Manifest:
    """Return the manifest of an export that has thresholds everywhere, all at zero."""
    history, layers = history_of(model.config), family_of(model.config).config.layers
    replace(history, plan=Plan((dict.fromkeys(SITES, Rule(THRESHOLD, 0.0, True)),) * layers)).write_to(model.config)
    return replace(describe(model, tokenizer), dense_prompt=True)
