"""A step of the cpu backend as one compiled call. In a small model, the Python between its kernels takes as long."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from relufy.engine.cache.kv_cache import KVCache
from relufy.engine.model_runner import ModelRunner
from relufy.engine.sequence import Chunk
from relufy.formats.weights import Weights
from relufy.kernels.batch import Rotary

MOST_TOKENS = 32  # With more, Python's share of a step is too small to matter.
MOST_STEPS = 8  # Each holds its activations, so the least recently used is dropped.
CALLS_A_LAYER = 7
TABLE_STEP = 64  # A longer block table needs a new capture, so it grows by this many blocks.


def can_replay(weights: Weights) -> bool:
    """Return whether the layers are kernels alone. The others have steps in torch, which a replay would leave out."""
    predictors = (each for layer in weights.layers for each in layer.predictors.values())
    if any(each.last.experts == 1 or each.ahead for each in predictors):  # A mixture's own are part of its kernel.
        return False
    config = weights.manifest.config
    between_sublayers = config.parallel_residual or config.output_norms or config.post_norm
    return not (between_sublayers or config.projection_norms or config.query_beta)


class ReplayRunner:
    """A step is captured as it runs, and replayed for later ones that have the same sizes."""

    def __init__(self, runner: ModelRunner, capture: Callable[[Callable[[], object], int], Callable[[], None]]) -> None:
        self.eager, self.prepare, self._capture = runner, runner.prepare, capture
        self._steps: dict[object, tuple[list[np.ndarray], Callable[[], None]]] = {}  # the inputs, and the replay
        self._predicts = runner.weights.predicts
        self._pools: object = None
        self._rope_tables: list[np.ndarray] = []

    def run(self, chunks: list[Chunk], cache: KVCache) -> torch.Tensor:
        runner, batch = self.eager, self.eager.batch_of(chunks, TABLE_STEP)
        if len(batch.ids) > MOST_TOKENS or any(each.sequence.long_rope for each in chunks):
            return runner.forward(batch, cache)
        if (pools := [(pool, pool.size) for pool in cache.pools.values()]) != self._pools:
            self._steps, self._pools = {}, pools  # A cache that has grown has moved.
        x, tables = runner.embed(batch), batch.block_tables.values()
        inputs = [each.numpy() for each in (x, batch.positions, batch.sequences, batch.dense, *tables)]
        sizes = batch.decoding if self._predicts else 0, *(each.shape for each in inputs)
        if found := self._steps.pop(sizes, None):
            for kept, new in zip(found[0], inputs + self._rope(inputs[1]), strict=True):
                kept[...] = new
            found[1]()
        else:
            layers, rotaries = range(runner.config.layers), runner.rotaries(batch.positions)
            step = partial(runner.through_layers, x, batch, cache, layers, rotaries)
            found = inputs + _arrays(rotaries), self._capture(step, CALLS_A_LAYER * len(layers))
        self._steps[sizes] = found
        if len(self._steps) > MOST_STEPS:
            del self._steps[next(iter(self._steps))]
        return runner.logits(torch.from_numpy(found[0][0][batch.logit_rows.numpy()]), batch.screened)

    def _rope(self, positions: np.ndarray) -> list[np.ndarray]:
        if not self._rope_tables or positions.max() >= len(self._rope_tables[0]):
            self._rope_tables = _arrays(self.eager.rotaries(torch.arange(2 * positions.max() + 256)))
        return [table[positions] for table in self._rope_tables]


def _arrays(rotaries: list[Rotary]) -> list[np.ndarray]:
    """Return the cosines and sines of those that are distinct."""
    return [part.numpy() for each in {id(each): each for each in rotaries}.values() for part in each]
