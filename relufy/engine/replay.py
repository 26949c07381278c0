"""A step of the cpu backend as one compiled call. In a small model, the Python between its kernels takes as long."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from relufy.engine.kv_cache import KVCache
from relufy.engine.model_runner import ModelRunner
from relufy.engine.sequence import Chunk
from relufy.kernels.batch import Rotary
from relufy.models.family import ModelConfig

MOST_TOKENS = 32  # With more, Python's share of a step is too small to matter.
CALLS_A_LAYER = 7
TABLE_STEP = 64  # A longer block table needs a new capture, so it grows by this many blocks.


def can_replay(config: ModelConfig) -> bool:
    """Return whether the layers are kernels alone. The others have steps in torch, which a replay would leave out."""
    return not (config.parallel_residual or config.output_norms or config.post_norm)


class ReplayRunner:
    """A step is captured as it runs, and replayed for as long as the following ones have the same sizes."""

    def __init__(self, runner: ModelRunner, capture: Callable[[Callable[[], object], int], Callable[[], None]]) -> None:
        self.eager, self.prepare, self._capture = runner, runner.prepare, capture
        self._sizes: object = None
        self._inputs: list[np.ndarray] = []

    def run(self, chunks: list[Chunk], cache: KVCache) -> torch.Tensor:
        runner, batch = self.eager, self.eager.batch_of(chunks, TABLE_STEP)
        if len(batch.ids) > MOST_TOKENS:
            return runner.forward(batch, cache)
        x, rotaries = runner.embed(batch), runner.rotaries(batch.positions)
        tensors = x, batch.positions, batch.sequences, batch.dense, *batch.block_tables.values()
        inputs = [each.numpy() for each in (*tensors, *(part for each in _distinct(rotaries) for part in each))]
        # A cache that has grown has moved.
        sizes = [each.shape for each in inputs], [(pool, pool.size) for pool in cache.pools.values()]
        if sizes == self._sizes:
            for kept, new in zip(self._inputs, inputs, strict=True):
                kept[...] = new
            self._replay()
        else:
            layers, self._sizes = range(runner.config.layers), None
            step = partial(runner.through_layers, x, batch, cache, layers, rotaries)
            self._replay: Callable[[], None] = self._capture(step, CALLS_A_LAYER * len(layers))
            self._sizes, self._inputs = sizes, inputs
        return runner.logits(torch.from_numpy(self._inputs[0][batch.logit_rows.numpy()]))


def _distinct(rotaries: list[Rotary]) -> list[Rotary]:
    return list({id(each): each for each in rotaries}.values())
