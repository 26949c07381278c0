"""The KL budget and the size limit of `optimize`: their defaults, and which gives way when they conflict."""

import logging
import math
from dataclasses import replace
from functools import partial

from relufy.calibration.optimize import q4_k_m
from relufy.calibration.optimize.candidates import QuantizedCandidates
from relufy.calibration.optimize.choices import Choice
from relufy.calibration.optimize.search import Search, budget_too_small
from relufy.calibration.pipeline.budget import MAX_DEFAULT_KL, Budget
from relufy.calibration.pipeline.measuring import Baseline, run_changed
from relufy.calibration.pipeline.sweeps import Pipeline
from relufy.counts import size_text
from relufy.errors import UserError

# Of Q4_K_M's KL. Thresholds fit the calibration text more closely than it does, so they lose more on other text.
DEFAULT_KL_SHARE = 0.85
DEFAULT_SIZE = 1.245  # Over Q4_K_M's. All planes of all matrices would be a little more.
SIZE_LIMITED_MARGIN = 1.25  # If --max-size rules out the default budget, the budget is this times the lowest KL.
MIN_DEFAULT_KL = 1e-4
log = logging.getLogger(__name__)


def q4_k_m_budget(pipeline: Pipeline, candidates: QuantizedCandidates, own: Baseline, baseline: Baseline) -> Budget:
    """Return a little less than Q4_K_M's KL in each domain, within limits, on top of what the checkpoint has spent."""
    estimating = replace(pipeline, compute=pipeline.compute.for_estimates())
    states, _ = run_changed(estimating, "q4_k_m", own.windows, partial(q4_k_m.fake_quantize, candidates.forward))
    quantized = own.compare(
        "q4_k_m", lambda: pipeline.head().changed(q4_k_m.fake_quantize_head).scorer(own.windows, states)
    )
    added = {name: DEFAULT_KL_SHARE * kl for name, kl in quantized["kl_by_domain"].items()}
    spent = {} if baseline is own else baseline.compare_changed(pipeline, "checkpoint")["kl_by_domain"]
    return Budget(
        {name: spent.get(name, 0) + max(MIN_DEFAULT_KL, min(kl, MAX_DEFAULT_KL)) for name, kl in added.items()}
    )


def search_within(
    search: Search, budget: Budget | None, floor: float, sparsity: float | None, max_size: int | None, is_default: bool
) -> tuple[Choice, Budget | None]:
    """Return the best choice and the budget that it keeps, and leave the size limit on `search`."""
    if max_size:
        budget = _limit_size(search, budget, max_size, is_default)
    elif budget and is_default and (choice := _within_default_size(search, budget, floor)):
        return choice, budget
    choice = search.best(budget, floor, sparsity)
    if budget and not search.fits(choice, budget):  # The worst domain's floor is above the estimate.
        raise budget_too_small(search.quality(choice)["kl"])
    return choice, budget


def size_too_small(least: float) -> UserError:
    return UserError(
        f"--max-size is too small. The smallest export of this model has over {size_text(math.floor(least))}."
    )


def _limit_size(search: Search, budget: Budget | None, max_size: int, is_default: bool) -> Budget | None:
    """Return the budget, raised if it is the default and cannot be kept."""
    if max_size < (least := search.choices.min_bytes + search.candidates.other_bytes):
        raise size_too_small(least)
    search.choices = search.choices.limited_to(max_size - search.candidates.other_bytes)
    if not budget or search.fits(search.choices.within_kl(0), budget):
        return budget
    lowest = search.quality(search.choices.within_kl(0))
    if not is_default:
        raise UserError(f"Within --max-size, the lowest KL is {lowest['kl']:.2g}. Raise that or --max-kl.")
    log.warning(f"Within --max-size, the lowest KL is {lowest['kl']:.2g}, so the default budget is raised.")
    raised = {domain: SIZE_LIMITED_MARGIN * kl for domain, kl in lowest["kl_by_domain"].items()}
    return Budget({domain: max(kl, raised[domain]) for domain, kl in budget.by_domain.items()})


def _within_default_size(search: Search, budget: Budget, floor: float) -> Choice | None:
    """Return None, and set no limit, if the size alone would take most of the budget, so that few reads are skipped."""
    unlimited, manifest = search.choices, search.manifest
    size = DEFAULT_SIZE * q4_k_m.file_bytes(manifest.config, manifest.tied_head)
    search.choices = unlimited.limited_to(size - search.candidates.other_bytes)
    if search.choices.within_kl(0).predicted_kl < (budget.max_kl - floor) / 2:
        choice = search.best(budget, floor, None)
        if search.fits(choice, budget):
            return choice
    search.choices = unlimited
    return None
