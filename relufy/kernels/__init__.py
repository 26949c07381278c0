"""A backend computes a model's projections, attention and MLPs. It holds weights and scratch memory, but no cache."""

from typing import Protocol

import torch

from relufy.formats.weights import Matrix, Norm, Weights
from relufy.kernels.batch import Batch, LayerCache, Rotary


class Backend(Protocol):
    """Activations are contiguous fp32, with a row for each token. Each token keeps its own zeros, and a row of weights
    is read once if any token needs it.
    """

    step_tokens: int  # The most tokens that it is worth giving to one step.

    def linear(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        batch: Batch | None = None,
        wanted: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Norm `x`, apply the matrix's threshold, and return the product, which is added to `out` if there is one.

        Outputs that are not `wanted` ([tokens, outputs], bool) may be left as zeros. Without a `batch`, every token
        is taken to be a decoded one.
        """

    def attention(
        self,
        layer: int,
        qkv: torch.Tensor,
        batch: Batch,
        rotary: Rotary,
        cache: LayerCache,
        heads: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Store the tokens' keys and values, and return their attention's output, [tokens, heads x head size].

        `qkv` may be overwritten. Groups of heads that are not among `heads` ([tokens, KV heads], bool) give zeros.
        """

    def mlp(
        self, layer: int, x: torch.Tensor, batch: Batch, out: torch.Tensor, predicted: torch.Tensor | None = None
    ) -> None:
        """Add the MLP's output to `out`, which may be `x`. Only `predicted` neurons ([tokens, neurons], bool) may fire.

        A mixture has yet to choose its experts, so it finishes the prediction itself. Its `predicted` is the input of
        the predictor's last matrix, before any `last_norm`, with a row for each decoded token.
        """


def make_backend(
    name: str, weights: Weights, dtype: torch.dtype, dense: bool = False, autotune: bool = False
) -> Backend:
    """Return the backend of that name, for a KV cache in `dtype`."""
    if name == "cpu":
        from relufy.kernels.cpu.backend import CpuBackend  # Numba follows torch, so that both share one OpenMP runtime.

        return CpuBackend(weights, dtype, dense)
    if name == "triton":
        from relufy.kernels.triton.backend import TritonBackend

        return TritonBackend(weights, dtype, dense, autotune)

    from relufy.kernels.reference import ReferenceBackend

    return ReferenceBackend(weights)
