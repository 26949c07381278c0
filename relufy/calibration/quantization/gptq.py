"""Rounding a matrix to 8 bits, or to fewer with each input's error made up for by the inputs that follow.

The second is GPTQ (Frantar et al., arXiv 2210.17323) in the form of QuIP's LDLQ (Chee et al., arXiv 2307.13304), which
needs one Cholesky factor and no inverse.
"""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
import torch

from relufy.calibration.pipeline.gram import damped_root
from relufy.calibration.quantization.codebook import CODEBOOK, best_scales, round_inputs
from relufy.calibration.quantization.hessians import Hessian
from relufy.errors import JobStopped
from relufy.formats.assembly import Tensors
from relufy.formats.manifest import IN_OUT
from relufy.formats.packing import GROUP, Packing, in_groups
from relufy.jit import share_threads_with_numba
from relufy.models.families.family import site_of

# Added to the diagonal, so that a short text's chance correlations go unused: a share of the input's own energy, and
# the median energy times PULL over the tokens per input. At 2 tokens per input, `down` of SmolLM2-135M had up to 1.5x
# the error of plain rounding on other text without the second, and at most 0.98x with it.
DAMPING, PULL = 0.05, 3.0
FEWEST_TOKENS_PER_INPUT = 0.25  # An expert that the text reaches less often than this is rounded plainly.
BLOCK = 128  # inputs rounded between two matrix products
SLAB_ROWS, SLAB_COLUMNS = 1024, 8192


def to_int8(matrix: torch.Tensor, grouped: bool = True) -> torch.Tensor:
    """Packed rows. Plain rounding loses next to nothing at 8 bits."""
    packing, packed = Packing(matrix.shape[1], grouped=grouped), []
    for slab in matrix.split(SLAB_ROWS):
        groups = in_groups(slab.float())
        scales = (groups.abs().amax(2 if grouped else (1, 2), keepdim=True) / 127).half()
        codes = (groups / scales).nan_to_num(0).round().clamp(-127, 127)
        packed.append(packing.pack(codes.to(torch.int8), scales[..., 0]))
    return torch.cat(packed)


def has_massive_input(hessian: torch.Tensor) -> bool:
    """Whether one input far outweighs all the ordinary ones together, so that none can make up for its error.

    A few `down` matrices have one, at a text's first token. In SmolLM2-135M, two of them caused half of int4's KL.
    """
    energy = hessian.diagonal(dim1=-2, dim2=-1)
    return bool(energy.max() > 10 * energy.shape[-1] * energy.quantile(0.9))


