"""A matrix and the scratch memory, as the product kernels take them."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from relufy.formats.packing import GROUP, count_groups
from relufy.formats.weights import Matrix, Norm
from relufy.kernels.cpu.team import make_team
from relufy.kernels.cpu.unpacking import Unpacker

TOKENS = 96  # The kernels take this many at a time. By then they are bound by arithmetic, so more would gain nothing.
DEPTH = 32  # The input-sparse kernel unpacks at most this many rows at a time.
MOST_OUTLIERS = 32
SET, ADD, MULTIPLY, MULTIPLY_BY_RELU = range(4)  # What a product does to its output.
NO_VALUES = np.empty(0, np.float32)
NO_TAPE = np.empty(0, np.intp)
NO_NORM = Norm(NO_VALUES, NO_VALUES, 0.0, False, False)


class MatrixArguments(NamedTuple):
    """Arrays that the matrix does not have are empty."""

    rows: np.ndarray  # [rows, bytes] in uint8, whatever the format
    header: int  # the bytes of a row before its codes
    bits: int
    grouped: bool
    strip: int  # the columns in a strip
    strips: np.ndarray  # The first column of each. The last overlaps the one before, so that none reads past a row.
    order: np.ndarray  # For [in, out], each column's place in the strips. For [out, in], each place's column.
    codebook: np.ndarray
    largest_scales: np.ndarray  # By row, for an [in, out] matrix in integers. They are zeros until its first product.
    column_scales: np.ndarray
    bias: np.ndarray
    threshold: np.float32
    in_out: bool
    integers: bool


class Scratch(NamedTuple):
    team: np.ndarray
    dense: bool  # Whether to read the weights of zeros too, to show what skipping gains.
    floats: np.ndarray  # [tokens, columns], each token's own
    inputs: np.ndarray  # [tokens, columns] in int32, which holds the inputs in the form that the kernel multiplies
    units: np.ndarray  # [tokens], what one counts for in a sum of integers
    outliers: np.ndarray  # [tokens, MOST_OUTLIERS + 1], the rows whose inputs stay out of the integers, and then -1
    outlier_values: np.ndarray
    live: np.ndarray  # the rows to read
    bounds: np.ndarray  # [threads + 1], where each thread's part of them starts
    claimed: np.ndarray  # [1], how many of them the threads have taken, where they have no fixed parts
    starts: np.ndarray  # [threads, rows], the byte at which each of a thread's rows starts
    inverse_scales: np.ndarray  # [threads, rows], what brings each one's scales to the range of int16
    factors: np.ndarray  # [threads, tokens, rows] in int32, the inputs of those rows
    sums: np.ndarray  # [threads, words] in int32, like the next
    own: np.ndarray  # what a thread keeps at hand


def matrix_arguments(matrix: Matrix, unpacker: Unpacker) -> MatrixArguments:
    columns, packing, strip = matrix.format.columns, matrix.packing, unpacker.strip
    rows, padded = matrix.weight.contiguous().view(torch.uint8), count_groups(columns) * GROUP if packing else columns
    if padded < strip:  # Only a matrix this narrow is copied.
        rows, padded = functional.pad(rows, (0, (strip - padded) * unpacker.bits // 8)), strip
    strips, order = _strips(unpacker, columns, padded, matrix.in_out)
    codebook = np.zeros(1, np.int8) if matrix.codebook is None else matrix.codebook.numpy()
    scaled = packing and matrix.in_out and unpacker.integers
    return MatrixArguments(
        rows=rows.numpy(),
        header=packing.header_bytes if packing else 0,
        bits=unpacker.bits,
        grouped=unpacker.grouped,
        strip=strip,
        strips=strips,
        order=order,
        codebook=np.resize(codebook, 16),
        largest_scales=np.zeros(len(rows), np.float32) if scaled else NO_VALUES,
        column_scales=vector(matrix.column_scales),
        bias=vector(matrix.bias),
        threshold=np.float32(matrix.threshold),
        in_out=matrix.in_out,
        integers=unpacker.integers,
    )


@cache
def _strips(unpacker: Unpacker, columns: int, padded: int, in_out: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return `strips` and `order`. Matrices of one shape share them, which also keeps them in the CPU's caches."""
    strips = np.minimum(np.arange(0, padded, unpacker.strip), padded - unpacker.strip)
    by_place = (strips[:, None] + unpacker.order(in_out)).flatten()
    places = np.unique(by_place, return_index=True)[1][:columns]
    order = np.full(len(by_place), columns)  # Padding and repeated columns take a zero that follows the inputs.
    order[places] = np.arange(columns)
    return strips, (places if in_out else order).astype(np.uint32)


def make_scratch(columns: int, rows: int, threads: int, dense: bool) -> Scratch:
    """Return scratch for matrices up to that size. It starts on cache lines, and takes pages as they are used."""
    # The odd line keeps tokens from lying a power of two apart, where they would crowd a few sets of the cache.
    words = columns + -columns % 128 + 16
    return Scratch(
        team=make_team(threads),
        dense=dense,
        floats=torch.empty(TOKENS, words).numpy(),
        inputs=torch.empty(TOKENS, words, dtype=torch.int32).numpy(),
        units=np.empty(TOKENS, np.float32),
        outliers=np.empty((TOKENS, MOST_OUTLIERS + 1), np.intp),
        outlier_values=np.empty((TOKENS, MOST_OUTLIERS), np.float32),
        live=np.empty(rows + 1, np.intp),
        bounds=np.empty(threads + 1, np.intp),
        claimed=make_counter(),
        starts=np.empty((threads, words + 2 * DEPTH), np.intp),
        inverse_scales=np.zeros((threads, words + 2 * DEPTH), np.float32),
        factors=torch.empty(threads, TOKENS, words + DEPTH, dtype=torch.int32).numpy(),
        sums=torch.empty(threads, max(TOKENS * words, rows + -rows % 16), dtype=torch.int32).numpy(),
        own=torch.empty(threads, DEPTH * (128 + words // GROUP + 32), dtype=torch.int32).numpy(),
    )


def make_counter() -> np.ndarray:
    """Return one that has a cache line to itself."""
    return torch.zeros(16, dtype=torch.int64).numpy()[:1]


def vector(values: torch.Tensor | None) -> np.ndarray:
    return NO_VALUES if values is None else values.contiguous().numpy()
