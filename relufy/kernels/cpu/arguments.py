"""The arguments of the matmul kernels: a matrix and scratch memory."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from relufy.formats.weight_formats import GROUP
from relufy.formats.weights import Matrix, Norm
from relufy.kernels.cpu.planes.arguments import PlaneScratch, make_plane_scratch
from relufy.kernels.cpu.team import make_team
from relufy.kernels.cpu.unpacking import Unpacker

TOKENS = 96  # The most tokens in a kernel call. At this size the kernels are compute-bound, so more gain nothing.
PLANE_TOKENS = 288  # The same for a model in bit planes, whose GEMM is faster and so needs more to hide its unpacking.
DEPTH = 32  # The input-sparse kernel unpacks at most this many rows at a time.
MAX_OUTLIERS = 32
SET, ADD, MULTIPLY, MULTIPLY_BY_RELU = range(4)  # How a matmul updates its output.
NO_VALUES = np.empty(0, np.float32)
NO_TAPE = np.empty(0, np.intp)
NO_NORM = Norm(NO_VALUES, NO_VALUES, 0.0, False, False)


class MatrixArguments(NamedTuple):
    """A matrix as NumPy arrays. Arrays that it does not have are empty."""

    project: int  # The address of `project`.
    worker: int  # The address of the kernel for its layout and format.
    experts: int
    rows: np.ndarray  # [rows, bytes] in uint8, for every format.
    header: int  # The bytes of a row before its codes.
    bits: int
    grouped: bool
    strip: int  # The columns in a strip, which is the slice of a row that a kernel loads at once.
    strips: np.ndarray  # Each strip's first column. The last strip overlaps its neighbor, to stay within the row.
    order: np.ndarray  # For [in, out], each column's index in the strips. For [out, in], the inverse mapping.
    codebook: np.ndarray
    largest_scales: np.ndarray  # By row, for an [in, out] matrix in integers. They are zero until its first matmul.
    column_scales: np.ndarray
    bias: np.ndarray
    threshold: np.float32
    in_out: bool
    integers: bool


class Scratch(NamedTuple):
    team: np.ndarray
    dense: bool  # Whether to also read the weights of zero activations, to measure the gain from sparsity.
    floats: np.ndarray  # [tokens, columns], a work buffer for each token.
    inputs: np.ndarray  # [tokens, columns] in int32: the inputs, in the representation that the kernel multiplies.
    units: np.ndarray  # [tokens], the scale that converts an integer accumulator to a float.
    outliers: np.ndarray  # [tokens, MAX_OUTLIERS + 1], the rows whose inputs stay in fp32, terminated by -1.
    outlier_values: np.ndarray
    active: np.ndarray  # The rows to read.
    bounds: np.ndarray  # [threads + 1], the start of each thread's range of active rows.
    claimed: np.ndarray  # [1], the number of active rows that are claimed, under dynamic scheduling.
    starts: np.ndarray  # [threads, rows], the byte offset of each of a thread's rows.
    inverse_scales: np.ndarray  # [threads, rows], the factor that maps a row's scales to the int16 range.
    factors: np.ndarray  # [threads, tokens, rows] in int32: the inputs of those rows.
    sums: np.ndarray  # [threads, words] in int32: the accumulators.
    local: np.ndarray  # [threads, words] in int32: thread-local buffers.
    planes: PlaneScratch


def matrix_arguments(matrix: Matrix, unpacker: Unpacker) -> MatrixArguments:
    columns, padded, strip = matrix.format.columns, matrix.format.stored_columns, unpacker.strip
    rows, extras = matrix.weight.contiguous().view(torch.uint8), matrix.format.extras()
    if padded < strip:  # Only a matrix this narrow is copied.
        rows, padded = functional.pad(rows, (0, (strip - padded) * unpacker.bits // 8)), strip
    strips, order = _strips(unpacker, columns, padded, matrix.in_out)
    codebook = extras["levels"].numpy() if "levels" in extras else np.zeros(1, np.int8)
    scaled = matrix.in_out and unpacker.integers
    return MatrixArguments(
        project=0,
        worker=0,
        experts=matrix.experts,
        rows=rows.numpy(),
        header=matrix.format.header_bytes,
        bits=unpacker.bits,
        grouped=unpacker.grouped,
        strip=strip,
        strips=strips,
        order=order,
        codebook=np.resize(codebook, 16),
        largest_scales=np.zeros(len(rows), np.float32) if scaled else NO_VALUES,
        column_scales=vector(extras.get("column_scales")),
        bias=vector(matrix.bias),
        threshold=np.float32(matrix.threshold),
        in_out=matrix.in_out,
        integers=unpacker.integers,
    )


@cache
def _strips(unpacker: Unpacker, columns: int, padded: int, in_out: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return `strips` and `order`. Matrices of the same shape share them, which also keeps them in the CPU caches."""
    strips = np.minimum(np.arange(0, padded, unpacker.strip), padded - unpacker.strip)
    by_place = (strips[:, None] + unpacker.order(in_out)).flatten()
    places = np.unique(by_place, return_index=True)[1][:columns]
    order = np.full(len(by_place), columns)  # Padding and repeated columns read a zero after the inputs.
    order[places] = np.arange(columns)
    return strips, (places if in_out else order).astype(np.uint32)


def make_scratch(columns: int, rows: int, threads: int, dense: bool, tokens: int = TOKENS) -> Scratch:
    """Return scratch memory for matrices up to that size. It is cache-line aligned, and paged in on first use."""
    # The extra cache line avoids a power-of-two stride between tokens, which would cause conflict misses.
    words = columns + -columns % 128 + 16
    return Scratch(
        team=make_team(threads),
        dense=dense,
        floats=torch.empty(tokens, words).numpy(),
        inputs=torch.empty(tokens, words, dtype=torch.int32).numpy(),
        units=np.empty(tokens, np.float32),
        outliers=np.empty((tokens, MAX_OUTLIERS + 1), np.intp),
        outlier_values=np.empty((tokens, MAX_OUTLIERS), np.float32),
        active=np.empty(rows + 1, np.intp),
        bounds=np.empty(threads + 1, np.intp),
        claimed=make_counter(),
        starts=np.empty((threads, words + 2 * DEPTH), np.intp),
        inverse_scales=np.zeros((threads, words + 2 * DEPTH), np.float32),
        factors=torch.empty(threads, tokens, words + DEPTH, dtype=torch.int32).numpy(),
        sums=torch.empty(threads, max(tokens * words, rows + -rows % 16), dtype=torch.int32).numpy(),
        local=torch.empty(threads, DEPTH * (128 + words // GROUP + 32), dtype=torch.int32).numpy(),
        planes=make_plane_scratch(columns, tokens, threads),
    )


def make_counter() -> np.ndarray:
    """Return a counter on its own cache line."""
    return torch.zeros(16, dtype=torch.int64).numpy()[:1]


def vector(values: torch.Tensor | None) -> np.ndarray:
    return NO_VALUES if values is None else values.contiguous().numpy()
