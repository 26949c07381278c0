"""Copies between the host and a GPU that batch many small arrays, and wait for the device as rarely as possible."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

ALIGNMENT = 16  # In bytes. Triton compiles another variant of a kernel for a pointer that is aligned to less.


class InputBuffer:
    """Host arrays and their device tensors, each side in one allocation, so that a single copy updates them all."""

    def __init__(self, arrays: Sequence[np.ndarray], device: torch.device) -> None:
        *starts, size = accumulate((each.nbytes + -each.nbytes % ALIGNMENT for each in arrays), initial=0)
        self._host, self._device = np.empty(size, np.uint8), torch.empty(size, dtype=torch.uint8, device=device)
        self.arrays: list[np.ndarray] = []
        self.tensors: list[torch.Tensor] = []
        for start, given in zip(starts, arrays, strict=True):
            span = slice(start, start + given.nbytes)
            array = self._host[span].view(given.dtype).reshape(given.shape)
            array[...] = given
            self.arrays.append(array)
            self.tensors.append(self._device[span].view(torch.from_numpy(array).dtype).view(given.shape))

    def upload(self) -> None:
        """Queue a copy of `arrays` to `tensors` without waiting for the device. `arrays` may be changed at once."""
        # Only a copy from pinned memory is asynchronous. torch reuses this allocation once the copy has run.
        staging = torch.empty(len(self._host), dtype=torch.uint8, pin_memory=self._device.is_cuda)
        staging.numpy()[:] = self._host
        self._device.copy_(staging, non_blocking=True)


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """Return the arrays as tensors on the device, without waiting for it. On a CPU they share the arrays' memory."""
    if device.type != "cuda":
        return [torch.from_numpy(each) for each in arrays]
    buffer = InputBuffer(arrays, device)
    buffer.upload()
    return buffer.tensors


def download(tensors: Sequence[torch.Tensor]) -> list[np.ndarray]:
    """Return the tensors as arrays, with one synchronization for all of them."""
    if not tensors[0].is_cuda:
        return [each.numpy() for each in tensors]
    copies = [torch.empty(each.shape, dtype=each.dtype, pin_memory=True) for each in tensors]
    for copy, tensor in zip(copies, tensors, strict=True):
        copy.copy_(tensor, non_blocking=True)
    torch.cuda.current_stream(tensors[0].device).synchronize()
    return [each.numpy() for each in copies]
