"""Handing out zeros, bits and the head's screen together, at one price in KL for a byte that a token reads."""

from bisect import bisect
from dataclasses import dataclass

import torch

from relufy.calibration.pipeline.sensitivity import STEPS, Sensitivity
from relufy.models.families.family import SITES, site_of

# In nats a token for each byte, from next to nothing to far past any use, a hundredth or so apart.
PRICES = torch.logspace(-20, 0, 4000, dtype=torch.float64).tolist()


@dataclass(frozen=True)
class Choice:
    steps: torch.Tensor  # [layers, sites], the hundredths of zeros
    int8: torch.Tensor  # [layers, matrices] in bool. The others have 4 bits.
    head: int  # a row of `Costs.heads`
    damage: float  # the KL that is foreseen
    skipped: float  # of the blocks' weights


@dataclass(frozen=True)
class Costs:
    """Damage adds up, near enough. So each site chooses alone, and the sum is the least for its bytes."""

    sensitivity: Sensitivity
    matrices: list[str]
    int4_bytes: torch.Tensor  # [layers, matrices]
    int8_bytes: torch.Tensor
    heads: torch.Tensor  # [ways to score the vocabulary, 2]: the KL, and the bytes

    def at_price(self, price: float, steps: torch.Tensor | None = None) -> Choice:
        """Return the choice with the least damage plus price times bytes, among those with these `steps` if given."""
        (damage, _, rounding), live = self.sensitivity, 1 - torch.arange(STEPS, dtype=torch.float64) / STEPS
        sites = torch.tensor([SITES.index(site_of(name)) for name in self.matrices])
        four = rounding[..., None] + price * self.int4_bytes[..., None] * live
        eight = price * self.int8_bytes[..., None] * live
        if steps is None:
            steps = damage.index_add(1, sites, four.minimum(eight)).argmin(2)
        int8 = (eight < four).gather(2, steps[:, sites, None])[..., 0]
        head = int((self.heads[:, 0] + price * self.heads[:, 1]).argmin())
        total = damage.gather(2, steps[..., None]).sum() + rounding[~int8].sum() + self.heads[head, 0]
        skipped = (self.int8_bytes * steps[:, sites]).sum() / self.int8_bytes.sum() / STEPS
        return Choice(steps, int8, head, total.item(), skipped.item())

    def price_for(self, key: str, most: float) -> float:
        """Return the highest price at which that field of the choice is no more than `most`."""
        index = bisect(PRICES, most, key=lambda price: getattr(self.at_price(price), key))
        return PRICES[index - 1] if index else 0.0
