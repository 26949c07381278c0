"""The allocator's items for a whole model: each site's sparsity, each matrix's format, and how the LM head is read.

`convert --activation threshold` has one format and one head, and its cost is in weights. `optimize` has several of
each, and its cost is in bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, product
from typing import NamedTuple

import torch

from relufy.calibration.pipeline.allocator import Allocator, total
from relufy.calibration.pipeline.sensitivity import STEPS, Sensitivity
from relufy.models.cost import block_weights, matrix_weights, sparsity_site, weights_read
from relufy.models.plan import THRESHOLD, Plan, Rule
from relufy.models.spec import SITES, ModelConfig


class Option(NamedTuple):
    kl: float
    cost: float  # Of one token without activation sparsity.


@dataclass(frozen=True)
class Choice:
    plan: Plan
    formats: list[dict[str, int]]  # Each matrix's option, by layer and name.
    head: int
    predicted_kl: float


class Choices:
    """An item is a site. Its options are every step of sparsity with every combination of its matrices' formats.

    The rules that `plan` already has are kept: a ReLU's site stays as it is, and a threshold may only rise.
    """

    def __init__(
        self,
        config: ModelConfig,
        plan: Plan,
        sensitivity: Sensitivity,
        formats: Sequence[dict[str, list[Option]]] = (),
        heads: Sequence[Option] = (Option(0, 0),),
    ) -> None:
        self._config, self._plan, self._sensitivity = config, plan, sensitivity
        weights = [matrix_weights(config, layer) for layer in range(config.layers)]
        formats = formats or [{name: [Option(0, count)] for name, count in layer.items()} for layer in weights]
        self._sites = [(layer, site) for layer in range(config.layers) for site in SITES]
        self._combinations, sums = [], []  # For each site, its {matrix: format} dicts, and the (KL, cost) of each.
        for layer, site in self._sites:
            rules = plan.layers[layer]
            options = {name: each for name, each in formats[layer].items() if sparsity_site(name, rules) == site}
            indices = product(*(range(len(each)) for each in options.values()))
            self._combinations.append([dict(zip(options, each, strict=True)) for each in indices])
            sums.append([tuple(map(sum, zip(*each, strict=True))) for each in product(*options.values())])
        self._width = max(map(len, sums))
        kl, cost = torch.tensor([[_padded(row, self._width)] for row in sums], dtype=torch.float64).unbind(3)
        density = 1 - torch.arange(STEPS, dtype=torch.float64)[:, None] / STEPS
        head_kl, head_cost = torch.tensor([_padded(heads, STEPS * self._width)], dtype=torch.float64).unbind(2)
        self._allocator = Allocator(
            torch.cat([(self._threshold_kl()[..., None] + kl).flatten(1), head_kl]),
            torch.cat([(density * cost).flatten(1), head_cost]),
        )

    def within_kl(self, limit: float) -> Choice:
        """Return the cheapest choice whose predicted KL is within the limit. A limit of 0 gives the most exact one."""
        return self._choice(self._allocator.within_kl(limit) if limit else self._allocator.at_price(0))

    def for_sparsity(self, share: float) -> Choice:
        """Return a choice that skips that share of the blocks' weights, net of bypasses and rotations.

        The formats are those of the price at which an unconstrained choice would skip as much.
        """
        by_weights = Choices(self._config, self._plan, self._sensitivity)._allocator
        all_zeros = [dict.fromkeys(SITES, 1.0)] * self._config.layers
        always_read = weights_read(self._config, with_thresholds(self._plan), all_zeros)
        least, allocator = (1 - share) * block_weights(self._config) - always_read, self._allocator
        steps = by_weights.for_saving(1 - least / by_weights.cost.amax(1).sum().item())
        price, _ = allocator.prices_around(lambda options: total(by_weights.cost, options // self._width) >= least)
        other_steps = torch.arange(STEPS * self._width) // self._width != steps[:, None]
        other_steps[-1] = False  # The last item is the head.
        return self._choice(replace(allocator, kl=allocator.kl.masked_fill(other_steps, torch.inf)).at_price(price))

    def _threshold_kl(self) -> torch.Tensor:
        """Return [sites, STEPS], with the steps that the plan's rules exclude at infinity."""
        kl = self._sensitivity.kl.flatten(0, 1).clone()
        for row, zeros, (layer, site) in zip(kl, self._sensitivity.zeros.flatten(), self._sites, strict=True):
            if rule := self._plan.layers[layer].get(site):
                step = min(int(zeros * STEPS), STEPS - 1)
                row[:step], row[step] = torch.inf, 0
                if rule.kind != THRESHOLD:
                    row[step + 1 :] = torch.inf
        return kl

    def _choice(self, options: torch.Tensor) -> Choice:
        *by_site, head = options.tolist()
        layers = [dict(rules) for rules in with_thresholds(self._plan).layers]
        formats = [dict[str, int]() for _ in layers]
        for (layer, site), combinations, option in zip(self._sites, self._combinations, by_site, strict=True):
            step, combination = divmod(option, self._width)
            formats[layer] |= combinations[combination % len(combinations)]
            if (rule := layers[layer][site]).kind == THRESHOLD:
                threshold = self._sensitivity.thresholds[layer, SITES.index(site), step].item()
                layers[layer][site] = replace(rule, threshold=max(rule.threshold, threshold))
        return Choice(Plan(tuple(layers)), formats, head, total(self._allocator.kl, options))


def with_thresholds(plan: Plan) -> Plan:
    """Return the plan with a threshold of zero at every site that has no rule."""
    rule = Rule(THRESHOLD, 0.0, dense_sink=plan.dense_sink or not plan.has_thresholds)
    return Plan(tuple({site: rules.get(site, rule) for site in SITES} for rules in plan.layers))


def _padded(values: Sequence, length: int) -> list:
    """Pad by repeating, so that all items have as many options. Of equal options, the allocator takes the first."""
    return list(islice(cycle(values), length))
