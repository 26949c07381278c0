"""A backend computes a model's projections, attention and MLPs. It holds weights and scratch memory, but no cache."""

from typing import Protocol

import torch

from relufy.formats.weights import Matrix, Norm, Weights
from relufy.kernels.batch import Batch, LayerCache, Rotary


class Backend(Protocol):
    """Activations are contiguous fp32, with a row for each token.

    Activation sparsity is per token, and a row of weights is read once if any token needs it.
    """

    step_tokens: int  # The largest useful number of tokens in a step.

    def linear(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        batch: Batch | None = None,
        wanted: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Normalize `x`, apply the matrix's threshold, and return the matmul, which is added to `out` if that is given.

        Outputs that are not `wanted` ([tokens, outputs], bool) may be left as zeros. Without a `batch`, every token is
        treated as a decode token.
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
        """Cache the tokens' keys and values, and return the attention output, [tokens, heads x head size].

        `qkv` may be overwritten. Groups of heads that are not selected in `heads` ([tokens, KV heads], bool) give
        zeros.
        """

    def recurrence(
        self, layer: int, projected: torch.Tensor, table: torch.Tensor, states: torch.Tensor
    ) -> torch.Tensor:
        """Advance the states of a recurrent layer in place, and return its mixer's output, [tokens, width].

        `projected` is the output of `qkv`, and may be overwritten. `table` is `Batch.state_table`.
        """

    def mlp(
        self, layer: int, x: torch.Tensor, batch: Batch, out: torch.Tensor, predicted: torch.Tensor | None = None
    ) -> None:
        """Add the MLP's output to `out`, which may be `x`. Only `predicted` neurons ([tokens, neurons], bool) count.

        A mixture must route its tokens first, so it completes the prediction itself. Its `predicted` is the input of
        the predictor's last matrix, before any `last_norm`, with a row for each decode token.
        """


def make_backend(
    name: str, weights: Weights, dtype: torch.dtype, dense: bool = False, autotune: bool = False
) -> Backend:
    """Return the backend of that name, for a KV cache in `dtype`."""
    if name == "cpu":
        from relufy.kernels.cpu.backend import CpuBackend  # Numba is imported after torch, to share its OpenMP runtime.

        return CpuBackend(weights, dense)
    if name == "triton":
        from relufy.kernels.triton.backend import TritonBackend

        return TritonBackend(weights, dtype, dense, autotune)

    from relufy.kernels.reference import ReferenceBackend

    return ReferenceBackend(weights)
