"""The allocator's items for `convert --activation threshold`: each site's sparsity, at a cost in weights read."""

from dataclasses import dataclass

import torch

from relufy.calibration.pipeline.allocator import Allocator, total
from relufy.calibration.pipeline.sensitivity import STEPS, Sensitivity
from relufy.models.cost import block_weights, site_weights
from relufy.models.plan import THRESHOLD, Plan, Rule
from relufy.models.spec import SITES, ModelConfig


@dataclass(frozen=True)
class Choice:
    plan: Plan
    predicted_kl: float


class Choices:
    def __init__(self, config: ModelConfig, sensitivity: Sensitivity) -> None:
        self._config, self._thresholds = config, sensitivity.thresholds
        weights = [site_weights(config, layer)[site] for layer in range(config.layers) for site in SITES]
        density = 1 - torch.arange(STEPS, dtype=torch.float64) / STEPS
        self._allocator = Allocator(sensitivity.kl.flatten(0, 1), torch.tensor(weights)[:, None] * density)

    def within_kl(self, limit: float) -> Choice:
        """Return the cheapest choice whose predicted KL is within the limit. A limit of 0 gives the most exact one."""
        return self._choice(self._allocator.within_kl(limit) if limit else self._allocator.at_price(0))

    def for_sparsity(self, share: float) -> Choice:
        """Return a choice that skips that share of the blocks' weights, net of any bypass."""
        read = (1 - share) * block_weights(self._config)
        return self._choice(self._allocator.for_saving(1 - read / self._allocator.cost[:, 0].sum().item()))

    def _choice(self, steps: torch.Tensor) -> Choice:
        thresholds = self._thresholds.gather(2, steps.view(-1, len(SITES), 1))[..., 0].tolist()
        layers = [
            {
                site: Rule(THRESHOLD, each, dense_sink=True)
                for site, each in zip(SITES, layer, strict=True)
                if site in spec.sites
            }
            for layer, spec in zip(thresholds, self._config.specs, strict=True)
        ]
        return Choice(Plan(tuple(layers)), total(self._allocator.kl, steps))
