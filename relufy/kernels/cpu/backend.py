"""The cpu backend, which hands the runtime's tensors to Numba's kernels as NumPy views of the same memory.

Prompts and decoding take the same kernels, and a token's result is the same to the bit in a batch of any size.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from relufy.formats.manifest import ACTIVATIONS
from relufy.formats.weights import Matrix, Norm, Weights
from relufy.jit import share_threads_with_numba
from relufy.kernels.batch import Batch, LayerCache, Rotary
from relufy.kernels.cpu import isa
from relufy.kernels.cpu.arguments import (
    ADD,
    MULTIPLY,
    MULTIPLY_BY_RELU,
    NO_NORM,
    SET,
    TOKENS,
    Scratch,
    make_scratch,
    matrix_arguments,
    vector,
)
from relufy.kernels.cpu.attention import CHANNELS, QUERIES, AttentionArguments, Tokens, attention
from relufy.kernels.cpu.input_sparse import input_sparse
from relufy.kernels.cpu.linear import linear
from relufy.kernels.cpu.output_sparse import output_sparse
from relufy.kernels.cpu.pages import prefer_huge_pages
from relufy.kernels.cpu.unpacking import Unpacker
from relufy.kernels.cpu.vectors import activate
from relufy.models.plan import DRELU

_STAND_INS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_NO_ROWS, _NO_MASK, _NO_HEADS = np.empty((0, 0), np.float32), np.empty(0, np.bool_), np.empty((0, 0), np.bool_)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(_STAND_INS.get(tensor.dtype, tensor.dtype)).numpy()


def bind(matrix: Matrix, instructions: isa.Generic, rounds: bool, scratch: Scratch) -> Callable[..., None]:
    """Return `linear` for this matrix, with the kernel for its layout and format, which is compiled if it is new."""
    integers = rounds and instructions.integers and bool(matrix.packing)
    unpacker = Unpacker(instructions, matrix.format.name.removesuffix("-column"), integers)
    arguments, locate = matrix_arguments(matrix, unpacker), (input_sparse if matrix.in_out else output_sparse)(unpacker)
    return partial(linear, locate(arguments, scratch, _NO_ROWS, SET), arguments, scratch)


class CpuBackend:
    step_tokens = TOKENS

    def __init__(self, weights: Weights, dtype: torch.dtype, dense: bool) -> None:
        self._weights, self._config = weights, weights.manifest.config
        self._activation, self._threads = ACTIVATIONS.index(weights.manifest.activation), share_threads_with_numba()
        config, matrices = self._config, [each for each in weights.matrices() if each.inputs and each.outputs]
        prefer_huge_pages(matrix.weight for matrix in matrices)
        columns = max(max(matrix.inputs, matrix.format.columns) for matrix in matrices)
        scratch = make_scratch(columns, max(len(matrix.weight) for matrix in matrices), self._threads, dense)
        self._kernels = {each: bind(each, isa.available()[0], dtype != torch.float32, scratch) for each in matrices}
        self._norms: dict[int, tuple[Norm | None, Norm]] = {id(None): (None, NO_NORM)}
        self._hidden = torch.empty(TOKENS * config.intermediate_size).numpy()
        scores = torch.empty(self._threads, QUERIES, config.context + -config.context % 16 + CHANNELS + 16).numpy()
        sums = torch.zeros(self._threads, 2 * QUERIES, config.head_size + -config.head_size % CHANNELS).numpy()
        scale, cap = np.float32(config.score_scale), np.float32(config.score_cap / config.score_scale)
        self._attentions = [
            AttentionArguments(
                self._norm(layer.query_norm),
                self._norm(layer.key_norm),
                config.window(index) or config.context,
                scale,
                cap,
                scores,
                sums,
            )
            for index, layer in enumerate(weights.layers)
        ]

    def linear(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        batch: Batch | None = None,
        wanted: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        y = out if out is not None else (torch.empty if wanted is None else torch.zeros)(len(x), matrix.outputs)
        inputs, outputs, mode = x.numpy(), y.numpy(), SET if out is None else ADD
        dense = _NO_MASK if batch is None else batch.dense.numpy()
        needs = _NO_ROWS if wanted is None else wanted.float().numpy()
        for rows in _tiles(len(inputs)):
            self._kernels[matrix](self._norm(norm), inputs[rows], dense[rows], needs[rows], outputs[rows], mode)
        return y

    def attention(
        self,
        layer: int,
        qkv: torch.Tensor,
        batch: Batch,
        rotary: Rotary,
        cache: LayerCache,
        heads: torch.Tensor | None = None,
    ) -> torch.Tensor:
        config, mask = self._config, _NO_MASK if batch.attention_mask is None else batch.attention_mask.numpy()
        tables, chosen = batch.block_tables[config.window(layer)].numpy(), _NO_HEADS if heads is None else heads.numpy()
        by_head = qkv.numpy().reshape(qkv.shape[0], -1, config.head_size)
        mixed = np.empty((len(by_head), config.heads, config.head_size), np.float32)
        attention(
            self._attentions[layer],
            Tokens(batch.positions.numpy(), batch.sequences.numpy(), tables, mask, chosen),
            Rotary(rotary.cos.numpy(), rotary.sin.numpy()),
            LayerCache(as_array(cache.keys), as_array(cache.values)),
            by_head,
            mixed,
        )
        return torch.from_numpy(mixed.reshape(len(mixed), -1))

    def mlp(
        self, layer: int, x: torch.Tensor, batch: Batch, out: torch.Tensor, neurons: torch.Tensor | None = None
    ) -> None:
        """The gate comes first. It tells which neurons fire, and only their rows of `up` and `down` are read."""
        weights, kernels = self._weights.layers[layer], self._kernels
        norm, size, inputs, outputs = self._norm(weights.mlp_norm), weights.gate.outputs, x.numpy(), out.numpy()
        mode = MULTIPLY_BY_RELU if self._weights.manifest.activation == DRELU else MULTIPLY
        for rows in _tiles(len(inputs)):
            tile, dense = inputs[rows], batch.dense.numpy()[rows]
            hidden = self._hidden[: len(tile) * size].reshape(-1, size)
            wanted = _NO_ROWS if neurons is None else neurons[rows].float().numpy()
            kernels[weights.gate](norm, tile, dense, wanted, hidden, SET)
            activate(self._activation, np.float32(weights.threshold), hidden, self._threads)
            if neurons is not None:
                hidden[wanted == 0] = 0
            if weights.up is not None:
                kernels[weights.up](norm, tile, dense, hidden, hidden, mode)
            kernels[weights.down](NO_NORM, hidden, dense, _NO_ROWS, outputs[rows], ADD)

    def _norm(self, norm: Norm | None) -> Norm:
        if norm is not None and id(norm) not in self._norms:  # The entry holds on to the norm, so its id stays its own.
            self._norms[id(norm)] = norm, norm._replace(weight=vector(norm.weight), bias=vector(norm.bias))
        return self._norms[id(norm)][1]


def _tiles(tokens: int) -> list[slice]:
    return [slice(first, first + TOKENS) for first in range(0, tokens, TOKENS)]
