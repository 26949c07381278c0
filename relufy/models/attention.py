"""The choice of torch's attention kernel for transformers models whose inputs keep changing shape."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """On sm_90 torch prefers cuDNN, which builds a plan for each new shape. The other fused kernels need none."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)
