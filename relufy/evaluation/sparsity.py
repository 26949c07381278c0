"""Measuring activation sparsity: the share of exact zeros that reach each site."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from relufy.models.experts import among_all_neurons
from relufy.models.families.family import SITES
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.models.plan import DRELU


class ZeroCounter:
    """Tallies zeros while `watching`. With `spans`, also the neurons that a whole span of tokens left unused."""

    def __init__(self, model: Any, spans: tuple[int, ...] = ()) -> None:
        self._model, self._spans = model, spans
        self._family = family_of(model.config)
        # Under dReLU, `up` makes zeros of its own, after its rows were read. So the gate's are counted apart.
        self.names = (*SITES, "gate") if history_of(model.config).plan.kind == DRELU else SITES
        # (layer, site or span) -> (zeros, values)
        self._tally: dict[tuple[int, str | int], tuple[Any, int]] = {}

    @contextmanager
    def watching(self, seq_len: int) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, block in enumerate(self._family.blocks_of(self._model)):
                for site in SITES:
                    reader = self._family.readers(block, site)[0]
                    count = partial(self._count, layer, site, seq_len)
                    hooks.enter_context(reader.register_forward_pre_hook(count, with_kwargs=True))
                if "gate" in self.names:
                    activation = block.get_submodule(self._family.activation)
                    hooks.enter_context(activation.register_forward_hook(partial(self._count_gate, layer)))
            yield

    def _count_gate(self, layer: int, activation: object, inputs: object, output: torch.Tensor) -> None:
        self._add((layer, "gate"), output == 0)

    def _count(
        self, layer: int, site: str, seq_len: int, reader: object, inputs: tuple[torch.Tensor], options: dict[str, Any]
    ) -> None:
        zero = (inputs[0] == 0).view(-1, seq_len, inputs[0].shape[-1])  # OPT's MLP flattens the batch
        self._add((layer, site), zero)
        if site == "down" and self._spans:
            unused = ~among_all_neurons(~zero, options)
            for span in (each for each in self._spans if each <= seq_len):
                self._add((layer, span), unused.unfold(1, span, span).all(-1))

    def _add(self, key: tuple[int, str | int], zero: torch.Tensor) -> None:
        zeros, values = self._tally.get(key, (0, 0))
        self._tally[key] = zeros + zero.count_nonzero(), values + zero.numel()

    def _shares(self, name: str | int) -> list[float]:
        return [int(zeros) / values for (_, key), (zeros, values) in self._tally.items() if key == name]

    def layers(self) -> list[dict[str, float]]:
        by_layer = zip(*map(self._shares, self.names), strict=True)
        return [dict(zip(self.names, shares, strict=True)) for shares in by_layer]

    def sites(self) -> dict[str, float]:
        return {site: sum(shares) / len(shares) for site in SITES if (shares := self._shares(site))}

    def aggregated(self) -> dict[int, list[float]]:
        """Return each layer's aggregated sparsity, by span."""
        return {span: shares for span in self._spans if (shares := self._shares(span))}
