"""CUDA graphs of a decode step, for a few batch sizes. They remove the overhead of launching kernels from Python."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn import functional

from relufy.engine.cache.kv_cache import KVCache, count_blocks
from relufy.engine.model_runner import ModelRunner
from relufy.engine.sequence import Chunk
from relufy.kernels.batch import Batch, fits_cuda_graph

SIZES = 1, 2, 4, 8, 16, 32


def capture(step: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """Return a function that replays `step` on the same memory. Without CUDA, that is `step` itself."""
    if device.type != "cuda":
        return step
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # Warm up, because compilation and autotuning cannot run during capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    return graph.replay


class GraphRunner:
    """Captures a graph when its batch size is first needed. Steps that are not pure decode run eagerly."""

    def __init__(self, runner: ModelRunner) -> None:
        self.eager, self.prepare = runner, runner.prepare
        self._sizes = [size for size in SIZES if all(fits_cuda_graph(mlp, size) for mlp in runner.config.mlps)]
        self._graphs: dict[tuple[int, bool], _Graph] = {}  # By batch size and use of the approximate LM head.
        self._cache_size: list[int] = []

    def run(self, chunks: list[Chunk], cache: KVCache) -> torch.Tensor:
        if (cache_size := [pool.size for pool in cache.pools.values()]) != self._cache_size:
            self._graphs, self._cache_size = {}, cache_size  # Growing the cache changes its addresses.
        decoding = all(each.decoded and len(each.positions) == each.logit_count == 1 for each in chunks)
        if not decoding or len(chunks) > self._sizes[-1]:
            return self.eager.run(chunks, cache)
        size = next(size for size in self._sizes if size >= len(chunks))
        # Pad with copies of the last token, which read no extra weights and write the same values.
        batch = self.eager.batch_of(chunks + (size - len(chunks)) * chunks[-1:])
        if (key := (size, batch.use_approximate_head is not None)) not in self._graphs:
            self._graphs[key] = _Graph(self.eager, batch, cache)
        return self._graphs[key].replay(batch)[: len(chunks)]


class _Graph:
    """A captured step. Its inputs and logits stay at fixed addresses on the device."""

    def __init__(self, runner: ModelRunner, batch: Batch, cache: KVCache) -> None:
        width = min(cache.capacity, count_blocks(runner.config.context))
        tables = {key: functional.pad(each, (0, width - each.shape[1])) for key, each in batch.block_tables.items()}
        self._batch = replace(batch, block_tables=tables).to(runner.device)

        def step() -> None:
            self._logits = runner.forward(self._batch, cache)

        self._replay = capture(step, runner.device)

    def replay(self, batch: Batch) -> torch.Tensor:
        for name in ("ids", "positions", "state_indices", "long_rope", "use_approximate_head"):
            if (values := getattr(batch, name)) is not None:
                getattr(self._batch, name).copy_(values)
        for window, tables in batch.block_tables.items():
            self._batch.block_tables[window][:, : tables.shape[1]].copy_(tables)
        self._replay()
        return self._logits
