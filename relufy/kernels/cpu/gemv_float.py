"""The inner loops of output-sparse and input-sparse GEMV. Each reads the listed rows of a matrix and no others.

A core gets its full share of the bandwidth only with many reads in flight. So both loops take several rows at a time,
one from each part of the list, and prefetch along them and on into the next ones, whose start the hardware cannot
guess. On a Zen 3 that reads 35 GB/s of scattered 4 KB rows with eight, 30 with four, and 19 with one and no prefetch.
"""

from typing import Any

import numpy as np

from relufy.kernels.cpu.isa.generic import (
    AMD,
    LANES,
    STREAMS,
    WIDE,
    dot_step,
    item_bytes,
    kernel,
    load,
    load_one,
    per_stream,
    prefetch,
    store,
    sum_step,
    total,
    zero,
)

# The best on a Zen 5, a Skylake server and a Zen 3.
TOGETHER, AHEAD_BYTES = (4, 2048) if WIDE and AMD else (STREAMS, 256) if WIDE else (STREAMS, 512)
LINE_BYTES = 64


def _row_start(stream: int, rows: np.ndarray, step: int, steps: int, width: int) -> int:
    """Where a stream's row starts in the matrix. Past the end of the list, its last row stands in."""
    return rows[min(stream * steps + step, len(rows) - 1)] * width


def row_factor(stream: int, rows: np.ndarray, step: int, steps: int, x: np.ndarray) -> np.float32:
    return x[rows[stream * steps + step]] if stream * steps + step < len(rows) else np.float32(0)


def zero_sums(streams: int) -> Any:
    return per_stream(lambda stream: zero(), streams)


def row_finder(streams: int, ahead_bytes: int) -> Any:
    """A compiled function that gives the starts of a step's rows, and of those to prefetch."""
    starts = per_stream(_row_start, streams)

    @kernel(inline="always")
    def find(matrix: np.ndarray, rows: np.ndarray, step: int, steps: int) -> Any:
        width = matrix.shape[1]
        # If rows are short, the very next ones would be prefetched too late.
        later = step + max(1, ahead_bytes // max(1, width * item_bytes(matrix)))
        return starts(rows, step, steps, width), starts(rows, later, steps, width)

    return find


_find_rows, _row_factors = row_finder(TOGETHER, AHEAD_BYTES), per_stream(row_factor, TOGETHER)
_zero_sums = zero_sums(TOGETHER)


@kernel(inline="always")
def _look_ahead(matrix: np.ndarray, starts: Any, following: Any, column: int) -> None:
    width = matrix.shape[1]
    if column * item_bytes(matrix) % LINE_BYTES == 0:
        ahead = column + min(AHEAD_BYTES // item_bytes(matrix), width)
        if ahead < width:
            prefetch(matrix, starts, ahead)
        else:
            prefetch(matrix, following, ahead - width)


@kernel()
def dot_rows(matrix: np.ndarray, rows: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """y[row] = matrix[row] . x, for each listed row."""
    width, steps = matrix.shape[1], (len(rows) + TOGETHER - 1) // TOGETHER
    whole = width - width % LANES
    for step in range(steps):
        starts, following = _find_rows(matrix, rows, step, steps)
        sums = _zero_sums()
        for column in range(0, whole, LANES):
            _look_ahead(matrix, starts, following, column)
            sums = dot_step(matrix, starts, column, load(x, column), sums)
        for stream in range(TOGETHER):
            row = rows[min(stream * steps + step, len(rows) - 1)]
            y[row] = total(sums[stream])
            for column in range(whole, width):
                y[row] += load_one(matrix, starts[stream] + column) * x[column]


@kernel()
def sum_rows(matrix: np.ndarray, rows: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """y = the sum of x[row] * matrix[row] over the listed rows."""
    width, steps = matrix.shape[1], (len(rows) + TOGETHER - 1) // TOGETHER
    whole = width - width % LANES
    for column in range(width):
        y[column] = 0
    for step in range(steps):
        starts, following = _find_rows(matrix, rows, step, steps)
        factors = _row_factors(rows, step, steps, x)
        for column in range(0, whole, LANES):
            _look_ahead(matrix, starts, following, column)
            store(y, column, sum_step(matrix, starts, column, factors, load(y, column)))
        for column in range(whole, width):
            for stream in range(TOGETHER):
                y[column] += factors[stream] * load_one(matrix, starts[stream] + column)
