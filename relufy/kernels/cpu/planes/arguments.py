"""The arguments of the bit-plane kernels: a matrix and scratch memory."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from relufy.formats.bit_planes import INPUT_GROUP, MAX_SIDE_ENTRIES, PLANES, BitPlanes
from relufy.formats.weights import Matrix

TILE_TOKENS = 6  # In a tile of the GEMM. Buffers are padded by this many tokens.
WIDEST_STRIP = 256  # In columns.
BLOCK_SUMS = 1 << 16  # A thread works on about this many accumulators at a time, so that they stay in the L2 cache.
MIN_PASS_TOKENS = 8  # At least this many tokens share a pass over whole rows, however many sums that takes.
OUTPUT_COLUMNS = 2048  # Outputs are finished this many at a time.


class PlaneArguments(NamedTuple):
    """A matrix as NumPy arrays. Those from `row_scales` on have an entry for each expert, as in `BitPlanes`."""

    project: int  # The address of `project`, compiled for this CPU.
    codes: np.ndarray  # [planes, experts x rows, bytes]
    threshold: np.float32
    row_scales: np.ndarray
    thresholds: np.ndarray
    column_scales: np.ndarray
    bias: np.ndarray
    outlier_rows: np.ndarray
    outlier_columns: np.ndarray
    outlier_values: np.ndarray
    outliers_before: np.ndarray  # The number of outliers before each strip.
    exact_rows: np.ndarray
    exact_weights: np.ndarray


class PlaneScratch(NamedTuple):
    inputs: np.ndarray  # In int8. For one matmul it is [groups, tokens + TILE_TOKENS, INPUT_GROUP].
    masks: np.ndarray  # With the same layout, the bits of each row's codes that a token reads.
    multipliers: np.ndarray  # [groups, tokens] in int32.
    units: np.ndarray  # [tokens]
    corrections: np.ndarray  # [tokens] in int32: what to subtract from twice a sum of codes, to get that of the levels.
    side_inputs: np.ndarray  # For one matmul [tokens, entries]: the outliers' products, and the exact rows' inputs.
    # The others have a row for each thread.
    floats: np.ndarray
    sums: np.ndarray  # In int32, [tokens, strips, strip].
    unpacked: np.ndarray  # The GEMM's codes of one panel and strip.
    union: np.ndarray  # The union of the tokens' masks, for each row of a panel.
    offsets: np.ndarray  # [rows of a panel, PLANES], in bytes.
    lines: np.ndarray  # The offsets of the cache lines to prefetch.
    entries: np.ndarray  # The rows that the GEMV reads of a plane of a group, each as `index << 8 | input`.
    listed_rows: np.ndarray  # The GEMV's lists, in runs: the byte offset of each row of a plane, and its input.
    listed_inputs: np.ndarray
    run_multipliers: np.ndarray  # Each includes its plane's place value.
    run_ends: np.ndarray  # Whether a run is the last of its plane and group.
    pending: np.ndarray  # In int16, the GEMV's sums since the last such run, which leaves them zero.


def plane_arguments(matrix: Matrix, strip: int) -> PlaneArguments:
    planes = matrix.format
    assert isinstance(planes, BitPlanes)
    codes, plane_bytes = planes.to_stored(matrix.weight), matrix.weight.shape[2]
    if 4 * plane_bytes < strip:  # Only a matrix this narrow is copied.
        codes = functional.pad(codes, (0, strip // 4 - plane_bytes))
    starts = torch.arange(0, planes.columns + strip, strip).clamp(max=planes.columns)
    bias = torch.empty(matrix.experts, 0) if matrix.bias is None else matrix.bias.view(matrix.experts, -1)
    tensors = {name: each for name, each in planes.extras().items() if name != "sensitivities"}
    tensors |= {"codes": codes, "bias": bias, "thresholds": planes.thresholds(matrix.cutoffs)}
    tensors["outliers_before"] = planes.outliers_before[:, starts].long()
    arrays = {name: each.contiguous().numpy() for name, each in tensors.items()}
    return PlaneArguments(project=0, threshold=np.float32(matrix.threshold), **arrays)


def make_plane_scratch(size: int, tokens: int, threads: int) -> PlaneScratch:
    """Return scratch memory for matrices with up to `size` inputs and outputs. It is paged in on first use."""
    groups, padded, columns = -(-size // INPUT_GROUP), tokens + TILE_TOKENS, size + -size % WIDEST_STRIP
    row_lines = PLANES * (columns // WIDEST_STRIP + 1)
    listed = (PLANES + 1) * columns + 1024  # It includes all padding.

    def empty(dtype: torch.dtype, *shape: int) -> np.ndarray:
        return torch.empty(shape, dtype=dtype).numpy()  # torch aligns it to a cache line.

    return PlaneScratch(
        inputs=empty(torch.int8, groups * padded * INPUT_GROUP),
        masks=empty(torch.uint8, groups * padded * INPUT_GROUP),
        multipliers=empty(torch.int32, groups, padded),
        units=empty(torch.float32, padded),
        corrections=empty(torch.int32, padded),
        side_inputs=empty(torch.float32, tokens * MAX_SIDE_ENTRIES),
        floats=empty(torch.float32, threads, max(2 * columns + groups + -groups % 16, OUTPUT_COLUMNS + WIDEST_STRIP)),
        sums=empty(
            torch.int32, threads, max(2 * BLOCK_SUMS, padded * WIDEST_STRIP) + (MIN_PASS_TOKENS + TILE_TOKENS) * columns
        ),
        unpacked=empty(torch.uint8, threads, INPUT_GROUP * WIDEST_STRIP),
        lines=empty(torch.int64, threads, INPUT_GROUP * row_lines + 256),
        union=empty(torch.uint8, threads, INPUT_GROUP),
        offsets=empty(torch.int64, threads, INPUT_GROUP, PLANES),
        entries=empty(torch.int32, threads, INPUT_GROUP + 32),
        listed_rows=empty(torch.int64, threads, listed),
        listed_inputs=empty(torch.int8, threads, listed),
        run_multipliers=empty(torch.int32, threads, listed // 8),
        run_ends=empty(torch.bool, threads, listed // 8),
        pending=torch.zeros(threads, columns, dtype=torch.int16).numpy(),
    )
