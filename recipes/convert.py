"""convert: give a model the rules that make zeros, repair the damage, and measure it on held-out text."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from relufy.calibration.optimize.trials import load_engine
from relufy.calibration.pipeline.budget import FEWEST_HELD_OUT
from relufy.calibration.pipeline.text import WINDOW, TextSampler
from relufy.calibration.relufication.repair import Effort
from relufy.calibration.relufication.repair import repair as swap_and_repair
from relufy.calibration.thresholds.calibrate import THRESHOLD_TOKENS, find_thresholds, spread_windows, thresholds_within
from relufy.data.corpus import SELF, Corpus, check_calibration
from relufy.data.domains import ONE_DOMAIN, ByDomain, all_windows
from relufy.data.windows import count_tokens
from relufy.errors import UserError
from relufy.evaluation.survey import survey
from relufy.formats.storage import metadata_of
from relufy.formats.translate import check_runnable
from relufy.hardware import Compute
from relufy.models.checkpoint.loading import load_config, load_model, save_checkpoint
from relufy.models.cost import blocks_skipped
from relufy.models.families.family import NORMED_SITES, SITES
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.models.plan import BIASED_RELU, DRELU, FAT, RELU, SHIFTED, THRESHOLD, WITH_THRESHOLD, Plan, Rule
from relufy.models.predictors import warn_of_leaving
from relufy.models.surgery import apply_plan
from relufy.progress import Progress, silent
from relufy.recipes.destination import open_destination
from relufy.recipes.model_key import model_key

log = logging.getLogger(__name__)

TOKENS_PER_NEURON = 2  # under this, repair overfits: on a 1.7B model, 1.1 gave 12x the perplexity and 3.9 gave 2.5x
MOST_RATIO = 3  # of the perplexities after and before
DEFAULT_SPARSITY = {SHIFTED: 0.8, FAT: 0.8}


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
    passes: int,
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
    kind = activation or history.plan.kind or "relu"
    rules = _new_rules(history.plan, stage, kind, sparsity, repair)
    repair = repair and bool(rules) and kind != THRESHOLD
    reads = repair or ("down" in rules and kind in WITH_THRESHOLD)
    check_rules(config, stage, kind, rules, repair)
    if max_kl and (kind != THRESHOLD or sparsity):
        raise UserError("--max-kl is for --activation threshold, in place of --sparsity.")
    if sparsity and kind not in WITH_THRESHOLD and not (repair and passes):
        raise UserError(
            f"--sparsity would do nothing here: {kind} has no threshold, and no repair pass will run. "
            "Use --activation shifted-relu or fatrelu, or `relufy finetune --set sparsity=F`."
        )
    if norm_sparsity and not (repair and "qkv" in rules):
        raise UserError(
            "--norm-sparsity is for --stage 2 with repair, on a model that has no ReLU after its norms yet."
        )
    warn_of_leaving(name, history)
    sparsity = sparsity or (DEFAULT_SPARSITY.get(kind) if "down" in rules else None)
    with open_destination(out, name, data, overwrite) as output:
        corpus = Corpus(metadata_of(name), data, text_column, seq_len)
        if sampled := kind == THRESHOLD and list(data) == [SELF]:
            check_calibration(tokens, "finding thresholds")
            calibration, by_domain = _sample_domains(name, corpus, tokens, seed, compute, progress)
        else:
            fewest, wanted = FEWEST_HELD_OUT if kind == THRESHOLD and not sparsity else 2, tokens if reads else 0
            calibration, following = corpus.read_with_held_out(wanted, seed, compute, progress, fewest=fewest)
            by_domain = {ONE_DOMAIN: following}
            if reads:
                check_calibration(count_tokens(calibration), "repair" if repair else "finding thresholds")
        held_out = all_windows(by_domain)
        neurons = family.config.all_neurons
        if repair and (count := count_tokens(calibration)) * family.config.experts_passed < TOKENS_PER_NEURON * neurons:
            log.warning(
                f"{count:,} tokens are too few to refit {neurons:,} neurons a layer, so expect "
                "a poor model. Give several tokens for each neuron, or use --activation threshold."
            )
        model = load_model(name)
        before = after = survey(model, held_out, compute, progress, "Measuring before")
        quality: dict[str, Any] = {}
        if rules:
            if kind == THRESHOLD:
                calibration = spread_windows(calibration)
                if sparsity:
                    plan = find_thresholds(model, calibration, sparsity, compute, progress)
                else:
                    plan, quality, max_kl = thresholds_within(model, calibration, by_domain, max_kl, compute, progress)
                apply_plan(model, plan)
            elif reads:
                effort = Effort(sparsity, norm_sparsity, repair, passes, seed)
                plan, norm_sparsity = swap_and_repair(model, rules, calibration, effort, compute, progress)
            else:
                apply_plan(model, Plan((rules,) * family.config.layers))
                plan = Plan(tuple(old | rules for old in history.plan.layers))
            step: dict[str, Any] = {"step": "convert", "stage": plan.stage, "activation": kind, "sparsity": sparsity}
            step |= {"norm_sparsity": norm_sparsity, "repaired": repair, "tokens": count_tokens(calibration)}
            history.then(step, plan).write_to(model.config)
            after = survey(model, held_out, compute, progress, "Measuring after")
            found = {"perplexity_before": before.perplexity, "perplexity_after": after.perplexity}
            found |= {"blocks_skipped": blocks_skipped(family, plan, after.zeros.layers())}
            step["held_out"] = found | {"tokens": count_tokens(held_out)}
            history = history.then(step, plan)
        with output.staged(replace=True) as folder:
            save_checkpoint(folder, model, history, corpus.tokenizer)
    usable = after.perplexity < MOST_RATIO * before.perplexity
    if not usable and kind == THRESHOLD:  # A model with ReLU is sent on to training.
        log.warning(f"The perplexity is {after.perplexity / before.perplexity:,.1f}x what it was. Lower --sparsity.")
    return {
        "data": corpus.report() | ({"documents": len(calibration) + len(held_out)} if sampled else {}),
        "usable": usable,
        "out": str(out),
        "stage": history.plan.stage,
        "activation": kind,
        "norm_sparsity": norm_sparsity,
        "changed": bool(rules),
        "repaired": repair,
        "needs_relufy": history.needs_relufy,
        "tokens": count_tokens(calibration),
        "held_out_tokens": count_tokens(held_out),
        **{key: quality.get(key) for key in ("kl", "worst_domain", "mean_kl", "kl_by_domain")},
        "max_kl": max_kl,
        "perplexity_before": before.perplexity,
        "perplexity_after": after.perplexity,
        "sparsity_before": before.zeros.sites(),
        "sparsity": after.zeros.sites(),
        "blocks_skipped": blocks_skipped(family, history.plan, after.zeros.layers()),
    }


def _sample_domains(
    name: str, corpus: Corpus, tokens: int, seed: int, compute: Compute, progress: Progress
) -> tuple[list[torch.Tensor], ByDomain]:
    """Return the model's own text in each domain, as `optimize` samples it: to calibrate on, and held out."""
    length = min(WINDOW, corpus.seq_len)
    # Sampling is slow, and more would go unused.
    sampler = TextSampler(corpus.tokenizer, length, min(tokens, THRESHOLD_TOKENS), seed)
    key = model_key(name, load_model(name), corpus.tokenizer, compute)
    return sampler.split(sampler.cached(key, partial(load_engine, name, compute, length), progress))


