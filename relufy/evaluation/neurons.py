"""Statistics of each layer's neurons: a histogram of their pre-activations, and how often each one is active."""

from dataclasses import dataclass

import torch

from relufy.evaluation.activations import PREACTIVATION, Activations

BINS = 48
TAIL = 0.001  # The fraction of the first batch that lies beyond each end of a histogram, since outliers are huge.


@dataclass
class Histogram:
    """The first and last bins also count the values outside the range."""

    low: float
    high: float
    counts: torch.Tensor


class NeuronStatistics:
    names: tuple[str, ...] = (PREACTIVATION, "down")

    def __init__(self) -> None:
        self.histograms: dict[int, Histogram] = {}  # By layer.
        self._active: dict[int, torch.Tensor] = {}  # By layer, the number of tokens that activated each neuron.

    def observe(self, activations: Activations) -> None:
        if activations.name == PREACTIVATION:
            self._bin(activations.layer, activations.values)
        else:
            counts = activations.by_neuron().flatten(0, 1).count_nonzero(0).cpu()
            self._active[activations.layer] = counts + self._active.get(activations.layer, 0)

    def hottest_share(self, percent: int) -> float:
        """Return the share of all activations that come from the hottest `percent` of each layer's neurons."""
        layers = self._active.values()
        hottest = sum(int(counts.topk(percent * len(counts) // 100).values.sum()) for counts in layers)
        return hottest / max(1, sum(int(counts.sum()) for counts in layers))

    def _bin(self, layer: int, values: torch.Tensor) -> None:
        values = values.flatten().float().nan_to_num(0, 0, 0)
        if layer not in self.histograms:
            beyond = int(TAIL * len(values))
            low, high = (values.kthvalue(rank).values.item() for rank in (beyond + 1, len(values) - beyond))
            self.histograms[layer] = Histogram(min(low, -1e-3), max(high, 1e-3), torch.zeros(BINS, dtype=torch.int64))
        each = self.histograms[layer]
        bins = ((values - each.low) * (BINS / (each.high - each.low))).clamp_(0, BINS - 1).long()
        each.counts += bins.bincount(minlength=BINS).cpu()
