"""The structures that kernels take as arguments. Fields in capitals are compile-time constants.

A tensor that is None removes its step at compile time. Triton 3.6 cannot compare a whole structure with None, so an
optional one comes with a flag.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from relufy.formats.weight_formats import GROUP
from relufy.formats.weights import Matrix, Norm
from relufy.kernels.batch import Batch

LOAD_BITS = 128  # The widest load of one thread.


class MatrixOperand(NamedTuple):
    """A *chunk* is the part of a row that one thread loads: 16 bytes, or a whole group if that is less."""

    weight: Any
    codebook: Any
    column_scales: Any
    bias: Any
    HEIGHT: Any  # The rows of one expert.
    WIDTH: Any
    STRIDE: Any  # The elements of `weight` in a row.
    CHUNK: Any  # The weights in a chunk.
    BITS: Any  # 0 for floating point.
    GROUPED: Any
    HEADER: Any


class InputOperand(NamedTuple):
    """A matmul's inputs, with the steps that the kernel applies as it loads them, in this order."""

    x: Any
    activation_threshold: Any
    up: Any  # The factors of a gated MLP.
    norm_weight: Any
    norm_bias: Any
    threshold: Any
    dense: Any  # The tokens that are not thresholded.
    addend: Any  # A GEMV adds it to its outputs.
    SIZE: Any
    STRIDE: Any  # Between the tokens of `x`, of `up` and of `addend`.
    ACTIVATION: Any
    EPS: Any
    CENTERED: Any
    RELU: Any


class AttentionOperand(NamedTuple):
    queries: Any
    y: Any
    key_cache: Any
    value_cache: Any
    scales: Any
    tables: Any
    positions: Any
    sequences: Any
    allowed: Any  # The positions that may be attended to.
    chosen: Any  # Each token's groups of heads to compute. The others give zeros.
    sinks: Any
    KV_HEADS: Any
    GROUP: Any  # The query heads for each KV head.
    SIZE: Any
    CHANNELS: Any  # SIZE, padded for a tile.
    WINDOW: Any
    SCALE: Any
    CAP: Any


class Inputs(NamedTuple):
    """A matmul's inputs before their norm, or a gate's outputs before their activation function."""

    x: torch.Tensor
    norm: Norm | None = None
    activation: str = ""
    activation_threshold: float = 0.0
    up: torch.Tensor | None = None
    dense: torch.Tensor | None = None
    addend: torch.Tensor | None = None
    dense_from: int | None = None  # As in `Batch`. None if any token may be thresholded.

    def of_batch(self, batch: Batch | None) -> "Inputs":
        return self._replace(dense=batch.dense, dense_from=batch.dense_from) if batch else self

    def tokens(self, rows: slice) -> "Inputs":
        up, dense = (None if each is None else each[rows] for each in (self.up, self.dense))
        return self._replace(x=self.x[rows], up=up, dense=dense)


def chunk_size(matrix: Matrix) -> int:
    return min(GROUP, LOAD_BITS // matrix.format.bits)


def matrix_operand(matrix: Matrix) -> MatrixOperand:
    stored = matrix.format
    extras, encoding = stored.extras(), stored.encoding
    sizes = matrix.height, stored.columns, matrix.weight.shape[1], chunk_size(matrix)
    packing = encoding.bits * encoding.packed, encoding.grouped, stored.header_bytes
    tensors = matrix.weight, extras.get("levels"), extras.get("column_scales"), matrix.bias
    return MatrixOperand(*tensors, *map(tl.constexpr, (*sizes, *packing)))


def input_operand(inputs: Inputs, threshold: float = 0.0) -> InputOperand:
    x, norm = inputs.x, inputs.norm or Norm(None, None, 0.0, False)
    thresholding = float(threshold) if threshold else None, inputs.dense
    steps = x, float(inputs.activation_threshold), inputs.up, norm.weight, norm.bias, *thresholding, inputs.addend
    constants = x.shape[1], x.stride(0), inputs.activation, float(norm.eps), norm.centred, norm.relu
    return InputOperand._make((*steps, *map(tl.constexpr, constants)))
