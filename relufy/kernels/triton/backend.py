"""The Triton backend: GEMV for one token, sparse GEMM for a few, and dense matmuls for more."""

from dataclasses import replace
from itertools import takewhile

import torch

from relufy.formats.weights import Layer, Matrix, Norm, Weights
from relufy.kernels.batch import GPU_STEP_TOKENS, Batch, LayerCache, Rotary, fits_cuda_graph
from relufy.kernels.reference import add_bypass, unfused_mlp
from relufy.kernels.triton import prefill
from relufy.kernels.triton.launch import Launcher
from relufy.kernels.triton.operands import Inputs
from relufy.kernels.triton.tiles import FEW_TOKENS, by_gemv
from relufy.models.experts import Routing


class TritonBackend:
    step_tokens = GPU_STEP_TOKENS

    def __init__(self, weights: Weights, dtype: torch.dtype, dense: bool, autotune: bool) -> None:
        self._weights, self._config, self._dense = weights, weights.manifest.config, dense
        self.launcher = Launcher(weights.manifest, weights.device, dtype, dense, autotune)

    def linear(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        batch: Batch | None = None,
        wanted: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        mask = None if wanted is None else Inputs(wanted)
        return self._project(Inputs(x, norm).of_batch(batch), matrix, mask, out).float()

    def attention(
        self,
        layer: int,
        qkv: torch.Tensor,
        batch: Batch,
        rotary: Rotary,
        cache: LayerCache,
        heads: torch.Tensor | None = None,
    ) -> torch.Tensor:
        config, window, gates = self._config.for_layer(layer), self._config.window(layer), None
        if qkv.shape[1] > (ungated := (config.heads + 2 * config.kv_heads) * config.head_size):
            qkv, gates = qkv[:, :ungated].contiguous(), qkv[:, ungated:]
        queries = self.launcher.store_kv(self._weights.layers[layer], window, qkv, batch, rotary, cache)
        # The decode kernel handles all of a small batch. In a large one, it handles the leading one-token sequences.
        single = len(list(takewhile(lambda each: each[0] == each[1], enumerate(batch.starts[1:], 1))))
        decoding = len(qkv) if len(qkv) <= FEW_TOKENS else single
        mixed = self.launcher.attend(window, queries, batch, cache, heads, decoding, self._weights.layers[layer].sinks)
        return mixed if gates is None else mixed.mul_(gates.sigmoid())

    def recurrence(
        self, layer: int, projected: torch.Tensor, table: torch.Tensor, states: torch.Tensor
    ) -> torch.Tensor:
        spec, weights = self._config.recurrent, self._weights.layers[layer].recurrence
        assert spec and weights
        return self.launcher.recurrence(spec, weights, projected.contiguous(), table, states)

    def mlp(
        self, layer: int, x: torch.Tensor, batch: Batch, out: torch.Tensor, predicted: torch.Tensor | None = None
    ) -> None:
        mlp, weights = self._config.specs[layer].mlp, self._weights.layers[layer]
        fusable = _is_fusable(weights, len(x))
        if mlp.experts or (predicted is not None and not fusable):
            few = len(x) <= FEW_TOKENS and fits_cuda_graph(mlp, len(x))
            return unfused_mlp(self, self._weights, layer, x, batch, out, predicted, self._gemvs if few else None)
        inputs = Inputs(x, weights.mlp_norm).of_batch(batch)
        own_launch = weights.bypass is not None and not (fusable and _bypass_reads_like_gate(weights))
        fused = replace(weights, bypass=None, carrier=None) if own_launch else weights
        hidden = self.launcher.gate_up(inputs, fused, predicted) if fusable else self._gate_up(inputs, fused)
        if own_launch:
            add_bypass(self, weights, x, batch, out)
        self._project(hidden.of_batch(batch), weights.down, out=out)

    def _gate_up(self, inputs: Inputs, layer: Layer) -> Inputs:
        """Return the outputs of the gate and `up`. The kernel that reads them applies the activation function."""
        gate, up, tokens = layer.gate, layer.up, len(inputs.x)
        hidden = Inputs(inputs.x, None, self._weights.manifest.activation, layer.threshold)
        same_inputs = up is not None and up.threshold == gate.threshold
        if by_gemv(tokens, gate) and same_inputs and up and up.in_out and gate.in_out:
            both = inputs.x.new_empty(tokens, 2, gate.outputs)
            self.launcher.gemv(inputs, gate, both, second=up)
            return hidden._replace(x=both[:, 0], up=both[:, 1])
        shared = same_inputs and tokens > 1 and not any(_needs_depths(inputs, each) for each in (gate, up) if each)
        prepared = self.launcher.prepare(inputs, gate.threshold) if shared else None
        hidden = hidden._replace(x=self._project(inputs, gate, prepared=prepared))
        return hidden._replace(up=self._project(inputs, up, hidden, prepared=prepared)) if up else hidden

    def _project(
        self,
        inputs: Inputs,
        matrix: Matrix,
        mask: Inputs | None = None,
        out: torch.Tensor | None = None,
        prepared: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return the matmul, or add it to `out`. Outputs whose `mask` is zero may be skipped.

        That of a prefill may be in 16 bits. `prepared` saves preparing the same inputs twice.
        """
        tokens, mask = len(inputs.x), None if self._dense else mask
        if _needs_depths(inputs, matrix) and not by_gemv(tokens, matrix):
            return self._project_planes(inputs, matrix, out)
        if prepared is None and not by_gemv(tokens, matrix):
            prepared = self.launcher.prepare(inputs, matrix.threshold)
        if prepared is not None and tokens > FEW_TOKENS:
            y = prefill.multiply(prepared, matrix, self.launcher.unpack)
            return y if out is None else out.add_(y)
        y = inputs.x.new_empty(tokens, matrix.outputs) if out is None else out
        if prepared is None:
            self.launcher.gemv(inputs, matrix, y, out is not None, mask.x if mask and not mask.activation else None)
        else:
            self.launcher.gemm(prepared, matrix, y, out is not None, mask)
        return y

    def _project_planes(self, inputs: Inputs, matrix: Matrix, out: torch.Tensor | None) -> torch.Tensor:
        """Multiply by each plane. A prompt that shares the step reads them all, and so can use cuBLAS."""
        tokens = len(inputs.x)
        y = inputs.x.new_empty(tokens, matrix.outputs, dtype=torch.float32) if out is None else out
        if inputs.dense_from is None or tokens - inputs.dense_from <= FEW_TOKENS:
            self.launcher.planes_gemm(inputs, matrix, y, out is not None)
            return y
        head, prompt = slice(inputs.dense_from), slice(inputs.dense_from, None)
        self.launcher.planes_gemm(inputs.tokens(head), matrix, y[head], out is not None)
        rest = self._project(inputs.tokens(prompt)._replace(dense_from=0), matrix)
        y[prompt] = rest if out is None else y[prompt] + rest
        return y

    def _gemvs(
        self,
        routing: Routing,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        batch: Batch,
        wanted: torch.Tensor | None,
    ) -> torch.Tensor:
        """Compute `by_expert` of reference.py in one launch."""
        y, mask = x.new_empty(len(x), matrix.outputs), None if self._dense else wanted
        self.launcher.gemv(Inputs(x, norm).of_batch(batch), matrix, y, False, mask, routing.chosen.flatten())
        return y


def _needs_depths(inputs: Inputs, matrix: Matrix) -> bool:
    """Return whether the matmul is in bit planes, and is not that of a long prompt, for which they are dequantized."""
    return bool(matrix.planes) and (inputs.dense_from != 0 or len(inputs.x) <= FEW_TOKENS)


def _is_fusable(layer: Layer, tokens: int) -> bool:
    """Return whether `Launcher.gate_up` computes this MLP's neurons."""
    return not (layer.up or layer.gate).in_out and by_gemv(tokens, layer.gate) and by_gemv(tokens, layer.down)


def _bypass_reads_like_gate(layer: Layer) -> bool:
    bypass, norm = layer.bypass, layer.mlp_norm
    return bypass is None or (bypass.in_out == layer.gate.in_out and not (norm and norm.relu))
