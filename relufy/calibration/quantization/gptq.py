"""GPTQ (Frantar et al., arXiv 2210.17323): each input's quantization error is compensated by the inputs after it.

It has the form of QuIP's LDLQ (Chee et al., arXiv 2307.13304), which needs one Cholesky factor and no inverse.
"""

from collections.abc import Iterator
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch

from relufy.calibration.gram import damped_cholesky
from relufy.calibration.quantization.codebook import CODEBOOK, best_scales, quantize_rows
from relufy.errors import JobStopped
from relufy.formats.weight_formats import GROUP, Codebook, count_groups, in_groups
from relufy.formats.weights import Matrix
from relufy.jit import share_threads_with_numba

# The Hessian's diagonal is damped, so that a short text's chance correlations go unused: by DAMPING of each entry, and
# by its median times PRIOR_TOKENS over the tokens per input. At 2 tokens per input, `down` of SmolLM2-135M had up to
# 1.5x the error of round-to-nearest on other text without the second term, and at most 0.98x with it.
DAMPING, PRIOR_TOKENS = 0.05, 3.0
MIN_TOKENS_PER_INPUT = 0.25  # An expert that gets fewer tokens than this is rounded to nearest.
BLOCK = 128  # Inputs that are quantized between two matmuls.
SLAB_COLUMNS = 8192


class Hessian(NamedTuple):
    """A mixture has one for each expert at `down`. Its experts share that of `up`, so all tokens count for each."""

    sums: torch.Tensor  # XᵀX, [1 or experts, inputs, inputs]
    tokens: list[int]


def has_massive_input(hessian: torch.Tensor) -> bool:
    """Return whether one input far outweighs all the ordinary ones together, so that none can compensate its error.

    A few `down` matrices have one, at a sequence's first token. In SmolLM2-135M, two of them caused half of int4's KL.
    """
    energy = hessian.diagonal(dim1=-2, dim2=-1)
    return bool(energy.max() > 10 * energy.shape[-1] * energy.quantile(0.9))


class Gptq:
    """For one Hessian: the order in which inputs are quantized, and how much of each one's error later inputs take."""

    def __init__(self, hessian: torch.Tensor, tokens: int) -> None:
        energy = hessian.diagonal()
        if not energy.isfinite().all():
            raise JobStopped("The text gave activations that are not finite. The model's weights may be damaged.")
        # Activation order: the largest inputs go first. The Cholesky factor is computed in the reverse order.
        rising = energy.argsort(stable=True)
        scale = (energy[rising] + PRIOR_TOKENS * len(energy) / tokens * energy.median() + 1e-30).sqrt()
        factor = hessian[rising[:, None], rising].div_(scale).div_(scale[:, None])
        factor.diagonal().fill_(1)
        factor = damped_cholesky(factor, DAMPING).mul_(scale[:, None])
        self.order, self._feedback = rising.flip(0).cpu(), factor.div_(factor.diagonal().clone()).flip(0, 1)

    def to_int4(self, matrix: torch.Tensor, in_out: bool) -> Matrix:
        """An [in, out] row gets its scales when it is quantized. [out, in] rows get theirs beforehand."""
        share_threads_with_numba()
        int4 = Codebook(matrix.shape[1], CODEBOOK)
        if not in_out:
            stored = in_groups(matrix.float())
            fixed = torch.from_numpy(best_scales(stored.flatten(0, 1).numpy())).view(stored.shape[:2])
            weights = in_groups(matrix.float().T[self.order]).flatten(1)
            codes = self._quantize(weights, in_groups(fixed.T).flatten(1)[self.order // GROUP])
            return Matrix(int4.pack(in_groups(codes[self.order.argsort()].T[: len(matrix)]), fixed), int4)
        codes = torch.empty(len(matrix), count_groups(matrix.shape[1]), GROUP, dtype=torch.int8)
        scales = torch.zeros(codes.shape[:2])
        for start in range(0, matrix.shape[1], SLAB_COLUMNS):  # Outputs are independent, and an LM head has very many.
            groups = in_groups(matrix[self.order, start : start + SLAB_COLUMNS].float())
            span, own = slice(start // GROUP, (start + SLAB_COLUMNS) // GROUP), torch.zeros(groups.shape[:2])
            codes[self.order, span] = self._quantize(groups.flatten(1), own).view(groups.shape)
            scales[self.order, span] = own
        return Matrix(int4.pack(codes, scales), int4)

    def error_compensated_weights(
        self, weights: torch.Tensor, scales: torch.Tensor, codebook: torch.Tensor
    ) -> torch.Tensor:
        """Return [in, out] weights divided by their scales, each as it is just before it is rounded to `codebook`."""
        errors, scales, edges = weights[self.order], scales[self.order], (codebook[1:] + codebook[:-1]) / 2
        result = torch.empty_like(errors)
        for start in range(0, len(errors), BLOCK):
            block = slice(start, start + BLOCK)
            wanted = errors[block].addmm(self._feedback[:start, block].T, errors[:start])
            for row, own in enumerate(wanted, start):
                result[row] = own.addmv(errors[start:row].T, self._feedback[start:row, row]) / scales[row]
                errors[row] -= codebook[torch.bucketize(result[row], edges)] * scales[row]
        return result[self.order.argsort()]

    def _quantize(self, weights: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Return the codes of [in, out] weights that are in `order`. Scales by group are filled in."""
        errors, codes = weights.to(self._feedback.device), torch.empty(weights.shape, dtype=torch.int8)
        for start in range(0, len(weights), BLOCK):
            block = slice(start, start + BLOCK)
            own = errors[block].to("cpu", copy=True)
            wanted = errors[block].addmm(self._feedback[:start, block].T, errors[:start]).cpu()
            within = np.ascontiguousarray(self._feedback[block, block].cpu().numpy())
            quantize_rows(own.numpy(), wanted.numpy(), within, scales[block].numpy(), codes[block].numpy())
            errors[block] = own
        return codes


class SiteGptq:
    """`Gptq` for the matrices of one site, each of which may hold many experts."""

    def __init__(self, hessian: Hessian) -> None:
        self._each, (experts, inputs, _) = list[Gptq](), hessian.sums.shape
        for sums, tokens in zip(*hessian, strict=True):
            rare = experts > 1 and tokens < MIN_TOKENS_PER_INPUT * inputs
            self._each.append(Gptq(torch.eye(inputs, device=sums.device), 1) if rare else Gptq(sums, tokens))

    def to_int4(self, matrix: torch.Tensor, in_out: bool) -> Matrix:
        parts = self._parts(matrix) if in_out else ((self._each[0], each) for each in matrix.split(SLAB_COLUMNS))
        quantized = [gptq.to_int4(part, in_out) for gptq, part in parts]
        return Matrix(torch.cat([each.weight for each in quantized]), quantized[0].format)

    def error_compensated_weights(
        self, weights: torch.Tensor, scales: torch.Tensor, codebook: torch.Tensor
    ) -> torch.Tensor:
        pairs = zip(self._parts(weights), self._parts(scales), strict=True)
        return torch.cat([gptq.error_compensated_weights(part, own, codebook) for (gptq, part), (_, own) in pairs])

    def _parts(self, in_out: torch.Tensor) -> Iterator[tuple[Gptq, torch.Tensor]]:
        return zip(cycle(self._each), in_out.split(len(self._each[0].order)))
