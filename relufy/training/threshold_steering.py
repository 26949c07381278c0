"""Thresholds that follow a model under training, so that it cannot buy quality with zeros, or gains more of them."""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from relufy.calibration.relufication.penalty import RAMP
from relufy.models.cost import site_weights
from relufy.models.families.family import Family
from relufy.models.plan import Plan
from relufy.models.surgery import Thresholds

# The change in a threshold's logarithm for each unit of missing zeros. A share moves by about a third of that change,
# so a step closes about half of a gap, and the noise of single batches is not passed on whole.
GAIN = 1.5
POWERS = [thousandths / 1000 for thousandths in range(20_000)]
Zeros = Sequence[dict[str, float]]  # each layer's shares, by site


class ThresholdSteering:
    """Holds each site at its first share of zeros. With a `target`, all ramp until that share of weights is skipped.

    Every site's live share is then raised to one power, which keeps the order in which `convert` found them cheap.
    """

    def __init__(self, family: Family, hooks: list[Thresholds], target: float | None) -> None:
        self._weights, self._hooks, self._target = site_weights(family), hooks, target
        self._start: Zeros = []

    def observe(self, zeros: Zeros, share_done: float) -> None:
        self._start = self._start or zeros
        power, first = 1.0, self._skipped(1.0)
        if self._target:
            wanted = first + (self._target - first) * min(1, share_done / RAMP)
            power = POWERS[bisect(POWERS, wanted, lo=1, key=self._skipped) - 1]
        for hook, start, now in zip(self._hooks, self._start, zeros, strict=True):
            for site in hook.values:
                hook.values[site] *= math.exp(GAIN * (self._share(hook, site, start, power) - now[site]))

    def moved(self, plan: Plan) -> Plan:
        """Return the plan with the thresholds as they are now."""
        pairs = zip(plan.layers, self._hooks, strict=True)
        return Plan(tuple({s: replace(rules[s], threshold=hook.values[s]) for s in rules} for rules, hook in pairs))

    def state(self) -> dict[str, Any]:
        return {"start": list(self._start), "values": [hook.values for hook in self._hooks]}

    def restore(self, state: dict[str, Any]) -> None:
        self._start = state["start"]
        for hook, values in zip(self._hooks, state["values"], strict=True):
            hook.values.update(values)

    def _skipped(self, power: float) -> float:
        pairs = zip(self._hooks, self._start, strict=True)
        total = sum(size * self._share(h, s, start, power) for h, start in pairs for s, size in self._weights.items())
        return total / (len(self._hooks) * sum(self._weights.values()))

    @staticmethod
    def _share(hook: Thresholds, site: str, start: dict[str, float], power: float) -> float:
        """A threshold of zero stays so, and its site keeps the zeros that it has of its own."""
        return 1 - (1 - start[site]) ** power if hook.values[site] else start[site]
