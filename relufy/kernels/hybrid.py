"""A backend in which a GPU and a CPU compute their partitions of each MLP concurrently. No weights are transferred."""

from dataclasses import replace

import torch

from relufy.kernels import Backend
from relufy.kernels.batch import Batch


class HybridBackend:
    """PowerInfer's split (Song et al., arXiv 2312.12456).

    `cold` holds each layer's neurons from its entry in `splits` up to its entry in `sizes`. `hot` holds everything
    else.
    """

    def __init__(self, hot: Backend, cold: Backend, splits: list[int], sizes: list[int]) -> None:
        self.hot, self.cold, self._splits, self._sizes = hot, cold, splits, sizes
        self.step_tokens, self.linear, self.attention = hot.step_tokens, hot.linear, hot.attention
        self.recurrence = hot.recurrence

    def mlp(
        self, layer: int, x: torch.Tensor, batch: Batch, out: torch.Tensor, predicted: torch.Tensor | None = None
    ) -> None:
        if (split := self._splits[layer]) == self._sizes[layer]:
            return self.hot.mlp(layer, x, batch, out, predicted)
        # The copies are queued before the GPU's partition, so the CPU can start as soon as they arrive.
        cold_x, dense = (each.to("cpu", non_blocking=True, copy=True) for each in (x, batch.dense))
        cold_predicted = None if predicted is None else predicted[:, split:].contiguous().to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None
        if split:
            self.hot.mlp(layer, x, batch, out, None if predicted is None else predicted[:, :split].contiguous())
        cold_out = torch.zeros(x.shape, pin_memory=x.is_cuda)
        if copied:
            copied.synchronize()
        self.cold.mlp(layer, cold_x, replace(batch, dense=dense), cold_out, cold_predicted)
        out += cold_out.to(x.device, non_blocking=True)
