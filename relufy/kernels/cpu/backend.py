"""Hands the runtime's tensors to the kernels, as NumPy views of the same memory."""

from dataclasses import replace

import numpy as np
import torch

from relufy.formats.manifest import ACTIVATIONS
from relufy.formats.packing import GROUP
from relufy.formats.weights import Matrix, Norm, Weights
from relufy.jit import share_threads_with_numba
from relufy.kernels.cache import Cache
from relufy.kernels.cpu import gemm, gemv, sublayers, vectors
from relufy.kernels.cpu.isa.avx2 import PAIR
from relufy.kernels.cpu.isa.generic import AVX2, STREAMS, VNNI, WIDE
from relufy.kernels.cpu.pages import prefer_huge_pages
from relufy.kernels.reference import ReferenceBackend

# From this many tokens on, one dense product beats a pass of the kernels for each.
DENSE_TOKENS = 8
_STAND_INS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_NO_VALUES, _NO_MASK, _NO_LEVELS = np.empty(0, np.float32), np.empty(0, np.bool_), np.empty(0, np.int8)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(_STAND_INS.get(tensor.dtype, tensor.dtype)).numpy()


class CpuBackend:
    def __init__(self, weights: Weights, cache: Cache, dense: bool) -> None:
        # Integers pay where vectors have 256 bits, and with VNNI for picking outputs. In fp32, nothing is rounded.
        self._rounds = cache.keys.dtype != torch.float32
        self._integers = self._rounds and AVX2 and not WIDE
        self._prefill = (IntegerPrefill if self._integers else ReferenceBackend)(weights, cache, unpack)
        self._config = config = weights.manifest.config
        prefer_huge_pages(matrix.weight for matrix in weights.matrices())
        threads = share_threads_with_numba()
        longest = max(
            config.hidden_size,
            config.intermediate_size,
            (config.heads + 2 * config.kv_heads) * config.head_size,
            cache.slots,
        )
        longest += -longest % PAIR
        scratch = gemv.Scratch(
            normed=torch.zeros(longest).numpy(),
            first=torch.zeros(longest).numpy(),
            second=torch.zeros(longest).numpy(),
            shares=torch.zeros(threads, longest).numpy(),
            factors=torch.zeros(threads, STREAMS, longest // 16 + 32).numpy(),
            live=np.zeros(config.hidden_size + longest, np.intp),
            heads=np.zeros(config.heads + 2 * config.kv_heads, np.intp),
            every=np.arange(max(longest, config.vocab)),
            dense=dense,
        )
        activation = ACTIVATIONS.index(weights.manifest.activation)
        self._attentions, self._mlps, self._predictors = [], [], {}
        for index, layer in enumerate(weights.layers):
            tensors = cache.keys[index], cache.values[index], cache.filled[index], *cache.rotary[index]
            kv = sublayers.LayerCache(*map(as_array, (*tensors, cache.recent[index], cache.known[index])))
            up = layer.up or Matrix(layer.gate.weight[:0], None, in_out=False)
            qkv, o, *feed_forward = map(self._matrix, (layer.qkv, layer.o, layer.gate, up, layer.down))
            scale, cap = np.float32(config.score_scale), np.float32(config.score_cap / config.score_scale)
            window = config.window(index) or cache.slots
            heads = sublayers.Heads(self._norm(layer.query_norm), self._norm(layer.key_norm), window, scale, cap)
            self._attentions.append((self._norm(layer.attention_norm), qkv, o, heads, kv, scratch))
            level = np.float32(layer.threshold)
            self._mlps.append((self._norm(layer.mlp_norm), *feed_forward, activation, level, scratch))
            for kind, predictor in layer.predictors.items():
                first = predictor.first or Matrix(predictor.last.weight[:0], None, in_out=False)
                matrices = self._matrix(first), self._matrix(predictor.last)
                chosen = torch.zeros(1, len(predictor.last.weight), dtype=torch.bool)
                self._predictors[index, kind] = (self._norm(predictor.norm), *matrices, scratch), chosen
        self._head = self._norm(weights.final_norm), self._matrix(weights.head), scratch
        self._logits = torch.zeros(config.vocab)
        packed = [each for each in weights.matrices()[1:] if each.packing and each.columns and len(each.weight)]
        kinds = {_suits_integers(each, 4, 8): each for each in packed}
        for matrix in kinds.values():  # compiled now, so that no prompt waits for it
            few = replace(matrix, weight=matrix.weight[:GROUP])
            self._prefill.multiply(torch.zeros(1, len(few.weight) if few.in_out else few.columns), few)

    def attention(
        self,
        layer: int,
        x: torch.Tensor,
        out: torch.Tensor,
        positions: torch.Tensor,
        groups: torch.Tensor | None = None,
    ) -> None:
        if x.shape[0] >= DENSE_TOKENS:
            return self._prefill.attention(layer, x, out, positions)
        inputs, outputs = x.numpy(), out.numpy()
        chosen = _NO_MASK if groups is None else groups.numpy()
        for token, position in enumerate(positions.tolist()):
            sublayers.attention(*self._attentions[layer], inputs[token], outputs[token], position, chosen)

    def mlp(
        self, layer: int, x: torch.Tensor, out: torch.Tensor, neurons: range, mask: torch.Tensor | None = None
    ) -> None:
        if x.shape[0] >= DENSE_TOKENS or not neurons:
            return self._prefill.mlp(layer, x, out, neurons, mask)
        inputs, outputs = x.numpy(), out.numpy()
        for token in range(len(inputs)):
            allowed = _NO_MASK if mask is None else mask.numpy()[token]
            sublayers.mlp(*self._mlps[layer], inputs[token], outputs[token], neurons.start, neurons.stop, allowed)

    def queries(self, layer: int, x: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        norm, qkv, *_, scratch = self._attentions[layer]
        wanted = self._config.heads * self._config.head_size
        sublayers.norm_and_project(norm, qkv, scratch, x.numpy()[0], scratch.first, wanted)
        return self._prefill.queries_in(layer, torch.from_numpy(scratch.first[:wanted]), position)

    def predict(self, layer: int, kind: str, x: torch.Tensor) -> torch.Tensor:
        arguments, chosen = self._predictors[layer, kind]
        sublayers.predict(*arguments, x.numpy()[0], chosen.numpy()[0])
        return chosen

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        sublayers.norm_and_project(*self._head, x.numpy()[-1], self._logits.numpy(), self._config.vocab)
        return self._logits

    def _matrix(self, matrix: Matrix) -> gemv.Matrix:
        integers = self._integers or (self._rounds and VNNI and not matrix.in_out)
        return _matrix(matrix, integers and _suits_integers(matrix, 4))

    def _norm(self, norm: Norm | None) -> vectors.Norm:
        eps, centred = float(self._config.norm_eps), not self._config.rms_norm
        if norm is None:
            return vectors.Norm(_NO_VALUES, _NO_VALUES, eps, centred, False)
        return vectors.Norm(norm.weight.numpy(), _vector(norm.bias), eps, centred, norm.relu)


class IntegerPrefill(ReferenceBackend):
    def multiply(self, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        if not _suits_integers(matrix, 4, 8):
            return super().multiply(x, matrix)
        (tokens, inputs), outputs = x.shape, matrix.columns if matrix.in_out else len(matrix.weight)
        room = gemm.make_room(tokens, inputs, outputs, torch.get_num_threads())
        sublayers.multiply(_matrix(matrix), x.float().contiguous().numpy(), room)
        return torch.from_numpy(room.y)[:tokens, :outputs]


def _suits_integers(matrix: Matrix, *bits: int) -> bool:
    """The integer kernels read rows with a scale for each group, and no other scales."""
    packing = matrix.packing
    return bool(packing and packing.grouped and packing.bits in bits and packing.column_scales is None)


def unpack(matrix: Matrix, first: int, slab: torch.Tensor) -> None:
    sublayers.unpack(_matrix(matrix), first // GROUP, as_array(slab), torch.get_num_threads())
    if matrix.column_scales is not None:
        scales = matrix.column_scales[first : first + slab.shape[1]]
        slab[:, : len(scales)] *= scales


def _matrix(matrix: Matrix, integers: bool = False) -> gemv.Matrix:
    levels = _NO_LEVELS if matrix.codebook is None else matrix.codebook.numpy()
    weight, threshold = as_array(matrix.weight), np.float32(matrix.threshold)
    scales, bias = _vector(matrix.column_scales), _vector(matrix.bias)
    return gemv.Matrix(weight, matrix.columns, levels, scales, bias, matrix.in_out, threshold, integers)


def _vector(values: torch.Tensor | None) -> np.ndarray:
    return _NO_VALUES if values is None else values.numpy()
