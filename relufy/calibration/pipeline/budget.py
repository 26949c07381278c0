"""A budget of KL from the original on held-out text: measuring against it, its default, and spending it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from relufy.calibration.pipeline.sweeps import copy_of, enter, through_block
from relufy.errors import finite
from relufy.evaluation.loss import CHUNK_TOKENS
from relufy.evaluation.scorers import Scorer
from relufy.formats.packing import GROUP
from relufy.hardware import Compute
from relufy.models.families.family import SITES, Family, capped
from relufy.models.families.table import family_of
from relufy.models.offload import computing_on
from relufy.progress import Progress

MOST_DEFAULT_KL = 0.1
FEWEST_HELD_OUT = 512  # tokens. On fewer, the KL is too noisy to set a budget on.
TRIES = 4
CLOSE_ENOUGH = 0.93  # of the budget. The rest would buy under one point of zeros.


def final_states(
    model: Any,
    windows: Sequence[torch.Tensor],
    compute: Compute,
    progress: Progress,
    change: Callable[[int, nn.Module], object] = lambda layer, block: None,
) -> torch.Tensor:
    """Return the last block's outputs, [tokens, hidden size], after `change` is made to a copy of each block.

    They stand for the logits, at a small part of their size.
    """
    blocks, (hidden, batches) = family_of(model.config).blocks_of(model), enter(model, windows, compute.device)
    for layer, stored in enumerate(blocks):
        progress("Measuring", layer, len(blocks))
        change(layer, block := copy_of(stored, compute.device))
        hidden = through_block(block, batches[layer], hidden, compute)
    progress("Measuring", len(blocks), len(blocks))
    return hidden


def through_head(model: Any, windows: Sequence[torch.Tensor], states: torch.Tensor, compute: Compute) -> Scorer:
    """Return a scorer of those windows, from their `final_states`."""
    family, parts = family_of(model.config), states.split([len(each) for each in windows])
    head, by_ids = family.head_of(model), {tuple(ids.tolist()): part for ids, part in zip(windows, parts, strict=True)}

    def log_odds(hidden: torch.Tensor) -> torch.Tensor:
        with computing_on(head, compute):
            logits = head(hidden.to(compute.device, compute.dtype)).float()
        return finite(capped(logits, family.config.logit_cap)).log_softmax(-1).cpu()

    return lambda ids, first: map(log_odds, by_ids[tuple(ids.tolist())][first - 1 : -1].split(CHUNK_TOKENS))


def round_plainly(family: Family, block: nn.Module, bits: int = 4, group: int = GROUP) -> None:
    """Round a block's matrices in place, to even steps from each group's least weight to its greatest."""
    for projection in (each for site in SITES for each in family.readers(block, site)):
        for part in family.matrix(projection).split(group, dim=1):
            least, most = part.aminmax(dim=1, keepdim=True)
            step = (most - least).clamp(min=1e-12) / (2**bits - 1)
            part.copy_(((part - least) / step).round() * step + least)


def spend(budget: float, measure: Callable[[float], float], floor: float = 0.0) -> float:
    """Return the highest aim that was tried and kept within the budget, or else 0, whose KL is `floor`.

    An aim is a foreseen damage, and `measure` gives the KL of the result that is made for it. Damage compounds, so
    that is a little more as a rule.
    """
    fits, fails, aim, before = 0.0, math.inf, 0.85 * (budget - floor), tuple[float, ...]()
    for tried in range(1, 2 * TRIES + 1):
        if (kl := measure(aim)) <= budget:
            fits = aim
        else:
            fails = aim
        if CLOSE_ENOUGH * budget <= kl <= budget or (fits and tried >= TRIES):
            break
        # The KL grows as some power of the aim, which the last two tries tell.
        now = math.log(aim), math.log(max(kl - floor, 1e-12))
        power = min(2, max(0.5, (now[1] - before[1]) / (now[0] - before[0]))) if before else 1
        wanted, before = math.log((1 + CLOSE_ENOUGH) / 2 * (budget - floor)), now
        aim *= math.exp(min(1.5, (wanted - now[1]) / power))
        if not fits < aim < fails:
            aim = (fits + fails) / 2 if fails < math.inf else 1.05 * fits
    return fits
