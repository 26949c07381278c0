"""What each layer's neurons do on some text: the spread of their pre-activations, and how often each is used."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from relufy.models.experts import among_all_neurons
from relufy.models.families.table import family_of

BINS = 48
TAIL = 0.001  # of the first batch's values, left beyond each end of a histogram: a few are huge


@dataclass
class Histogram:
    """The bins at the ends take all that lies beyond them."""

    low: float
    high: float
    counts: torch.Tensor


class NeuronWatcher:
    def __init__(self, model: Any) -> None:
        self._model, self._family = model, family_of(model.config)
        self.histograms: list[Histogram] = []
        config = self._family.config
        self._used = torch.zeros(config.layers, config.all_experts * config.expert_size, dtype=torch.float64)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, block in enumerate(self._family.blocks_of(self._model)):
                gate, down = (self._family.readers(block, site)[0] for site in ("up", "down"))
                hooks.enter_context(gate.register_forward_hook(partial(self._bin, layer)))
                hooks.enter_context(down.register_forward_pre_hook(partial(self._count, layer), with_kwargs=True))
            yield

    def served(self) -> list[float]:
        """The share of all uses that falls to each layer's busiest 0, 1, 2... neurons."""
        running = self._used.sort(descending=True).values.sum(0).cumsum(0)
        return [0.0, *(running / running[-1].clamp(min=1)).tolist()]

    def _bin(self, layer: int, gate: object, inputs: object, output: torch.Tensor) -> None:
        values = output.flatten().float().nan_to_num(0, 0, 0)
        if layer == len(self.histograms):
            beyond = int(TAIL * len(values))
            low, high = (values.kthvalue(rank).values.item() for rank in (beyond + 1, len(values) - beyond))
            self.histograms.append(Histogram(min(low, -1e-3), max(high, 1e-3), torch.zeros(BINS, dtype=torch.int64)))
        each = self.histograms[layer]
        bins = ((values - each.low) * (BINS / (each.high - each.low))).clamp_(0, BINS - 1).long()
        each.counts += bins.bincount(minlength=BINS).cpu()

    def _count(self, layer: int, down: object, inputs: tuple[torch.Tensor], options: dict[str, Any]) -> None:
        self._used[layer] += among_all_neurons(inputs[0] != 0, options).flatten(0, -2).count_nonzero(0).cpu()
