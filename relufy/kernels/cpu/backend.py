"""The CPU backend, which passes the runtime's tensors to the Numba kernels as zero-copy NumPy views.

Prefill and decode use the same kernels, and a token's result is bitwise identical in a batch of any size.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from relufy.formats.bit_planes import BitPlanes
from relufy.formats.manifest import ACTIVATIONS
from relufy.formats.weights import Layer, Matrix, Norm, Weights
from relufy.jit import share_threads_with_numba
from relufy.kernels.batch import Batch, LayerCache, Rotary
from relufy.kernels.cpu import isa
from relufy.kernels.cpu.arguments import (
    ADD,
    MULTIPLY,
    MULTIPLY_BY_RELU,
    NO_NORM,
    NO_TAPE,
    PLANE_TOKENS,
    SET,
    TOKENS,
    Scratch,
    make_counter,
    make_scratch,
    matrix_arguments,
    vector,
)
from relufy.kernels.cpu.attention import CHANNELS, QUERIES, AttentionArguments, Tokens, attention
from relufy.kernels.cpu.contention import TeamSizer
from relufy.kernels.cpu.input_sparse import input_sparse
from relufy.kernels.cpu.launch import CALL_WORDS, replay
from relufy.kernels.cpu.linear import linear, locate_project
from relufy.kernels.cpu.mixture import Experts, Routes, make_routes, mixture
from relufy.kernels.cpu.output_sparse import output_sparse
from relufy.kernels.cpu.pages import prefer_huge_pages
from relufy.kernels.cpu.planes.arguments import plane_arguments
from relufy.kernels.cpu.planes.decoding import strip_columns
from relufy.kernels.cpu.planes.linear import project_planes
from relufy.kernels.cpu.recurrence import make_buffers, recurrence, recurrent_arguments
from relufy.kernels.cpu.unpacking import Unpacker
from relufy.kernels.cpu.vectors import activate, add_carried
from relufy.models.plan import DRELU
from relufy.models.predictors import NEURONS
from relufy.models.spec import MlpSpec

_STAND_INS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_NO_ROWS, _NO_MASK, _NO_HEADS = np.empty((0, 0), np.float32), np.empty(0, np.bool_), np.empty((0, 0), np.bool_)
_NO_SCALES = np.empty((0, 0, 0, 0), np.float32)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """Return a NumPy view, cached on the tensor.

    Creating views every time would take a sixth of a small model's step.
    """
    if (array := tensor.__dict__.get("array")) is None:
        # View `data`, because a view of the tensor itself would form a cycle that is never freed.
        array = tensor.__dict__["array"] = tensor.data.view(_STAND_INS.get(tensor.dtype, tensor.dtype)).numpy()
    return array


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    tensor.__dict__["array"] = array
    return tensor


def bind(matrix: Matrix, instructions: isa.Generic, scratch: Scratch) -> partial[None]:
    """Return `linear` bound to this matrix and to the kernel for its layout and format, compiling that if needed."""
    operands = scratch, NO_NORM, _NO_ROWS, _NO_MASK, _NO_ROWS, _NO_ROWS, SET  # Only their types matter.
    if isinstance(matrix.format, BitPlanes):
        planes = plane_arguments(matrix, strip_columns(instructions))
        return partial(linear, planes._replace(project=project_planes(instructions)(planes, *operands)), scratch)
    unpacker = Unpacker(instructions, matrix.format.encoding)
    rows, locate = matrix_arguments(matrix, unpacker), (input_sparse if matrix.in_out else output_sparse)(unpacker)
    rows = rows._replace(project=locate_project(rows, *operands), worker=locate(rows, scratch, _NO_ROWS, SET))
    return partial(linear, rows, scratch)


class CpuBackend:
    def __init__(self, weights: Weights, dense: bool) -> None:
        self._weights, self._config = weights, weights.manifest.config
        self._activation, threads = ACTIVATIONS.index(weights.manifest.activation), share_threads_with_numba()
        config, matrices = self._config, [each for each in weights.matrices() if each.inputs and each.outputs]
        # Experts are left out, because the advice would page all of them in.
        prefer_huge_pages(matrix.weight for matrix in matrices if matrix.experts == 1)
        columns = max(max(matrix.inputs, matrix.format.columns) for matrix in matrices)
        self.step_tokens = tokens = PLANE_TOKENS if any(matrix.planes for matrix in matrices) else TOKENS
        rows = max(matrix.height for matrix in matrices)
        self._scratch = scratch = make_scratch(columns, rows, threads, dense, tokens)
        self._sizer = TeamSizer(scratch.team)
        self._bind = partial(bind, instructions=isa.available()[0], scratch=scratch)
        self._kernels = {each: self._bind(each) for each in matrices}
        self._tape, self._held = NO_TAPE, list[object]()
        self._norms: dict[int, tuple[Norm | None, Norm]] = {id(None): (None, NO_NORM)}
        self._up_mode = MULTIPLY_BY_RELU if weights.manifest.activation == DRELU else MULTIPLY
        self._scratches, self._routes = dict[MlpSpec, list[Scratch]](), dict[MlpSpec, Routes]()
        for mlp in {mlp for mlp in config.mlps if mlp.experts}:
            size, expert_parallel = max(config.hidden_size, mlp.expert_size), mlp.experts_per_token >= threads
            scratches = (
                [make_scratch(size, size, 1, dense, tokens) for _ in range(threads)] if expert_parallel else [scratch]
            )
            self._scratches[mlp], self._routes[mlp] = scratches, make_routes(mlp, config.hidden_size, scratches)
        self._mixtures = {
            index: (self._experts_of(layer, len(self._scratches[mlp])), self._routes[mlp])
            for index, (layer, mlp) in enumerate(zip(weights.layers, config.mlps, strict=True))
            if mlp.experts and layer.down.inputs  # The other device may hold all of a layer's experts.
        }
        self._hidden = torch.empty(tokens * max(mlp.intermediate_size for mlp in config.mlps)).numpy()
        self._bypassed = torch.empty(tokens, config.hidden_size).numpy()
        scores = torch.empty(threads, QUERIES, config.context + -config.context % 16 + CHANNELS + 16).numpy()
        head_size = max(config.head_size, config.full_head_size)
        sums = torch.zeros(threads, 2 * QUERIES, head_size + -head_size % CHANNELS).numpy()
        scale, cap = np.float32(config.score_scale), np.float32(config.score_cap / config.score_scale)
        self._attentions = [
            AttentionArguments(
                self._norm(layer.query_norm),
                self._norm(layer.key_norm),
                vector(layer.sinks),
                config.window(index) or config.context,
                scale,
                cap,
                scores,
                sums,
                make_counter(),
                self._scratch.team,
            )
            for index, layer in enumerate(weights.layers)
        ]
        self._recurrences = {
            index: (spec, recurrent_arguments(spec, layer.recurrence, scratch.team))
            for index, layer in enumerate(weights.layers)
            if layer.recurrence and (spec := config.recurrent)
        }

    def linear(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        batch: Batch | None = None,
        wanted: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        inputs, dense = as_array(x), _NO_MASK if batch is None else as_array(batch.dense)
        y = out if out is not None else _as_tensor(np.zeros((len(inputs), matrix.outputs), np.float32))
        needs, mode = _NO_ROWS if wanted is None else as_array(wanted).astype(np.float32), SET if out is None else ADD
        kernel = self._kernels.get(matrix) or self._bind(matrix)  # The byte counter passes single experts.
        for tile in self._tiles(inputs, dense, needs, as_array(y)):
            self._call(kernel, self._norm(norm), *tile, mode)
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
        config = self._config.for_layer(layer)
        mask = _NO_MASK if batch.attention_mask is None else as_array(batch.attention_mask)
        tables, chosen = (
            as_array(batch.block_tables[config.window(layer)]),
            _NO_HEADS if heads is None else as_array(heads),
        )
        positions, scales = as_array(batch.positions), _NO_SCALES if cache.scales is None else as_array(cache.scales)
        mixed = np.empty((len(positions), config.heads * config.head_size), np.float32)
        self._call(
            attention,
            self._attentions[layer],
            Tokens(positions, as_array(batch.sequences), tables, mask, chosen),
            Rotary(as_array(rotary.cos), as_array(rotary.sin)),
            LayerCache(as_array(cache.keys), as_array(cache.values), scales),
            as_array(qkv).reshape(len(mixed), -1, config.head_size),
            mixed.reshape(len(mixed), -1, config.head_size),
        )
        return _as_tensor(mixed)

    def recurrence(
        self, layer: int, projected: torch.Tensor, table: torch.Tensor, states: torch.Tensor
    ) -> torch.Tensor:
        spec, arguments = self._recurrences[layer]
        buffers = make_buffers(spec, as_array(projected))
        self._call(recurrence, arguments, as_array(table), as_array(states), buffers)
        return _as_tensor(buffers.mixed)

    def mlp(
        self, layer: int, x: torch.Tensor, batch: Batch, out: torch.Tensor, predicted: torch.Tensor | None = None
    ) -> None:
        """Compute the gate first, and then read only the active neurons' rows of `up` and `down`."""
        weights, kernels = self._weights.layers[layer], self._kernels
        if weights.router:
            logits = self.linear(x, weights.router_norm, weights.router)
            inputs = _NO_ROWS if predicted is None else as_array(predicted)
            for arrays in self._tiles(*map(as_array, (logits, x, batch.dense)), inputs, as_array(out)):
                self._call(mixture, self._scratch, *self._mixtures[layer], *arrays)
            return
        norm, unclipped, size = self._norm(weights.mlp_norm), self._norm(weights.bypass_norm), weights.gate.outputs
        allowed = _NO_ROWS if predicted is None else as_array(predicted).astype(np.float32)
        for tile, dense, wanted, outputs in self._tiles(as_array(x), as_array(batch.dense), allowed, as_array(out)):
            hidden = self._hidden[: len(tile) * size].reshape(-1, size)
            self._call(kernels[weights.gate], norm, tile, dense, wanted, hidden, SET)
            self._call(activate, self._activation, np.float32(weights.threshold), hidden, self._scratch.team)
            if predicted is not None:
                hidden[wanted == 0] = 0
            if weights.up is not None:
                self._call(kernels[weights.up], norm, tile, dense, hidden, hidden, self._up_mode)
            if weights.bypass and weights.carrier is None:  # It comes before `down`, since `out` may be `x`.
                self._call(kernels[weights.bypass], unclipped, tile, dense, _NO_ROWS, outputs, ADD)
            elif weights.bypass and weights.carrier is not None:
                carrier, bypassed, scratch = as_array(weights.carrier), self._bypassed[: len(tile)], self._scratch
                self._call(kernels[weights.bypass], unclipped, tile, dense, _NO_ROWS, bypassed, SET)
                self._call(add_carried, scratch.team, unclipped, carrier, tile, bypassed, scratch.floats[0], outputs)
            self._call(kernels[weights.down], NO_NORM, hidden, dense, _NO_ROWS, outputs, ADD)

    def capture(self, step: Callable[[], object], calls: int) -> Callable[[], None]:
        """Run `step`, and return a function that replays its kernel calls on the same memory, without Python.

        Nothing else that `step` does is repeated.
        """
        self._tape, self._held = tape, held = np.zeros(1 + calls * CALL_WORDS, np.intp), list[object]()
        try:
            replay(tape, self._scratch.team)  # The tape is empty, so this only compiles `replay`.
            step()
        finally:
            self._tape, self._held = NO_TAPE, []
        return partial(lambda _: self._replay(tape), held)

    def _replay(self, tape: np.ndarray) -> None:
        self._sizer.adjust()
        replay(tape, self._scratch.team)

    def _experts_of(self, layer: Layer, threads: int) -> Experts:
        last = predictor.last if (predictor := layer.predictors.get(NEURONS)) else layer.gate
        gate, up, down, predicting = (
            self._kernels[each].args[0] for each in (layer.gate, layer.up or layer.gate, layer.down, last)
        )
        return Experts(
            gate=gate,
            up=up,
            down=down,
            predictor=predicting,
            predictor_inputs=torch.empty(threads, self.step_tokens if predictor else 0, last.inputs).numpy(),
            predictor_norm=self._norm(predictor.last_norm if predictor else None),
            norm=self._norm(layer.mlp_norm),
            no_norm=NO_NORM,
            activation=self._activation,
            threshold=np.float32(layer.threshold),
            up_mode=self._up_mode,
            correction_bias=vector(layer.correction_bias),
            expert_scales=vector(layer.expert_scales),
            expert_bias=_NO_ROWS if layer.expert_bias is None else as_array(layer.expert_bias),
        )

    def _call(self, kernel: Callable[..., None], *arguments: object) -> None:
        if len(self._tape):
            if self._tape[0] + CALL_WORDS >= len(self._tape):
                raise OverflowError("The step has more kernel calls than fit on its tape.")
            self._held.append(arguments)
        self._sizer.adjust()
        kernel(self._tape, *arguments)

    def _norm(self, norm: Norm | None) -> Norm:
        if norm is not None and id(norm) not in self._norms:  # The entry keeps the norm alive, so its id is not reused.
            self._norms[id(norm)] = norm, norm._replace(weight=vector(norm.weight), bias=vector(norm.bias))
        return self._norms[id(norm)][1]

    def _tiles(self, *arrays: np.ndarray) -> list[tuple[np.ndarray, ...]]:
        """Split arrays with a row for each token into tiles that the scratch memory holds."""
        if len(arrays[0]) <= (tokens := self.step_tokens):
            return [arrays]
        return [tuple(each[first : first + tokens] for each in arrays) for first in range(0, len(arrays[0]), tokens)]