class Gptq:
    """For one site: the order in which its inputs are rounded, and how much of each one's error the later ones take."""

    def __init__(self, hessian: torch.Tensor, tokens: int) -> None:
        energy = hessian.diagonal()
        if not energy.isfinite().all():
            raise JobStopped("The text gave activations that are not finite. The model's weights may be damaged.")
        # The busiest go first, while there are many left to make up for them. The factor runs the other way.
        rising = energy.argsort(stable=True)
        size = (energy[rising] + PULL * len(energy) / tokens * energy.median() + 1e-30).sqrt()
        correlations = hessian[rising][:, rising].div_(size).div_(size[:, None])
        correlations.diagonal().fill_(1)
        factor = damped_root(correlations, DAMPING).mul_(size[:, None])
        self.order, self._feedback = rising.flip(0).cpu(), factor.div_(factor.diagonal().clone()).flip(0, 1)

    def to_int4(self, matrix: torch.Tensor, in_out: bool) -> torch.Tensor:
        """Packed rows, for CODEBOOK. An input's row gets its scales when its turn comes; an output's, beforehand."""
        share_threads_with_numba()
        packing, back = Packing(matrix.shape[1], CODEBOOK), self.order.argsort()
        if not in_out:
            stored = in_groups(matrix.float())
            fixed = torch.from_numpy(best_scales(stored.flatten(0, 1).numpy())).view(stored.shape[:2])
            weights = in_groups(matrix.float().T[self.order]).flatten(1)
            codes = self._round(weights, in_groups(fixed.T).flatten(1)[self.order // GROUP])
            return packing.pack(in_groups(codes[back].T[: len(matrix)]), fixed)
        parts = []
        for slab in matrix.split(SLAB_COLUMNS, 1):  # Outputs are rounded independently, and a head has very many.
            groups = in_groups(slab[self.order].float())
            scales = torch.zeros(groups.shape[:2])
            parts.append((self._round(groups.flatten(1), scales).view(groups.shape), scales))
        codes, scales = (torch.cat(each, 1) for each in zip(*parts, strict=True))
        return torch.cat([packing.pack(codes[rows], scales[rows]) for rows in back.split(SLAB_ROWS)])

    def moved(self, weights: torch.Tensor, scales: torch.Tensor, codebook: torch.Tensor) -> torch.Tensor:
        """Return [in, out] weights over their scales, each as it stands just before it is rounded to `codebook`."""
        errors, scales, edges = weights[self.order], scales[self.order], (codebook[1:] + codebook[:-1]) / 2
        moved = torch.empty_like(errors)
        for start in range(0, len(errors), BLOCK):
            block = slice(start, start + BLOCK)
            wanted = errors[block].addmm(self._feedback[:start, block].T, errors[:start])
            for row, own in enumerate(wanted, start):
                moved[row] = own.addmv(errors[start:row].T, self._feedback[start:row, row]) / scales[row]
                errors[row] -= codebook[torch.bucketize(moved[row], edges)] * scales[row]
        return moved[self.order.argsort()]

    def _round(self, weights: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Codes for [in, out] weights in the order of rounding. `scales` is filled in, unless it has one a weight."""
        errors, codes = weights.to(self._feedback.device), torch.empty(weights.shape, dtype=torch.int8)
        for start in range(0, len(weights), BLOCK):
            block = slice(start, start + BLOCK)
            own = errors[block].to("cpu", copy=True)
            wanted = errors[block].addmm(self._feedback[:start, block].T, errors[:start]).cpu()
            within = np.ascontiguousarray(self._feedback[block, block].cpu().numpy())
            round_inputs(own.numpy(), wanted.numpy(), within, scales[block].numpy(), codes[block].numpy())
            errors[block] = own
        return codes


class SiteGptq:
    """`Gptq` for the matrices of one site, each of which may hold many experts."""

    def __init__(self, hessian: Hessian) -> None:
        self._each, (experts, inputs, _) = list[Gptq](), hessian.sums.shape
        for sums, tokens in zip(*hessian, strict=True):
            seldom = experts > 1 and tokens < FEWEST_TOKENS_PER_INPUT * inputs
            self._each.append(Gptq(torch.eye(inputs, device=sums.device), 1) if seldom else Gptq(sums, tokens))

    def to_int4(self, matrix: torch.Tensor, in_out: bool) -> torch.Tensor:
        parts = self._parts(matrix) if in_out else ((self._each[0], each) for each in matrix.split(SLAB_COLUMNS))
        return torch.cat([gptq.to_int4(part, in_out) for gptq, part in parts])

    def moved(self, weights: torch.Tensor, scales: torch.Tensor, codebook: torch.Tensor) -> torch.Tensor:
        pairs = zip(self._parts(weights), self._parts(scales), strict=True)
        return torch.cat([gptq.moved(part, own, codebook) for (gptq, part), (_, own) in pairs])

    def _parts(self, in_out: torch.Tensor) -> Iterator[tuple[Gptq, torch.Tensor]]:
        return zip(cycle(self._each), in_out.split(len(self._each[0].order)))


def in_int8(tensors: Tensors, layouts: dict[str, str] | None) -> Tensors:
    """Return a layer's tensors with its matrices packed, or without `layouts`, the outer ones."""
    matrices = layouts or [name for name, tensor in tensors.items() if tensor.ndim == 2]
    return tensors | {name: to_int8(tensors[name]) for name in matrices}


def in_int4(tensors: Tensors, layouts: dict[str, str], hessians: dict[str, Hessian]) -> Tensors:
    """Return a layer's tensors with its matrices packed. Those that have a massive input keep 8 bits."""
    packed = dict(tensors)
    for site, hessian in hessians.items():
        gptq = None if has_massive_input(hessian.sums) else SiteGptq(hessian)
        for name in (name for name in layouts if site_of(name) == site):
            if gptq:
                packed[name] = gptq.to_int4(tensors[name], layouts[name] == IN_OUT)
                packed[f"{name}.levels"] = CODEBOOK.clone()
            else:
                packed[name] = to_int8(tensors[name])
    return packed
