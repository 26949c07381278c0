"""Measuring activation sparsity: the fraction of exact zeros at each site."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager
from statistics import fmean
from typing import Any

import torch

from relufy.evaluation.activations import GATE, Activations, observing
from relufy.models.block import Block
from relufy.models.cost import Sparsity
from relufy.models.plan import DRELU, Plan
from relufy.models.spec import SITES


def mean_by_site(layers: Sparsity) -> dict[str, float]:
    """Return each site's sparsity, averaged over the layers that have it."""
    return {site: fmean(layer[site] for layer in layers if site in layer) for site in SITES}


class ZeroCounter:
    """Counts the zeros at each site. For each of `spans`, it also counts the neurons unused by that many tokens."""

    def __init__(self, plan: Plan, spans: tuple[int, ...] = ()) -> None:
        self.spans = spans
        # Under dReLU, `up` adds zeros of its own after its rows were read, so the gate's are counted separately.
        self.names: tuple[str, ...] = (*SITES, GATE) if plan.kind == DRELU else SITES
        # layer -> name or span -> (nonzero values, all values)
        self._counts = defaultdict[int, dict[str | int, tuple[Any, int]]](dict)

    def watching(self, blocks: Iterable[Block], seq_len: int = 1) -> AbstractContextManager[None]:
        return observing(blocks, self, seq_len)

    def observe(self, activations: Activations) -> None:
        self._add(activations.layer, activations.name, activations.values)
        if activations.name == "down" and self.spans:
            used = activations.by_neuron()
            for span in (each for each in self.spans if each <= used.shape[1]):
                self._add(activations.layer, span, used.unfold(1, span, span).any(-1))

    def layers(self) -> list[dict[str, float]]:
        """Return the sparsity by site of each layer that was observed."""
        shares, by_layer = {name: iter(self._sparsity(name)) for name in self.names}, sorted(self._counts.items())
        return [{name: next(shares[name]) for name in self.names if name in counts} for _, counts in by_layer]

    def aggregated(self) -> dict[int, list[float]]:
        """Return each layer's aggregated sparsity, by span."""
        return {span: shares for span in self.spans if (shares := self._sparsity(span))}

    def _add(self, layer: int, key: str | int, mask: torch.Tensor) -> None:
        nonzero, total = self._counts[layer].get(key, (0, 0))
        self._counts[layer][key] = nonzero + mask.count_nonzero(), total + mask.numel()

    def _sparsity(self, key: str | int) -> list[float]:
        counts = [by_key[key] for _, by_key in sorted(self._counts.items()) if key in by_key]
        # One transfer from the device serves all layers.
        nonzeros = torch.stack([nonzero for nonzero, _ in counts]).tolist() if counts else []
        return [(total - nonzero) / total for nonzero, (_, total) in zip(nonzeros, counts, strict=True)]
