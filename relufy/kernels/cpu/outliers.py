"""Activation outliers, which are multiplied separately in fp32, as in LLM.int8() (Dettmers et al., 2208.07339).

At an attention sink, one input can be a million times the typical magnitude. Quantizing to 16 bits with its scale would
round all other inputs to zero.
"""

import numpy as np

from relufy.formats.weight_formats import GROUP
from relufy.kernels.cpu.arguments import MatrixArguments
from relufy.kernels.cpu.llvm import at, helper, load_fp16
from relufy.kernels.cpu.vectors import REORDER, ZERO, absmax_and_norm

RATIO = np.float32(512)  # An outlier exceeds this multiple of the other nonzero inputs' mean magnitude.


@helper(fastmath=REORDER)
def take_outliers(values: np.ndarray, rows: np.ndarray, taken: np.ndarray) -> tuple[np.float32, np.float32]:
    """Move the outliers in `values` to `taken`, list their `rows`, and return `absmax_and_norm` of the rest."""
    count = 0
    while True:
        (largest, length), total, others = absmax_and_norm(values), ZERO, np.int32(0)
        for row in range(len(values)):
            size = abs(values[row]) if abs(values[row]) < largest else ZERO
            total, others = total + size, np.int32(others + (size > 0))
        if count == len(taken) or not largest * np.float32(others) > RATIO * total or largest == np.inf:
            rows[count] = -1
            return largest, length
        row = 0
        while abs(values[row]) != largest and row < len(values) - 1:
            row += 1
        rows[count], taken[count], values[row] = row, values[row], 0
        count += 1


@helper()
def add_outliers(matrix: MatrixArguments, rows: np.ndarray, taken: np.ndarray, outputs: np.ndarray) -> None:
    """Accumulate those rows of a quantized [in, out] matrix. This is scalar code, because outliers are rare."""
    bits, index = matrix.bits, 0
    while rows[index] >= 0:
        row, x = matrix.rows[rows[index]], taken[index] / matrix.largest_scales[rows[index]]
        for first in range(0, len(outputs), GROUP):
            codes = row[matrix.header + first * bits // 8 :]
            factor = x * load_fp16(at(row, 2 * first // GROUP * matrix.grouped))
            for column in range(min(GROUP, len(outputs) - first)):
                if bits == 8:
                    entry = np.int8(codes[column])
                else:
                    bit = (8 * (column & 3) + (column >> 2)) * bits
                    pair = codes[bit >> 3] | codes[bit + bits - 1 >> 3] << 8
                    entry = matrix.codebook[pair >> (bit & 7) & 15]
                outputs[first + column] += factor * np.float32(entry)
        index += 1
