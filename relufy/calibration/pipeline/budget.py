"""The KL budget: its default, and the search that spends it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from relufy.calibration.pipeline.measuring import Baseline
from relufy.calibration.pipeline.sweeps import Pipeline
from relufy.formats.weight_formats import GROUP
from relufy.models.block import Block
from relufy.models.spec import SITES

MAX_DEFAULT_KL = 0.1
MIN_HELD_OUT_TOKENS = 512  # On fewer, the KL is too noisy to set a budget on.
CLOSE_ENOUGH = 0.93  # Of the budget. The rest would buy less than one point of sparsity.
TRIES, ACCEPTABLE = 4, 0.75  # After that many tries, this share will do. At twice as many, any share does.


class Budget(NamedTuple):
    """The highest KL that is allowed in each domain."""

    by_domain: dict[str, float]

    @property
    def max_kl(self) -> float:
        return max(self.by_domain.values())

    def used(self, quality: dict[str, Any]) -> float:
        """Return `max_kl` times the largest share that any domain has used of its own limit."""
        return max(kl * (self.max_kl / self.by_domain[domain]) for domain, kl in quality["kl_by_domain"].items())


def default_budget(pipeline: Pipeline, baseline: Baseline) -> float:
    """Return the KL of round-to-nearest 4-bit quantization, up to a limit."""
    return min(MAX_DEFAULT_KL, baseline.compare_changed(pipeline, "round-to-nearest", round_to_nearest)["kl"])


def round_to_nearest(block: Block, bits: int = 4, group: int = GROUP) -> None:
    """Fake-quantize a block's matrices in place, with asymmetric min-max scaling for each group."""
    for projection in (each for site in SITES for each in block.readers(site)):
        for part in block.weight(projection).split(group, dim=1):
            low, high = part.aminmax(dim=1, keepdim=True)
            step = (high - low).clamp(min=1e-12) / (2**bits - 1)
            part.copy_(((part - low) / step).round() * step + low)


def spend(budget: float, measure: Callable[[float], float], floor: float = 0.0) -> float:
    """Return the highest predicted KL that was tried and measured within the budget, or else 0.

    `measure` gives the real KL of the choice for a predicted KL. It is usually a little higher, because errors
    compound. `floor` is its value at 0.
    """
    room = budget - floor
    fits, fails, target, previous = 0.0, math.inf, 0.85 * room, tuple[float, ...]()
    spent = 0.0
    for tried in range(1, 2 * TRIES + 1):
        if (kl := measure(target)) <= budget:
            fits, spent = target, (kl - floor) / room
        else:
            fails = target
        if spent >= (CLOSE_ENOUGH if tried < TRIES else ACCEPTABLE):
            break
        # Fit a power law through the last two tries.
        point = math.log(target), math.log(max(kl - floor, 1e-12))
        power = min(2, max(0.5, (point[1] - previous[1]) / (point[0] - previous[0]))) if previous else 1
        wanted, previous = math.log((1 + CLOSE_ENOUGH) / 2 * room), point
        target *= math.exp(min(1.5, (wanted - point[1]) / power))
        if not fits < target < fails:
            target = (fits + fails) / 2 if fails < math.inf else 1.05 * fits
    return fits
