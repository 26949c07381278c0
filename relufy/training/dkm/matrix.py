"""One of the runtime's matrices as clustered weights: where they start, what they give in training, and their codes."""

from collections.abc import Iterable

import torch
from torch import nn

from relufy.calibration.quantization.gptq import SiteGptq
from relufy.formats.packing import Packing, in_groups
from relufy.training.dkm.kmeans import nearest, settled, soft_weights

# The softmax's temperature, over the squared step between two centroids. It falls from the first to the second, so that
# taking the nearest centroid at the end changes next to nothing.
WARM, COLD = 0.1, 0.005
FACTORS_TRIED = 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 3.0
SCALE_RATE = 0.25  # the scales' logarithms are stored over this, so that Adam moves them so much more slowly
# A weight starts at most this share of a step from its centroid. Nearer the edge, a soft mix would undo its rounding.
REACH = 0.4


class ClusteredMatrix(nn.Module):
    """`matrix`, in the runtime's layout, as error-compensated rounding would leave it. `energy` is each input's.

    `weights` are in units of their row's scale times their column's. With the first alone, an MLP of SmolLM2-135M had
    a quarter more error: a few outputs of `down` have far larger weights than the rest.
    """

    centroids: torch.Tensor  # from which each k-means starts

    def __init__(self, matrix: torch.Tensor, in_out: bool, bits: int, energy: torch.Tensor, gptq: SiteGptq) -> None:
        super().__init__()
        columns = _sizes(matrix / _sizes(matrix, 1), 0)
        rows = _sizes(matrix / columns, 1)
        centroids = _lloyd(matrix / rows / columns, bits)
        rows *= _best_factors(matrix / rows / columns, centroids, columns.square() * (1 if in_out else energy))
        if in_out:
            moved = gptq.moved(matrix, rows * columns, centroids)
        else:
            moved = gptq.moved(matrix.T, (rows * columns).T, centroids).T.contiguous()
        entries, reach = centroids[nearest(moved, centroids)], REACH * centroids.diff().min()
        self.weights = nn.Parameter((entries + (moved - entries).clamp(-reach, reach)).cpu())
        self.log_rows, self.log_columns = (
            nn.Parameter(each.flatten().log().cpu() / SCALE_RATE) for each in (rows, columns)
        )
        self.register_buffer("centroids", centroids.cpu())
        self._step = centroids.diff().median().item()

    def forward(self, share_done: float) -> torch.Tensor:
        scales = (self.log_rows * SCALE_RATE).exp(), (self.log_columns * SCALE_RATE).exp()
        return soft_weights(self.weights, *scales, self.centroids, self._temperature(share_done))

    def packed(self, parameters: Iterable[torch.Tensor]) -> tuple[torch.Tensor, Packing]:
        """From its own parameters, whole and on the CPU. Each weight takes its nearest centroid."""
        weights, *logs = (each.detach() for each in parameters)
        rows, columns = ((each * SCALE_RATE).exp() for each in logs)
        centroids = settled(weights, self.centroids.cpu(), self._temperature(1)).sort().values
        unit = centroids.abs().max().clamp(min=1e-6) / 127
        # The columns' scales are fp32, so they take the unit: in fp16, a small row's would lose its precision.
        packing = Packing(len(columns), (centroids / unit).round().to(torch.int8), False, columns * unit)
        codes = nearest(weights.bfloat16().float(), centroids).to(torch.int8)
        return packing.pack(in_groups(codes), rows[:, None]), packing

    def _temperature(self, share_done: float) -> float:
        return WARM * (COLD / WARM) ** share_done * self._step**2


def _sizes(matrix: torch.Tensor, dimension: int) -> torch.Tensor:
    return matrix.square().mean(dimension, keepdim=True).sqrt().clamp(min=1e-12)


def _best_factors(units: torch.Tensor, centroids: torch.Tensor, worth: torch.Tensor) -> torch.Tensor:
    """For each row's scale. A larger one is coarser, but reaches a few large weights in columns of great `worth`."""
    errors = [
        (units - factor * centroids[nearest(units / factor, centroids)]).square_().mul_(worth).sum(1, keepdim=True)
        for factor in FACTORS_TRIED
    ]
    return units.new_tensor(FACTORS_TRIED)[torch.stack(errors).argmin(0)]


def _lloyd(weights: torch.Tensor, bits: int) -> torch.Tensor:
    """Plain k-means, from the spacing that is best for many entries on a Gaussian: the quantiles of a wider one."""
    quantiles = (torch.arange(2**bits, device=weights.device) + 0.5) / 2**bits
    return settled(weights, 1.5 * torch.special.ndtri(quantiles), temperature=1e-3, iterations=20)
