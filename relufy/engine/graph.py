"""CUDA graphs of a decode step, for a few batch sizes. They remove the overhead of launching kernels from Python."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from relufy.engine.cache.kv_cache import KVCache, count_blocks
from relufy.engine.model_runner import ModelRunner
from relufy.engine.sequence import Chunk
from relufy.engine.transfer import InputBuffer
from relufy.kernels.batch import LENGTH, Batch, fits_cuda_graph

SIZES = 1, 2, 4, 8, 16, 32
# The fields of a `Batch` that change between replays, besides its block tables.
INPUTS = "ids", "positions", "sequences", "dense", "state_indices", "long_rope", "use_approximate_head", "state_table"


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
    """Captures a graph when its batch size is first needed. Steps that are not pure decode run eagerly.

    A graph reads each row's sequence and position on the device, so it serves both a batch of sequences and one
    sequence with draft tokens.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self.eager, self.prepare = runner, runner.prepare
        self._sizes = [size for size in SIZES if all(fits_cuda_graph(mlp, size) for mlp in runner.config.mlps)]
        self._graphs: dict[tuple[int, bool], _Graph] = {}  # By batch size and use of the approximate LM head.
        self._cache_size: list[int] = []

    def run(self, chunks: list[Chunk], cache: KVCache) -> torch.Tensor:
        if (cache_size := [pool.size for pool in cache.pools.values()]) != self._cache_size:
            self._graphs, self._cache_size = {}, cache_size  # Growing the cache changes its addresses.
        rows = sum(len(each.positions) for each in chunks)
        if rows > self._sizes[-1] or not all(map(_is_decode_step, chunks)):
            return self.eager.run(chunks, cache)
        size = next(size for size in self._sizes if size >= rows)
        batch = self.eager.batch_of(chunks)
        if (key := (size, batch.use_approximate_head is not None)) not in self._graphs:
            self._graphs[key] = _Graph(self.eager, batch, size, cache)
        return self._graphs[key].replay(batch)[:rows]


def _is_decode_step(chunk: Chunk) -> bool:
    return chunk.decoded and len(chunk.positions) == chunk.logit_count == 1 + len(chunk.draft)


class _Graph:
    """A captured step of `size` rows. Its inputs and logits stay at fixed addresses on the device."""

    def __init__(self, runner: ModelRunner, batch: Batch, size: int, cache: KVCache) -> None:
        names = [name for name in INPUTS if getattr(batch, name) is not None]
        width = min(cache.capacity, count_blocks(runner.config.context))
        columns = [getattr(batch, name).numpy()[:1].repeat(size, 0) for name in names]
        tables = [np.zeros((size, width), np.int32) for _ in batch.block_tables]
        self._inputs = InputBuffer(columns + tables, runner.device)
        arrays, tensors = self._inputs.arrays, self._inputs.tensors
        self._columns = dict(zip(names, arrays, strict=False))
        self._tables = dict(zip(batch.block_tables, arrays[len(names) :], strict=True))
        on_device: dict[str, Any] = dict(zip(names, tensors, strict=False))
        self._batch = Batch(
            **on_device,
            dense_from=size,
            starts=list(range(size + 1)),
            decoding=size,
            logit_rows=torch.arange(size, device=runner.device),
            block_tables=dict(zip(batch.block_tables, tensors[len(names) :], strict=True)),
        )

        def step() -> None:
            self._logits = runner.forward(self._batch, cache)

        if batch.state_table is not None:  # The warm-up must not advance a recurrent state, so no sequence gets rows.
            batch = replace(batch, state_table=batch.state_table.index_fill(1, torch.tensor(LENGTH), 0))
        self._upload(batch)
        self._replay = capture(step, runner.device)

    def replay(self, batch: Batch) -> torch.Tensor:
        self._upload(batch)
        self._replay()
        return self._logits

    def _upload(self, batch: Batch) -> None:
        for name, column in self._columns.items():
            values = getattr(batch, name).numpy()
            column[: len(values)] = values
            # Pad with copies of the last token, which read no extra weights and write the same values.
            column[len(values) :] = values[-1]
        for window, tables in batch.block_tables.items():
            self._tables[window][: tables.shape[0], : tables.shape[1]] = tables.numpy()
        self._inputs.upload()
