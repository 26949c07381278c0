"""A controller that adjusts thresholds during training, to hold the activation sparsity or to raise it.

With fixed thresholds, training would trade sparsity for quality.
"""

import math
from bisect import bisect
from dataclasses import replace
from typing import Any

from relufy.calibration.relufication.penalty import RAMP
from relufy.models.cost import Sparsity, blocks_skipped
from relufy.models.plan import Plan
from relufy.models.spec import ModelConfig
from relufy.models.surgery import Thresholds

# The change in a threshold's logarithm for each unit of missing sparsity. Sparsity moves by about a third of that
# change, so a step closes about half of the gap, which damps the noise of single batches.
GAIN = 1.5
POWERS = [thousandths / 1000 for thousandths in range(20_000)]


class ThresholdSteering:
    """Holds each thresholded site at its initial sparsity, or ramps them until `target` of the weights are skipped.

    The ramp raises every site's density to the same power, which preserves the ranking of sites that `convert` found.
    """

    def __init__(self, config: ModelConfig, plan: Plan, hooks: list[Thresholds], target: float | None) -> None:
        self._config, self._plan, self._hooks, self._target = config, plan, hooks, target
        self._start: Sparsity = []

    def observe(self, sparsity: Sparsity, share_done: float) -> None:
        self._start = self._start or sparsity
        power = 1.0
        if self._target:
            first = blocks_skipped(self._config, self._plan, self._start)
            wanted = first + (self._target - first) * min(1, share_done / RAMP)
            power = POWERS[bisect(POWERS, wanted, lo=1, key=lambda each: self._skipped(each, sparsity)) - 1]
        for hook, goals, now in zip(self._hooks, self._goals(power), sparsity, strict=True):
            for site, goal in goals.items():
                hook.values[site] *= math.exp(GAIN * (goal - now[site]))

    def moved(self, plan: Plan) -> Plan:
        """Return the plan with the current thresholds."""
        layers = (
            rules | {site: replace(rules[site], threshold=value) for site, value in hook.values.items()}
            for rules, hook in zip(plan.layers, self._hooks, strict=True)
        )
        return Plan(tuple(layers))

    def state(self) -> dict[str, Any]:
        return {"start": list(self._start), "values": [hook.values for hook in self._hooks]}

    def restore(self, state: dict[str, Any]) -> None:
        self._start = state["start"]
        for hook, values in zip(self._hooks, state["values"], strict=True):
            hook.values.update(values)

    def _goals(self, power: float) -> list[dict[str, float]]:
        """Return the sparsity to aim for at each thresholded site. A threshold of zero cannot move."""
        return [
            {site: 1 - (1 - start[site]) ** power if value else start[site] for site, value in hook.values.items()}
            for hook, start in zip(self._hooks, self._start, strict=True)
        ]

    def _skipped(self, power: float, sparsity: Sparsity) -> float:
        """Return the share of weights skipped at those goals, if the other sites keep their current `sparsity`."""
        layers = [now | goals for now, goals in zip(sparsity, self._goals(power), strict=True)]
        return blocks_skipped(self._config, self._plan, layers)
