"""The loops of gemv_float.py for packed matrices, and the one that unpacks them for prefill.

Vectors must have room for whole groups. Without `levels`, codes have 8 bits. `factors`, [STREAMS, groups + LANES], is
scratch memory.
"""

from typing import Any

import numpy as np

from relufy.formats.packing import GROUP, LONE_HEADER
from relufy.kernels.cpu.gemv_float import LINE_BYTES, row_factor, row_finder, zero_sums
from relufy.kernels.cpu.isa.generic import LANES, STREAMS, kernel, per_stream, prefetch, store, total, zero
from relufy.kernels.cpu.isa.unpacking import (
    NIBBLE_UNIT,
    dot_group,
    load_scale,
    load_scales,
    load_table,
    repeat_scale,
    sum_group,
    unpack_group,
)

AHEAD_BYTES = 1024
find_rows, row_factors = row_finder(STREAMS, AHEAD_BYTES), per_stream(row_factor, STREAMS)
_zero_sums = zero_sums(STREAMS)


@kernel(inline="always")
def _layout(matrix: np.ndarray, columns: int, levels: np.ndarray) -> Any:
    """The groups in a row, the bytes of each and of the scales before them, the table, and what a level counts for."""
    bits = 8 if not len(levels) else 4 if len(levels) == 16 else 3 if len(levels) == 8 else 2
    groups, size = (columns + GROUP - 1) // GROUP, GROUP // 8 * bits
    table, unit = (load_table(levels), np.float32(NIBBLE_UNIT)) if len(levels) else (zero(), np.float32(1))
    return groups, size, matrix.shape[1] - groups * size, table, unit


@kernel(inline="always")
def _widen_scales(
    matrix: np.ndarray, start: int, header: int, groups: int, times: float, factors: np.ndarray, at: int
) -> None:
    """The last load may run on into the codes, but never past the row."""
    for group in range(0, groups, LANES):
        if header == LONE_HEADER:
            store(factors, at + group, repeat_scale(matrix, start, times))
        else:
            store(factors, at + group, load_scales(matrix, start + 2 * group, times))


@kernel(inline="always")
def look_ahead(matrix: np.ndarray, starts: Any, following: Any, fetched: int, wanted: int) -> int:
    """Keep the prefetches a steady distance ahead, on into the following rows. Gives how far they have come."""
    if fetched < wanted:
        if fetched < matrix.shape[1]:
            prefetch(matrix, starts, fetched)
        else:
            prefetch(matrix, following, fetched - matrix.shape[1])
        fetched += LINE_BYTES
    return fetched


@kernel()
def dot_packed(
    matrix: np.ndarray,
    columns: int,
    levels: np.ndarray,
    rows: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    factors: np.ndarray,
) -> None:
    """y[row] = matrix[row] . x, for each listed row. Past `columns`, `x` must be zero."""
    groups, size, header, table, unit = _layout(matrix, columns, levels)
    length, steps = matrix.shape[1], (len(rows) + STREAMS - 1) // STREAMS
    ahead = min(AHEAD_BYTES, length)
    for step in range(steps):
        starts, following = find_rows(matrix, rows, step, steps)
        for stream in range(STREAMS):
            _widen_scales(matrix, starts[stream], header, groups, unit, factors, stream * factors.shape[1])
        sums, fetched = _zero_sums(), ahead
        for group in range(groups):
            fetched = look_ahead(matrix, starts, following, fetched, ahead + (group + 1) * (size + 2))
            if size == 16:
                sums = dot_group(matrix, starts, header + group * size, table, factors, group, x, sums, 4)
            elif size == 32:
                sums = dot_group(matrix, starts, header + group * size, table, factors, group, x, sums, 8)
            elif size == 12:
                sums = dot_group(matrix, starts, header + group * size, table, factors, group, x, sums, 3)
            else:
                sums = dot_group(matrix, starts, header + group * size, table, factors, group, x, sums, 2)
        for stream in range(STREAMS):
            y[rows[min(stream * steps + step, len(rows) - 1)]] = total(sums[stream])


@kernel()
def sum_packed(
    matrix: np.ndarray,
    columns: int,
    levels: np.ndarray,
    rows: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    factors: np.ndarray,
) -> None:
    """y = the sum of x[row] * matrix[row] over the listed rows."""
    groups, size, header, table, unit = _layout(matrix, columns, levels)
    length, steps = matrix.shape[1], (len(rows) + STREAMS - 1) // STREAMS
    ahead = min(AHEAD_BYTES, length)
    for column in range(groups * GROUP):
        y[column] = 0
    for step in range(steps):
        starts, following = find_rows(matrix, rows, step, steps)
        inputs, fetched = row_factors(rows, step, steps, x), ahead
        for stream in range(STREAMS):
            _widen_scales(
                matrix, starts[stream], header, groups, inputs[stream] * unit, factors, stream * factors.shape[1]
            )
        for group in range(groups):
            fetched = look_ahead(matrix, starts, following, fetched, ahead + (group + 1) * (size + 2))
            if size == 16:
                sum_group(matrix, starts, header + group * size, table, factors, group, y, 4)
            elif size == 32:
                sum_group(matrix, starts, header + group * size, table, factors, group, y, 8)
            elif size == 12:
                sum_group(matrix, starts, header + group * size, table, factors, group, y, 3)
            else:
                sum_group(matrix, starts, header + group * size, table, factors, group, y, 2)


@kernel()
def unpack_rows(matrix: np.ndarray, columns: int, levels: np.ndarray, first: int, y: np.ndarray) -> None:
    """Fill `y` with the weights of the groups from `first` on, as far as there are any."""
    groups, size, header, table, unit = _layout(matrix, columns, levels)
    length, count = matrix.shape[1], y.shape[1] // GROUP
    for row in range(len(matrix)):
        prefetch(matrix, (2 * first, header + first * size, header + (first + count) * size - 1), (row + 8) * length)
        for group in range(min(count, groups - first)):
            scale = load_scale(matrix, row * length + (0 if header == LONE_HEADER else 2 * (first + group))) * unit
            offset = row * length + header + (first + group) * size
            if size == 16:
                unpack_group(matrix, offset, table, scale, y, row * count + group, 4)
            elif size == 32:
                unpack_group(matrix, offset, table, scale, y, row * count + group, 8)
            elif size == 12:
                unpack_group(matrix, offset, table, scale, y, row * count + group, 3)
            else:
                unpack_group(matrix, offset, table, scale, y, row * count + group, 2)
