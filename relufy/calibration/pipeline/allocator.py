"""The allocator: it picks one option for each item, trading predicted KL against cost at one price.

The KL of separate changes is nearly additive. So if each item minimizes `KL + price * cost` by itself, the total KL is
the least that any choice of that total cost can have.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

LOG_PRICES = -30.0, 10.0  # In base 10, from negligible to far past any use.
BISECTIONS = 32


@dataclass(frozen=True)
class Allocator:
    """Both tables are [items, options]. An option that is not allowed has an infinite KL."""

    kl: torch.Tensor
    cost: torch.Tensor

    def at_price(self, price: float) -> torch.Tensor:
        """Return each item's option."""
        return (self.kl + price * self.cost).argmin(1)

    def prices_around(self, fits: Callable[[torch.Tensor], bool]) -> tuple[float, float]:
        return prices_around(lambda price: fits(self.at_price(price)))

    def within_kl(self, limit: float) -> torch.Tensor:
        return self.at_price(self.prices_around(lambda options: total(self.kl, options) <= limit)[0])

    def for_saving(self, share: float) -> torch.Tensor:
        """Return the options that save as nearly as possible that share of the highest cost, and no more."""
        least = (1 - share - 1e-9) * self.cost.amax(1).sum().item()
        options, cheaper = map(self.at_price, self.prices_around(lambda options: total(self.cost, options) >= least))
        # At one price, items can jump many options at once. They take turns, and the last goes only part of the way.
        room = total(self.cost, options) - least
        for item in (options != cheaper).nonzero()[:, 0].tolist():
            savings = self.cost[item, options[item]] - self.cost[item]
            allowed = (savings <= min(room, savings[cheaper[item]].item())) & self.kl[item].isfinite()
            if allowed.any():
                options[item] = savings.where(allowed, -torch.inf).argmax()
                room -= savings[options[item]].item()
        return options


def prices_around(fits: Callable[[float], bool]) -> tuple[float, float]:
    """Return the highest price that passes `fits`, or else 0, and a price just above it."""
    (low, high), found = LOG_PRICES, 0.0
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        if fits(10**middle):
            low, found = middle, 10**middle
        else:
            high = middle
    return found, 10**high


def total(table: torch.Tensor, options: torch.Tensor) -> float:
    return table.gather(1, options[:, None]).sum().item()