def _new_rules(plan: Plan, stage: int, kind: str, sparsity: float | None, repair: bool) -> dict[str, Rule]:
    """What every layer gains, thresholds aside. Nothing, if the model has it all."""
    if kind == THRESHOLD:
        return dict.fromkeys(SITES, Rule(THRESHOLD))
    at_norms = dict.fromkeys(NORMED_SITES, BIASED_RELU if repair else RELU) if stage == 2 and plan.stage < 2 else {}
    return at_norms | ({"down": Rule(kind)} if kind != plan.kind or (sparsity and kind in WITH_THRESHOLD) else {})


def check_rules(config: Any, stage: int, kind: str, rules: dict[str, Rule], repair: bool) -> None:
    name, family, history = config.name_or_path, family_of(config), history_of(config)
    has = history.plan.kind
    if has == THRESHOLD or (has == DRELU and kind != DRELU) or (kind == THRESHOLD and history.needs_relufy):
        rules_now = f"stage {history.plan.stage} with {has}" if history.plan.stage else "thresholds"
        raise UserError(f"{name} has {rules_now}, and cannot take {kind} on top. Convert {history.original} instead.")
    if kind == THRESHOLD:
        if stage == 2:
            raise UserError("--activation threshold adds no ReLU, so it has no --stage 2. Leave one of them out.")
        check_runnable(config)
    if kind == DRELU and not family.up:
        raise UserError(f"drelu needs a gated MLP, and that of {name} has one matrix. Use --activation shifted-relu.")
    if stage == 2 and not family.config.input_norms:
        raise UserError(f"{name} has no norms before its sublayers for a ReLU to follow, so it has no stage 2.")
    if family.config.post_norm and rules and (stage == 2 or repair or kind in (SHIFTED, FAT)):
        raise UserError(
            f"{name} is post-norm: its norms feed the residual stream, so it can have neither stage 2, thresholds nor "
            "repair. Use --activation threshold, or --stage 1 --no-repair."
        )
