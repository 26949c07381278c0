"""Thresholds with no training: how many of its inputs each site can spare, and the threshold that zeroes that many.

Magnitude thresholds at the input of every projection are the method of TEAL (Liu et al., arXiv 2408.14690).
"""

from bisect import bisect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from relufy.calibration.pipeline.budget import MOST_DEFAULT_KL, final_states, round_plainly, spend, through_head
from relufy.calibration.pipeline.sensitivity import STEPS, Sensitivity, layer_inputs, sorted_sizes, weigh
from relufy.calibration.pipeline.sweeps import BATCH_TOKENS
from relufy.data.domains import ByDomain, all_windows
from relufy.data.windows import batches, count_tokens
from relufy.errors import NotFinite
from relufy.evaluation.compare import compare_by_domain
from relufy.hardware import Compute
from relufy.models.cost import site_weights
from relufy.models.families.family import SITES, Family
from relufy.models.families.table import family_of
from relufy.models.offload import computing_on
from relufy.models.plan import THRESHOLD, Plan, Rule
from relufy.models.surgery import Thresholds, apply_rules
from relufy.progress import Progress, silent

WEIGHING_TOKENS, THRESHOLD_TOKENS = 4096, 8192
SHARES = 1000  # A budget is spent to within one in this many of the blocks' weights.


def spread_windows(windows: Sequence[torch.Tensor], tokens: int = THRESHOLD_TOKENS) -> list[torch.Tensor]:
    """About `tokens`, from all over the text."""
    count = max(1, tokens // len(windows[0]))
    return list(windows[:: max(1, len(windows) // count)][:count])


@torch.no_grad()
def find_thresholds(
    model: Any, windows: Sequence[torch.Tensor], sparsity: float, compute: Compute, progress: Progress
) -> Plan:
    """Return a plan that skips `sparsity` of the blocks' weights. The model is left as it is."""
    steps = steps_for(family_of(model.config), _weigh(model, windows, compute, progress), sparsity)
    shares = [dict(zip(SITES, each, strict=True)) for each in (steps / STEPS).tolist()]
    return _find_values(model, windows, shares, compute, progress)


def thresholds_within(
    model: Any,
    windows: Sequence[torch.Tensor],
    held_out: ByDomain,
    max_kl: float | None,
    compute: Compute,
    progress: Progress,
) -> tuple[Plan, dict[str, Any], float]:
    """Return the plan that skips the most within the budget, its `compare_by_domain` figures, and that budget."""
    family, found = family_of(model.config), _weigh(model, windows, compute, progress)
    measured = all_windows(held_out)
    original = through_head(model, measured, final_states(model, measured, compute, progress), compute)

    def quality_after(change: Callable[[int, nn.Module], object]) -> dict[str, Any]:
        changed = through_head(model, measured, final_states(model, measured, compute, progress, change), compute)
        return compare_by_domain(changed, original, held_out, silent)

    def foreseen(share: int) -> float:
        return found.damage.gather(2, steps_for(family, found, share / SHARES)[..., None]).sum().item()

    @cache
    def attempt(aim: float) -> tuple[Plan, dict[str, Any]]:
        plan = found.plan(steps_for(family, found, (bisect(range(SHARES), aim, lo=1, key=foreseen) - 1) / SHARES))
        return plan, quality_after(lambda layer, block: apply_rules(family, block, plan.layers[layer]))

    budget = max_kl or min(MOST_DEFAULT_KL, quality_after(lambda _, block: round_plainly(family, block))["kl"])
    return *attempt(spend(budget, lambda aim: attempt(aim)[1]["kl"])), budget


def steps_for(family: Family, found: Sensitivity, sparsity: float) -> torch.Tensor:
    """Return the steps, [layers, sites], that skip that share of the blocks' weights with the least damage."""
    weights = torch.tensor([site_weights(family)[site] for site in SITES] * family.config.layers, dtype=torch.float64)
    return (allot(found.damage.flatten(0, 1), weights, sparsity) * STEPS).round().long().view(-1, len(SITES))


def _weigh(model: Any, windows: Sequence[torch.Tensor], compute: Compute, progress: Progress) -> Sensitivity:
    windows = spread_windows(windows, WEIGHING_TOKENS)
    return weigh(model, windows, layer_inputs(model, windows, compute, progress).__getitem__, compute, progress)


def allot(curves: torch.Tensor, weights: torch.Tensor, sparsity: float) -> torch.Tensor:
    """Each site's share of zeros, cheapest steps first. A curve has the damage at 0, 1, 2... equal steps."""
    count, steps = curves.shape[1], torch.arange(curves.shape[1])
    # Measured curves are rough, so each step is priced at the slope of the convex hull under its curve.
    chords = (curves[:, None, 1:] - curves[:, :-1, None]) / (steps[1:] - steps[:-1, None])  # [site, from, to]
    cheapest = chords.flip(2).cummin(2).values.flip(2)
    slopes = cheapest.masked_fill(steps[:-1, None] > steps[:-1], -torch.inf).amax(1)
    owners = (slopes / weights[:, None]).flatten().argsort(stable=True) // (count - 1)
    taken = weights[owners].cumsum(0) <= (sparsity + 1e-9) * weights.sum() * count
    return torch.bincount(owners[taken], minlength=len(curves)) / count


def _find_values(
    model: Any, windows: Sequence[torch.Tensor], shares: list[dict[str, float]], compute: Compute, progress: Progress
) -> Plan:
    """Each batch is held to the shares as it passes, so that a site sees the zeros of those before it."""
    family, texts, thresholds = family_of(model.config), batches(windows, BATCH_TOKENS), Thresholds({})
    found: list[dict[str, list[float]]] = [{site: [] for site in SITES} for _ in shares]

    def hold(
        site: str, values: list[float], share: float, reader: nn.Module, inputs: tuple[torch.Tensor]
    ) -> torch.Tensor:
        if len(values) == done:  # the site's other readers share the first one's threshold
            sizes = sorted_sizes(inputs[0].reshape(*ids.shape, -1)[:, 1:])
            if not sizes[-1].isfinite():
                raise NotFinite("An activation on this text")
            values.append(sizes[int(share * len(sizes))].item() if share else 0.0)
        thresholds.values[site] = values[-1]
        return thresholds.zero(site, reader, inputs)

    with computing_on(model, compute), ExitStack() as hooks:
        for block, wanted, values in zip(family.blocks_of(model), shares, found, strict=True):
            hooks.enter_context(block.register_forward_pre_hook(thresholds.note_positions, with_kwargs=True))
            for site in SITES:
                for reader in family.readers(block, site):
                    hook = partial(hold, site, values[site], wanted[site])
                    hooks.enter_context(reader.register_forward_pre_hook(hook))
        for done, ids in enumerate(texts):
            progress("Finding thresholds", done, len(texts))
            model.base_model(input_ids=ids.to(compute.device), use_cache=False)
    progress("Finding thresholds", len(texts), len(texts))
    parts = torch.tensor([ids.numel() / count_tokens(windows) for ids in texts])
    return Plan(
        tuple(
            {site: Rule(THRESHOLD, float(torch.tensor(each) @ parts), True) for site, each in values.items()}
            for values in found
        )
    )
