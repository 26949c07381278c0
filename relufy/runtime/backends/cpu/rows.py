"""The two loops that read weights, on one thread. Each reads the listed rows of a matrix and no others.

A core gets its full share of the bandwidth only with many reads in flight. So both loops take eight rows at a time,
one from each eighth of the list, and prefetch along them and on into the next eight, whose start the hardware cannot
guess. On a Zen 3 that reads 35 GB/s of scattered 4 KB rows, against 30 with four rows and 19 with one and no prefetch.
"""

from typing import Any

import numpy as np

from relufy.runtime.backends.cpu.simd import (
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

AHEAD_BYTES = (1024 if AMD else 256) if WIDE else 512  # the best on a Zen 5, a Skylake server and a Zen 3
LINE_BYTES = 64


@per_stream
def row_starts(stream: int, rows: np.ndarray, step: int, steps: int, width: int) -> int:
    """Where a stream's row starts in the matrix. Past the end of the list, its last row stands in."""
    return rows[min(stream * steps + step, len(rows) - 1)] * width


@per_stream
def row_factors(stream: int, rows: np.ndarray, step: int, steps: int, x: np.ndarray) -> np.float32:
    return x[rows[stream * steps + step]] if stream * steps + step < len(rows) else np.float32(0)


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
    width, steps = matrix.shape[1], (len(rows) + STREAMS - 1) // STREAMS
    whole = width - width % LANES
    for step in range(steps):
        starts, following = row_starts(rows, step, steps, width), row_starts(rows, step + 1, steps, width)
        sums = (zero(), zero(), zero(), zero(), zero(), zero(), zero(), zero())
        for column in range(0, whole, LANES):
            _look_ahead(matrix, starts, following, column)
            sums = dot_step(matrix, starts, column, load(x, column), sums)
        for stream in range(STREAMS):
            row = rows[min(stream * steps + step, len(rows) - 1)]
            y[row] = total(sums[stream])
            for column in range(whole, width):
                y[row] += load_one(matrix, starts[stream] + column) * x[column]


@kernel()
def sum_rows(matrix: np.ndarray, rows: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """y = the sum of x[row] * matrix[row] over the listed rows."""
    width, steps = matrix.shape[1], (len(rows) + STREAMS - 1) // STREAMS
    whole = width - width % LANES
    for column in range(width):
        y[column] = 0
    for step in range(steps):
        starts, following = row_starts(rows, step, steps, width), row_starts(rows, step + 1, steps, width)
        factors = row_factors(rows, step, steps, x)
        for column in range(0, whole, LANES):
            _look_ahead(matrix, starts, following, column)
            store(y, column, sum_step(matrix, starts, column, factors, load(y, column)))
        for column in range(whole, width):
            for stream in range(STREAMS):
                y[column] += factors[stream] * load_one(matrix, starts[stream] + column)
