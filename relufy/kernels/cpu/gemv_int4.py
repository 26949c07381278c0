"""The loops of gemv_packed.py for 4-bit codes, in integers. Vectors must have room for whole pairs of groups."""

import numpy as np

from relufy.formats.packing import GROUP
from relufy.kernels.cpu.gemv_float import TOGETHER, row_finder, zero_sums
from relufy.kernels.cpu.gemv_packed import AHEAD_BYTES, find_rows, look_ahead, row_factors
from relufy.kernels.cpu.isa import avx2
from relufy.kernels.cpu.isa.avx2 import PAIR, ROUNDED, SPAN
from relufy.kernels.cpu.isa.avx512 import dot_vnni
from relufy.kernels.cpu.isa.generic import STREAMS, VNNI, at, kernel, total

CODE_BYTES, SCALE_BYTES = PAIR // 2, 4  # of a pair
TABLE, SUMS, INPUTS = 0, 8, 8 + 8 * STREAMS  # places in the spare memory
_find_together, _zero_sums = row_finder(TOGETHER, AHEAD_BYTES), zero_sums(TOGETHER)


@kernel()
def dot_int4(
    matrix: np.ndarray,
    columns: int,
    levels: np.ndarray,
    rows: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    spare: np.ndarray,
) -> None:
    """y[row] = matrix[row] . x, for each listed row. Past `columns`, `x` must be zero."""
    groups, length, steps = (columns + GROUP - 1) // GROUP, matrix.shape[1], (len(rows) + TOGETHER - 1) // TOGETHER
    header, ahead, table, sums = (
        length - groups * GROUP // 2,
        min(AHEAD_BYTES, length),
        at(spare, TABLE),
        at(spare, SUMS),
    )
    avx2.make_table(at(levels, 0), table)
    in_vnni = groups // 4 * 2 if VNNI else 0  # how many of the pairs
    for lane in range(8 * TOGETHER):
        sums[lane] = 0
    for pair in range((groups + 1) // 2):
        avx2.round_inputs(at(x, pair * PAIR), at(spare, INPUTS + pair * ROUNDED))
    for step in range(steps):
        starts, following = _find_together(matrix, rows, step, steps)
        fetched, wide = ahead, _zero_sums()
        for pair in range(0, in_vnni, 2):
            fetched = look_ahead(matrix, starts, following, fetched, ahead + (pair + 1) * (CODE_BYTES + SCALE_BYTES))
            fetched = look_ahead(matrix, starts, following, fetched, ahead + (pair + 2) * (CODE_BYTES + SCALE_BYTES))
            codes, scales = at(matrix, header + pair * CODE_BYTES), at(matrix, pair * SCALE_BYTES)
            wide = dot_vnni(codes, scales, starts, table, at(spare, INPUTS + pair * ROUNDED), wide)
        for pair in range(in_vnni, groups // 2):
            fetched = look_ahead(matrix, starts, following, fetched, ahead + (pair + 1) * (CODE_BYTES + SCALE_BYTES))
            codes, scales = at(matrix, header + pair * CODE_BYTES), at(matrix, pair * SCALE_BYTES)
            avx2.dot_pair(codes, scales, starts, table, at(spare, INPUTS + pair * ROUNDED), sums, False)
        for pair in range(groups // 2, (groups + 1) // 2):
            codes, scales = at(matrix, header + pair * CODE_BYTES), at(matrix, pair * SCALE_BYTES)
            avx2.dot_pair(codes, scales, starts, table, at(spare, INPUTS + pair * ROUNDED), sums, True)
        for stream in range(TOGETHER):
            rest = avx2.take_total(at(spare, SUMS + 8 * stream))
            y[rows[min(stream * steps + step, len(rows) - 1)]] = total(wide[stream]) + rest if VNNI else rest


@kernel()
def sum_int4(
    matrix: np.ndarray,
    columns: int,
    levels: np.ndarray,
    rows: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    spare: np.ndarray,
) -> None:
    """y = the sum of x[row] * matrix[row] over the listed rows."""
    groups, length, steps = (columns + GROUP - 1) // GROUP, matrix.shape[1], (len(rows) + STREAMS - 1) // STREAMS
    header, ahead, table = length - groups * GROUP // 2, min(AHEAD_BYTES, length), at(spare, TABLE)
    avx2.make_table(at(levels, 0), table)
    for column in range((groups + 1) // 2 * PAIR):
        y[column] = 0
    for step in range(steps):
        starts, following = find_rows(matrix, rows, step, steps)
        inputs, fetched = row_factors(rows, step, steps, x), ahead
        for group in range(0, groups, SPAN):
            avx2.round_factors(at(matrix, 2 * group), starts, inputs, at(spare, INPUTS + 4 * group))
        for pair in range(groups // 2):
            fetched = look_ahead(matrix, starts, following, fetched, ahead + (pair + 1) * (CODE_BYTES + SCALE_BYTES))
            codes, factors = at(matrix, header + pair * CODE_BYTES), at(spare, INPUTS + 8 * pair)
            avx2.sum_pair(codes, starts, table, factors, at(y, pair * PAIR), False)
        for pair in range(groups // 2, (groups + 1) // 2):
            codes, factors = at(matrix, header + pair * CODE_BYTES), at(spare, INPUTS + 8 * pair)
            avx2.sum_pair(codes, starts, table, factors, at(y, pair * PAIR), True)
    for pair in range((groups + 1) // 2):
        avx2.straighten(at(y, pair * PAIR))
