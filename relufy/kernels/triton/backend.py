"""The Triton backend: GEMV for one token, sparse GEMM for a few, and dense matmuls for more."""

from itertools import takewhile

import torch

from relufy.formats.weights import Matrix, Norm, Weights, normed
from relufy.hardware import multiplies_natively
from relufy.kernels.batch import GPU_STEP_TOKENS, Batch, LayerCache, Rotary, fits_cuda_graph
from relufy.kernels.reference import attended, cached, thresholded, unfused_mlp
from relufy.kernels.triton import prefill
from relufy.kernels.triton.launch import Launcher
from relufy.kernels.triton.tiles import FEW_TOKENS
from relufy.models.experts import Routing


class TritonBackend:
    step_tokens = GPU_STEP_TOKENS

    def __init__(self, weights: Weights, dtype: torch.dtype, dense: bool, autotune: bool) -> None:
        self._weights, self._config, self._dense = weights, weights.manifest.config, dense
        self._launcher = Launcher(weights.manifest, weights.device, dtype, dense, autotune)
        self._dtype = dtype if multiplies_natively(weights.device, dtype) else torch.float32

    def linear(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        batch: Batch | None = None,
        wanted: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if len(x) > FEW_TOKENS:
            y = prefill.multiply(
                thresholded(normed(x, norm), matrix, batch).to(self._dtype), matrix, self._launcher.unpack
            )
            y = y if matrix.bias is None else y.add_(matrix.bias)
            return y if out is None else out.add_(y)
        y = out if out is not None else (x.new_empty if wanted is None else x.new_zeros)(len(x), matrix.outputs)
        launch = self._launcher.gemv if len(x) == 1 else self._launcher.gemm
        launch(x, norm, matrix, y, out is not None, batch.dense if batch else None, None if self._dense else wanted)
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
        config, window, tokens = self._config, self._config.window(layer), len(qkv)
        queries = self._launcher.store_kv(self._weights.layers[layer], window, qkv, batch, rotary, cache)
        mixed = queries.new_empty(tokens, config.kv_heads, config.heads // config.kv_heads, config.head_size)
        # The paged kernel handles all of a small batch. In a large one, it handles the leading one-token sequences.
        single = len(list(takewhile(lambda each: each[0] == each[1], enumerate(batch.starts[1:], 1))))
        paged = tokens if tokens <= FEW_TOKENS else single
        for rows in (slice(first, min(first + FEW_TOKENS, paged)) for first in range(0, paged, FEW_TOKENS)):
            self._launcher.attend(window, queries, batch, cache, heads, mixed, rows)
        for sequence, rows, earlier, visible in attended(batch, config, window, single) if paged < tokens else ():
            grouped = queries[rows].to(self._dtype).unflatten(1, (config.kv_heads, -1)).permute(1, 2, 0, 3)
            keys, values = cached(cache, batch.block_tables[window][sequence], earlier)
            mixed[rows] = prefill.attend(config, grouped, keys, values, visible).permute(2, 0, 1, 3)
            if heads is not None:
                mixed[rows].masked_fill_(~heads[rows, :, None, None], 0)
        return mixed.flatten(1)

    def mlp(
        self, layer: int, x: torch.Tensor, batch: Batch, out: torch.Tensor, predicted: torch.Tensor | None = None
    ) -> None:
        mlp = self._config.specs[layer].mlp
        if len(x) > 1 or mlp.experts or mlp.bypass:
            few = len(x) <= FEW_TOKENS and fits_cuda_graph(mlp, len(x))
            return unfused_mlp(self, self._weights, layer, x, batch, out, predicted, self._gemvs if few else None)
        weights = self._weights.layers[layer]
        self.linear(self._launcher.gate_up(x, weights, batch.dense, predicted), None, weights.down, batch, out=out)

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
        y, experts = (x.new_empty if wanted is None else x.new_zeros)(len(x), matrix.outputs), routing.chosen.flatten()
        self._launcher.gemv(x, norm, matrix, y, False, batch.dense, None if self._dense else wanted, experts)
        return y
