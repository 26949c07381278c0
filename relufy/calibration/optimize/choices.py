"""What `optimize` chooses at one price of time in KL: each matrix's format, each plane's cutoff, and the LM head.

Time is counted in the bytes that a sequential read would cover in it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from relufy.calibration.optimize.plane_costs import PlaneCosts
from relufy.calibration.pipeline.allocator import Allocator, prices_around, total
from relufy.calibration.pipeline.sensitivity import STEPS
from relufy.formats.bit_planes import PLANES

# Each gap between the rows that are read costs time, so a share `d` of a plane takes as long as `d + GAP_COST * d *
# (1 - d)` of it in order. On two cores of Zen 5, scripts/plane_times.py fits 0.3 to 1, by the shape.
GAP_COST = 0.6
FP32_PLANES = 16  # An exact row has the bytes of this many planes.
EXACT_ROW_COST = 2  # Per byte, because a prompt multiplies it in fp32.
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


class _Priced(NamedTuple):
    too_large: bool
    value: float  # Its KL plus the price of its time.
    layout: Layout


def read_time(density: torch.Tensor) -> torch.Tensor:
    return density + GAP_COST * density * (1 - density)


class Choices:
    def __init__(self, items: Sequence[PlaneItem], fixed: Sequence[FixedItem], max_bytes: float = math.inf) -> None:
        """`max_bytes` limits the size of the items together."""
        self.items, self.fixed, self._max_bytes = items, fixed, max_bytes

        def column(values: object) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.float64)

        self._kl = torch.stack([each.costs.kl for each in items]).double()
        self._density = torch.stack([each.costs.density for each in items]).double()
        self._residual_kl = pad_sequence([each.costs.residual_kl for each in items], True, math.inf).double()
        self._plane_bytes = column([each.plane_bytes for each in items])
        self._side_bytes = column([each.side_bytes for each in items])
        self._int8_bytes = column([each.int8_bytes for each in items])
        self._active = column([each.active_share for each in items])
        row_bytes = column([each.plane_bytes / each.rows for each in items])
        self._exact_bytes = FP32_PLANES * row_bytes[:, None] * torch.arange(self._residual_kl.shape[1])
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
        by_exact_rows = (1 + PROMPT_WEIGHT) * self._residual_kl + price * exact_cost
        read = (self._kl[..., :STEPS] + price * self._cost).gather(2, steps[..., None])[..., 0].cumsum(1)
        dropped = self._kl[..., STEPS].sum(1, keepdim=True) - self._kl[..., STEPS].cumsum(1)
        int8 = price * INT8_COST * self._active * self._int8_bytes * read_time(self._density[:, 0, 0])
        stored = self._plane_bytes[:, None] * torch.arange(1, PLANES + 1) + self._side_bytes[:, None]
        penalties = LAST_RESORT_KL * two_planes * (torch.arange(PLANES + 1) < 2)

        sizes = torch.cat([self._int8_bytes[:, None], stored], 1)
        by_fixed = self._fixed_kl + price * self._fixed_cost

        def at_size_price(size_price: float, held: Layout | None = None) -> _Priced:
            exact = (by_exact_rows + size_price * self._exact_bytes).argmin(1)
            in_planes = read + (1 + PROMPT_WEIGHT) * dropped + by_exact_rows.gather(1, exact[:, None])
            values = torch.cat([int8[:, None], in_planes], 1) + penalties
            planes = (values + size_price * sizes).argmin(1)
            fixed = torch.tensor(held.fixed) if held else (by_fixed + size_price * self._fixed_bytes).argmin(1)
            exact *= planes != INT8
            size = total(sizes, planes) + total(self._exact_bytes, exact) + total(self._fixed_bytes, fixed)
            layout = Layout(planes.tolist(), exact.tolist(), fixed.tolist())
            return _Priced(size > self._max_bytes, total(values, planes) + total(by_fixed, fixed), layout)

        def size_prices(held: Layout | None = None) -> tuple[float, float]:
            return prices_around(lambda each: at_size_price(each, held).too_large)

        if not (unlimited := at_size_price(0)).too_large:
            return unlimited.layout
        # The approximate LM head is as large as many planes. If it is the last to go, either they or it should stay.
        sides = [at_size_price(each).layout for each in size_prices()]
        return min((at_size_price(size_prices(held)[1], held) for held in sides), key=lambda each: each[:2]).layout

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
