"""One of the runtime's matrices as clustered weights: initialization, soft weights for training, and packing."""

from collections.abc import Iterable

import torch
from torch import nn

from relufy.calibration.quantization.gptq import SiteGptq
from relufy.formats.weight_formats import Codebook, in_groups
from relufy.formats.weights import Matrix
from relufy.training.dkm.kmeans import nearest, settled, soft_weights

# The softmax's temperature, over the squared step between two centroids. It falls from the first to the second, so that
# taking the nearest centroid at the end changes next to nothing.
WARM, COLD = 0.1, 0.005
FACTORS_TRIED = 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 3.0
SCALE_RATE = 0.25  # The log-scales are stored divided by this, which scales their learning rate.
# A weight starts at most this share of a step from its centroid. Nearer the edge, a soft mix would undo its rounding.
REACH = 0.4


class ClusteredMatrix(nn.Module):
    """It starts from GPTQ's solution for `matrix`, in the runtime's layout. `energy` is the Hessian's diagonal.

    `weights` are in units of their row's scale times their column's. With the first alone, an MLP of SmolLM2-135M had
    a quarter more error: a few outputs of `down` have far larger weights than the rest.
    """

    centroids: torch.Tensor  # The initialization of each k-means.

    def __init__(self, matrix: torch.Tensor, in_out: bool, bits: int, energy: torch.Tensor, gptq: SiteGptq) -> None:
        super().__init__()
        columns = _rms(matrix / _rms(matrix, 1), 0)
        rows = _rms(matrix / columns, 1)
        centroids = _lloyd(matrix / rows / columns, bits)
        rows *= _best_factors(matrix / rows / columns, centroids, columns.square() * (1 if in_out else energy))
        if in_out:
            compensated = gptq.error_compensated_weights(matrix, rows * columns, centroids)
        else:
            compensated = gptq.error_compensated_weights(matrix.T, (rows * columns).T, centroids).T.contiguous()
        entries, reach = centroids[nearest(compensated, centroids)], REACH * centroids.diff().min()
        self.weights = nn.Parameter((entries + (compensated - entries).clamp(-reach, reach)).cpu())
        self.log_rows, self.log_columns = (
            nn.Parameter(each.flatten().log().cpu() / SCALE_RATE) for each in (rows, columns)
        )
        self.register_buffer("centroids", centroids.cpu())
        self._step = centroids.diff().median().item()

    def forward(self, share_done: float) -> torch.Tensor:
        scales = (self.log_rows * SCALE_RATE).exp(), (self.log_columns * SCALE_RATE).exp()
        return soft_weights(self.weights, *scales, self.centroids, self._temperature(share_done))

    def packed(self, parameters: Iterable[torch.Tensor]) -> Matrix:
        """`parameters` are its own, gathered on the CPU. Each weight takes its nearest centroid."""
        weights, *logs = (each.detach() for each in parameters)
        rows, columns = ((each * SCALE_RATE).exp() for each in logs)
        centroids = settled(weights, self.centroids.cpu(), self._temperature(1)).sort().values
        unit = centroids.abs().max().clamp(min=1e-6) / 127
        # The columns' scales are fp32, so they take the unit: in fp16, a small row's would lose its precision.
        levels = (centroids / unit).round().to(torch.int8)
        codebook = Codebook(len(columns), levels, grouped=False, column_scales=columns * unit)
        codes = nearest(weights.bfloat16().float(), centroids).to(torch.int8)
        return Matrix(codebook.pack(in_groups(codes), rows[:, None]), codebook)

    def _temperature(self, share_done: float) -> float:
        return WARM * (COLD / WARM) ** share_done * self._step**2


def _rms(matrix: torch.Tensor, dimension: int) -> torch.Tensor:
    return matrix.square().mean(dimension, keepdim=True).sqrt().clamp(min=1e-12)


def _best_factors(units: torch.Tensor, centroids: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    """Return a factor for each row's scale. A larger one is coarser, but covers outliers in important columns."""
    errors = [
        (units - factor * centroids[nearest(units / factor, centroids)]).square_().mul_(importance).sum(1, keepdim=True)
        for factor in FACTORS_TRIED
    ]
    return units.new_tensor(FACTORS_TRIED)[torch.stack(errors).argmin(0)]


def _lloyd(weights: torch.Tensor, bits: int) -> torch.Tensor:
    """Plain k-means, from the spacing that is best for many entries on a Gaussian: the quantiles of a wider one."""
    quantiles = (torch.arange(2**bits, device=weights.device) + 0.5) / 2**bits
    return settled(weights, 1.5 * torch.special.ndtri(quantiles), temperature=1e-3, iterations=20)
