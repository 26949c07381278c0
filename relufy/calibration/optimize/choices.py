"""What `optimize` chooses at one price of time in KL: each matrix's format, each plane's cutoff, and the LM head.

Time is counted in the bytes that a sequential read would cover in it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from relufy.calibration.optimize.plane_costs import PlaneCosts
from relufy.calibration.pipeline.allocator import Allocator, prices_around, total
from relufy.calibration.pipeline.sensitivity import STEPS
from relufy.formats.bit_planes import PLANES

# Each gap between the rows that are read costs time, so a share `d` of a plane takes as long as `d + GAP_COST * d *
# (1 - d)` of it in order. On two cores of Zen 5, scripts/plane_times.py fits 0.3 to 1, by the shape.
GAP_COST = 0.6
EXACT_ROW_COST = 32  # In rows of a plane. It has 16 times their bytes, and a prompt multiplies it in fp32.
INT8_COST = 1.6  # Per byte. A prompt takes over twice as long in this format as in planes.
PROMPT_WEIGHT = 0.25  # A prompt reads every stored plane, and its error reaches the reply only through the KV cache.
LAST_RESORT_KL = 1e3  # Only a size limit makes a matrix take an option with this penalty.
INT8 = 0  # The number of planes that stands for this format.


class Option(NamedTuple):
    kl: float
    cost: float
    size: float


class PlaneItem(NamedTuple):
    """A matrix that can be in planes or in int8. Sizes are those of all its experts."""

    layer: int
    name: str
    costs: PlaneCosts
    rows: int  # Of one expert.
    plane_bytes: int
    side_bytes: int  # Of its scales and outliers.
    int8_bytes: int
    active_share: float


class FixedItem(NamedTuple):
    """The LM head, or a matrix whose reads do not depend on the level. Its first option is the most accurate."""

    layer: int | None
    name: str
    options: list[Option]


@dataclass(frozen=True)
class Layout:
    """What is stored, and so shared by all levels of an export."""

    planes: list[int]  # For each `PlaneItem`.
    exact_rows: list[int]
    fixed: list[int]  # Each `FixedItem`'s option.


@dataclass(frozen=True)
class Choice:
    layout: Layout
    steps: list[list[int]]  # For each plane of each `PlaneItem`.
    predicted_kl: float


def read_time(density: torch.Tensor) -> torch.Tensor:
    return density + GAP_COST * density * (1 - density)


class Choices:
    def __init__(self, items: Sequence[PlaneItem], fixed: Sequence[FixedItem], max_bytes: float = math.inf) -> None:
        """`max_bytes` limits the size of the items together."""
        self.items, self.fixed, self._max_bytes = items, fixed, max_bytes

        def column(values: object) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.float64)

        self._kl, self._density = (
            torch.stack([getattr(each.costs, name) for each in items]).double() for name in ("kl", "density")
        )
        self._residual_kl = torch.nn.utils.rnn.pad_sequence(
            [each.costs.residual_kl.double() for each in items], True, math.inf
        )
        rows, self._plane_bytes, self._side_bytes, self._int8_bytes, self._active = column(
            [each[3:] for each in items]
        ).T
        self._exact_bytes = (self._plane_bytes / rows)[:, None] * torch.arange(self._residual_kl.shape[1])
        self._cost = read_time(self._density) * (self._active * self._plane_bytes)[:, None, None]
        width = max(len(each.options) for each in fixed)
        padded = [(each.options * width)[:width] for each in fixed]
        self._fixed_kl, self._fixed_cost, self._fixed_bytes = column(padded).unbind(2)

    @property
    def min_bytes(self) -> float:
        in_planes = self._plane_bytes + self._side_bytes
        return (in_planes.minimum(self._int8_bytes).sum() + self._fixed_bytes.amin(1).sum()).item()

    def limited_to(self, max_bytes: float) -> "Choices":
        return Choices(self.items, self.fixed, max_bytes)

    def within_kl(self, limit: float, layout: Layout | None = None) -> Choice:
        """Return the fastest choice whose predicted KL is within the limit, or else the most accurate one."""
        fits = prices_around(lambda price: self._at_price(price, layout).predicted_kl <= limit)[0] if limit else 0
        return self._at_price(fits, layout)

    def for_weights_read(self, weights: float) -> Choice:
        """Return a choice that reads that many of the `PlaneItem`s' weights, each to at least two planes."""
        by_weights = 4 * self._density[:, 0] * (self._active * self._plane_bytes)[:, None]
        allocator = Allocator(self._kl[:, :2, :STEPS].sum(1), by_weights)
        skipping = allocator.for_saving(1 - weights / by_weights.amax(1).sum().item())
        # At that depth, a byte holds two weights.
        price = 2 * allocator.prices_around(lambda options: total(by_weights, options) >= weights)[0]
        steps = self._steps_at(price)
        steps[:, 0] = steps[:, 1] = skipping
        choice = self._choice(self._layout(price, steps, two_planes=True), steps)
        # A cutoff of zero makes the second plane follow the first.
        return replace(choice, steps=[[step * (plane != 1) for plane, step in enumerate(own)] for own in choice.steps])

    def _at_price(self, price: float, layout: Layout | None) -> Choice:
        steps = self._steps_at(price)
        return self._choice(layout or self._layout(price, steps), steps)

    def _steps_at(self, price: float) -> torch.Tensor:
        return (self._kl[..., :STEPS] + price * self._cost).argmin(2)

    def _layout(self, price: float, steps: torch.Tensor, two_planes: bool = False) -> Layout:
        """Choose the formats. A second price, that of a stored byte, keeps them within the size limit."""
        exact_cost = EXACT_ROW_COST * self._active[:, None] * self._exact_bytes
        read = (self._kl[..., :STEPS] + price * self._cost).gather(2, steps[..., None])[..., 0].cumsum(1)
        dropped = self._kl[..., STEPS].sum(1, keepdim=True) - self._kl[..., STEPS].cumsum(1)
        int8 = price * INT8_COST * self._active * self._int8_bytes * read_time(self._density[:, 0, 0])
        stored = self._plane_bytes[:, None] * torch.arange(1, PLANES + 1) + self._side_bytes[:, None]
        penalties = LAST_RESORT_KL * two_planes * (torch.arange(PLANES + 1) < 2)

        def at_size_price(size_price: float) -> tuple[Layout, float]:
            exact_bytes = 16 * self._exact_bytes
            residual, exact = (
                (1 + PROMPT_WEIGHT) * self._residual_kl + price * exact_cost + size_price * exact_bytes
            ).min(1)
            in_planes = read + (1 + PROMPT_WEIGHT) * dropped + residual[:, None] + size_price * stored
            in_int8 = int8 + size_price * self._int8_bytes
            planes = (torch.cat([in_int8[:, None], in_planes], 1) + penalties).argmin(1)
            fixed = (self._fixed_kl + price * self._fixed_cost + size_price * self._fixed_bytes).argmin(1)
            exact *= planes != INT8
            sizes = torch.cat([self._int8_bytes[:, None], stored], 1)
            size = total(sizes, planes) + total(exact_bytes, exact) + total(self._fixed_bytes, fixed)
            return Layout(planes.tolist(), exact.tolist(), fixed.tolist()), size

        layout, size = at_size_price(0)
        if size <= self._max_bytes:
            return layout
        return at_size_price(prices_around(lambda each: at_size_price(each)[1] > self._max_bytes)[1])[0]

    def _choice(self, layout: Layout, steps: torch.Tensor) -> Choice:
        planes = torch.tensor(layout.planes)[:, None]
        kl = self._kl.gather(2, steps.where(torch.arange(PLANES) < planes, STEPS)[..., None]).sum(1)
        kl += self._residual_kl.gather(1, torch.tensor(layout.exact_rows)[:, None])
        # The approximate LM head is left out, since it changes no probability.
        fixed = sum(
            each.options[at].kl for each, at in zip(self.fixed, layout.fixed, strict=True) if each.layer is not None
        )
        kept = [own[:count] for own, count in zip(steps.tolist(), layout.planes, strict=True)]
        return Choice(layout, kept, kl[planes != INT8].sum().item() + fixed)
