"""Random matrices in bit planes, with their weights computed element by element from the documented layout."""

import numpy as np
import torch

from relufy.formats.bit_planes import BitPlanes
from relufy.formats.weights import Matrix
from relufy.kernels.planes import input_depths


def random_planes(height, width, planes=3, experts=1, cutoffs=(0.2, 0.6, 1.4), outliers=9, exact=2):
    stored = width + -width % 64
    exact_rows = torch.stack([torch.randperm(height)[:exact] for _ in range(experts)])
    packing = BitPlanes(
        width,
        planes,
        row_scales=(torch.rand(experts, height) + 0.5).scatter_(1, exact_rows, 0),
        sensitivities=(torch.rand(experts, planes, height) + 0.5).bfloat16(),
        column_scales=(torch.rand(experts, stored) + 0.5) / 200,
        outlier_rows=torch.randint(height, (experts, outliers), dtype=torch.int32),
        outlier_columns=torch.randint(width, (experts, outliers), dtype=torch.int32).sort().values,
        outlier_values=torch.randn(experts, outliers),
        exact_rows=exact_rows.int(),
        exact_weights=torch.randn(*exact_rows.shape, width),
    )
    codes = torch.randint(256, (planes, experts * height, stored // 4), dtype=torch.uint8)
    return Matrix(packing.from_stored(codes), packing, in_out=True, experts=experts, cutoffs=cutoffs[:planes])


def weights_by_depth(matrix):
    """Return one expert's weights in fp64, [planes + 1, rows, columns], as docs/reference/formats.md defines them."""
    packing, codes = matrix.format, matrix.weight.numpy()
    column = np.arange(packing.stored_columns)
    byte, quarter = column // 64 * 16 + column % 16, column % 64 // 16
    a, b, c = (codes[:, min(plane, packing.planes - 1), byte] >> 2 * quarter & 3 for plane in range(3))
    levels = np.cumsum([0 * a, 16 * (2 * a - 3), 4 * (2 * b - 3), 2 * c - 3], 0)
    signs = np.ones((1, 1))
    while len(signs) < 64:
        signs = np.kron([[1, 1], [1, -1]], signs)
    rotated = (levels.reshape(4, len(codes), -1, 64) @ signs).reshape(levels.shape)[: packing.planes + 1]
    weights = (torch.from_numpy(rotated) * packing.row_scales.T * packing.column_scales)[..., : packing.columns]
    weights[:, packing.exact_rows[0]] += packing.exact_weights[0]
    for row, place, value in zip(
        packing.outlier_rows[0], packing.outlier_columns[0], packing.outlier_values[0], strict=True
    ):
        weights[:, row, place] += value
    return weights


def exact_matmul(x, matrix, dense):
    """Return the matmul with each row at its input's depth, without rounding the inputs."""
    depths, weights = input_depths(x, matrix, dense), weights_by_depth(matrix)
    return sum((x * (depths == depth)).double() @ each for depth, each in enumerate(weights)).float()


def scramble_unread(matrix, x, dense):
    unread = input_depths(x, matrix, dense).amax(0)[:, None] <= torch.arange(matrix.format.planes, device=x.device)
    matrix.weight[unread] ^= 0x5A


def assert_nearly_equal(found, expected):
    """A last bit can round an input the other way, so a few tokens may differ by one step of one input."""
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=0.1)
    assert errors.max() < 5e-3 and (errors > 1e-4).sum() <= 1 + len(errors) // 8, errors
