"""A backend computes a block's attention and MLP sublayers, and the head."""

from typing import Protocol

import torch

from relufy.formats.weights import Weights
from relufy.kernels.cache import Cache


class Backend(Protocol):
    """`x` is the residual stream, [tokens, width] in fp32. A sublayer norms it and adds to `out`, which may be `x`."""

    def attention(
        self,
        layer: int,
        x: torch.Tensor,
        out: torch.Tensor,
        positions: torch.Tensor,
        groups: torch.Tensor | None = None,
    ) -> None:
        """Fill the cache at `positions`, which ascend. A token attends to the filled slots of its window.

        A lone token may be held to some `groups` of heads ([KV heads], bool). Those first get the keys and values that
        they lack, from position `cache.known` on, out of `cache.recent`.
        """

    def mlp(
        self, layer: int, x: torch.Tensor, out: torch.Tensor, neurons: range, mask: torch.Tensor | None = None
    ) -> None:
        """Add the share of those `neurons` that `mask` ([tokens, all neurons], bool) lets through.

        The bias of `down` goes with neuron 0, so the shares of ranges that tile the layer add up to the whole.
        """

    def queries(self, layer: int, x: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        """Those with which one token would attend, [heads, head size]. The cache is left alone."""

    def predict(self, layer: int, kind: str, x: torch.Tensor) -> torch.Tensor:
        """What the layer's predictor chooses for one token: [1, units] in bool, valid until the next of its kind."""

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        """The last token's, before any cap, and valid until the next call."""


def make_backend(name: str, weights: Weights, cache: Cache, dense: bool = False, autotune: bool = False) -> Backend:
    if name == "cpu":
        from relufy.kernels.cpu.backend import CpuBackend  # after torch, so both share one OpenMP runtime

        return CpuBackend(weights, cache, dense)
    if name == "triton":
        from relufy.kernels.triton.backend import TritonBackend

        return TritonBackend(weights, cache, dense, autotune)

    from relufy.kernels.reference import ReferenceBackend

    return ReferenceBackend(weights, cache)
