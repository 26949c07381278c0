"""Finishing a token's outputs: the Hadamard transform of its sums, the scales, the outliers and the bias."""

from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from relufy.formats.bit_planes import HADAMARD
from relufy.kernels.cpu.isa import Generic
from relufy.kernels.cpu.launch import helper_for
from relufy.kernels.cpu.llvm import INT, at, broadcast, helper, load, ptr_add, shuffle, store, to_floats
from relufy.kernels.cpu.planes.arguments import OUTPUT_COLUMNS, PlaneArguments, PlaneScratch
from relufy.kernels.cpu.planes.decoding import VECTORS, strip_columns
from relufy.kernels.cpu.planes.inputs import side_inputs
from relufy.kernels.cpu.vectors import apply_mode
from relufy.numba_internals import alloca_with_value, for_range


def _transform(isa: Generic) -> Any:
    """Return the intrinsic that adds the `parts` of a strip's sums, and stores their transform in column order."""
    lanes, blocks = isa.lanes, isa.lanes // 4

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        sums, parts, stride, correction, target = args
        totals = [alloca_with_value(builder, ir.VectorType(INT, lanes)(None)) for _ in range(VECTORS)]
        with for_range(builder, parts) as loop:
            part = ptr_add(builder, sums, builder.mul(loop.index, stride))
            for index, total in enumerate(totals):
                own = load(builder, ptr_add(builder, part, index * lanes), INT, lanes)
                builder.store(builder.add(builder.load(total), own), total)
        doubled = (builder.add(each, each) for each in map(builder.load, totals))
        values = [to_floats(builder, builder.sub(each, broadcast(builder, correction, lanes))) for each in doubled]
        for bit in 1, 2, 4, 8:
            for low in (index for index in range(VECTORS) if not index & bit):
                pair = values[low], values[low | bit]
                values[low], values[low | bit] = builder.fadd(*pair), builder.fsub(*pair)
        for bit in 1, 2:
            signs = values[0].type([-1.0 if lane & bit else 1.0 for lane in range(lanes)])
            partners = [lane ^ bit for lane in range(lanes)]
            values = [builder.fadd(builder.fmul(each, signs), shuffle(builder, each, partners)) for each in values]
        for quarter in range(4):
            words = values[quarter::4]
            halves = [shuffle(builder, words[word], range(2 * lanes), words[word + 1]) for word in (0, 2)]
            for block in range(blocks):
                order = [word * lanes + 4 * block + each for word in range(4) for each in range(4)]
                place = ptr_add(builder, target, block * HADAMARD + 16 * quarter)
                store(builder, place, shuffle(builder, halves[0], order, halves[1]))

    return intrinsic(lambda typing, a, b, c, d, e: (types.void(a, types.intp, types.intp, types.int32, e), build))


@helper(inline="always")
def strip_start(codes: np.ndarray, strip: int, width: int) -> int:
    """Return a strip's first byte. The last strip overlaps its neighbor, to stay within the row."""
    return min(strip * width // 4, codes.shape[2] - width // 4)


@cache
def finisher(isa: Generic) -> Any:
    transform, width = _transform(isa), strip_columns(isa)

    def finish(
        thread: int,
        expert: int,
        matrix: PlaneArguments,
        scratch: PlaneScratch,
        token: int,
        sums: np.ndarray,
        parts: int,
        low: int,
        high: int,
        y: np.ndarray,
        mode: int,
    ) -> None:
        """Update a token's outputs in the strips `low` to `high`. Their sums are `parts` rows of the scratch's."""
        buffer, side, outputs = scratch.floats[thread], side_inputs(matrix, scratch, token), y[token]
        columns, unit = matrix.outlier_columns[expert], scratch.units[token]
        for begin in range(low, high, OUTPUT_COLUMNS // width):
            end, first = min(begin + OUTPUT_COLUMNS // width, high), begin * width
            for strip in range(begin, end):
                target = at(buffer, width + 4 * strip_start(matrix.codes, strip, width) - first)
                transform(
                    at(sums, (strip - low) * width), parts, scratch.sums.shape[1], scratch.corrections[token], target
                )
            own = outputs[first : end * width]
            values, scales, bias = buffer[width:], matrix.column_scales[expert, first:], matrix.bias[expert, first:]
            for column in range(len(own)):
                values[column] *= scales[column] * unit
            for row in range(matrix.exact_rows.shape[1]):
                weights, factor = matrix.exact_weights[expert, row, first:], side[len(columns) + row]
                for column in range(len(own)):
                    values[column] += factor * weights[column]
            before = matrix.outliers_before[expert]
            for index in range(np.uint64(before[begin]), np.uint64(before[end])):
                values[np.uint64(columns[index] - first)] += side[index]
            for column in range(len(own) if len(bias) else 0):
                values[column] += bias[column]
            for column in range(len(own)):
                own[column] = apply_mode(own[column], values[column], mode)

    return helper_for(isa, finish, forceinline=True)  # Copying its arguments would take as long as a strip does.
