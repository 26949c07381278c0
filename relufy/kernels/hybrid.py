"""A GPU and a CPU that compute their partitions of each MLP at the same time. No weights pass between them."""

from collections.abc import Sequence

import torch

from relufy.kernels import Backend


class HybridBackend:
    """`hot` has everything but each layer's neurons from its `split` on. `cold` has those, numbered from 0."""

    def __init__(self, hot: Backend, cold: Backend, splits: Sequence[int]) -> None:
        self._hot, self._cold, self._splits = hot, cold, splits

    def attention(
        self,
        layer: int,
        x: torch.Tensor,
        out: torch.Tensor,
        positions: torch.Tensor,
        groups: torch.Tensor | None = None,
    ) -> None:
        self._hot.attention(layer, x, out, positions, groups)

    def mlp(
        self, layer: int, x: torch.Tensor, out: torch.Tensor, neurons: range, mask: torch.Tensor | None = None
    ) -> None:
        split = self._splits[layer]
        hot, cold = (
            range(neurons.start, min(neurons.stop, split)),
            range(max(neurons.start - split, 0), neurons.stop - split),
        )
        if not cold:
            return self._hot.mlp(layer, x, out, hot, mask)
        # The copies are queued before the GPU's share, so the CPU can start as soon as they arrive.
        cold_x = x.to("cpu", non_blocking=True, copy=True)
        cold_mask = None if mask is None else mask[:, split:].to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None
        self._hot.mlp(layer, x, out, hot, mask)
        share = torch.zeros(x.shape, pin_memory=x.is_cuda)
        if arrival:
            arrival.synchronize()
        self._cold.mlp(layer, cold_x, share, cold, cold_mask)
        out += share.to(x.device, non_blocking=True)

    def queries(self, layer: int, x: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        return self._hot.queries(layer, x, position)

    def predict(self, layer: int, kind: str, x: torch.Tensor) -> torch.Tensor:
        return self._hot.predict(layer, kind, x)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        return self._hot.logits(x)
