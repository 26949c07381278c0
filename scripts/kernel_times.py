"""Kernel microbenchmarks for gpu_bench.py. Each runs on every layer in one CUDA graph, so no weights are cached."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from statistics import median
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import torch
from dense_baseline import DenseLayer
from torch.nn import functional

from relufy import Engine
from relufy.engine.cache.kv_cache import KVCache
from relufy.engine.graph import capture
from relufy.engine.model_runner import ModelRunner
from relufy.engine.sequence import Chunk
from relufy.engine.sequence import Sequence as TokenSequence
from relufy.formats.weights import Matrix, Weights
from relufy.kernels.batch import Batch
from relufy.kernels.reference import ReferenceBackend
from relufy.kernels.triton.backend import TritonBackend


def microseconds(work: Callable[[Any], object], items: Sequence[Any], device: torch.device) -> float:
    """Return the time of `work` per item, as the median of five timings of ten passes.

    The interpreter runs one pass.
    """
    replay, times = capture(lambda: [work(item) for item in items], device), []
    timings, passes = (5, 10) if device.type == "cuda" else (1, 1)
    for _ in range(timings):
        torch.get_device_module(device).synchronize()
        started = perf_counter()
        for _ in range(passes):
            replay()
        torch.get_device_module(device).synchronize()
        times.append(perf_counter() - started)
    return 1e6 * median(times) / passes / len(items)


def copy_gb_per_s(size: int, device: torch.device) -> float:
    """Return the bandwidth of a copy, counting both the bytes read and the bytes written."""
    source = torch.randn(size // 4, device=device)
    return 2 * size / microseconds(torch.empty_like(source).copy_, [source], device) / 1e3


def cublas_times(layers: list[DenseLayer]) -> dict[str, float]:
    def time(name: str) -> float:
        matrices = [getattr(layer, name) for layer in layers]
        x = torch.randn_like(matrices[0][:1])
        return microseconds(lambda matrix: functional.linear(x, matrix), matrices, x.device)

    return {"qkv": time("qkv"), "o": time("o"), "mlp": time("gate_up") + time("down")}


def matmul_times(engine: Engine, ids: list[int]) -> dict[str, float]:
    """Return the microseconds of `qkv`, `o` and the MLP with their fused steps, on the inputs of the last id."""
    weights, calls = engine.model.weights, defaultdict[str, list[Callable[[], object]]](list)
    backend = TritonBackend(weights, engine.model.dtype, False, engine.options.autotune)
    scratch = torch.zeros(1, weights.manifest.config.hidden_size, device=weights.device)

    def linear(
        x: torch.Tensor, norm: Any, matrix: Matrix, batch: Any = None, _: Any = None, out: Any = None
    ) -> torch.Tensor:
        if matrix is not weights.head:
            again = partial(backend.linear, x.clone(), norm, matrix, batch, out=None if out is None else scratch)
            calls["qkv" if out is None else "o"].append(again)
        return backend.linear(x, norm, matrix, batch, out=out)

    def mlp(layer: int, x: torch.Tensor, batch: Batch, out: torch.Tensor) -> None:
        calls["mlp"].append(partial(backend.mlp, layer, x.clone(), batch, scratch))
        backend.mlp(layer, x, batch, out)

    recorder: Any = SimpleNamespace(linear=linear, mlp=mlp, attention=backend.attention)
    cache, sequence = _cache_for(weights, ids)
    ModelRunner(weights, backend).run([Chunk(sequence, range(len(ids) - 1))], cache)
    ModelRunner(weights, recorder).run([Chunk(sequence, [len(ids) - 1])], cache)
    return {name: microseconds(call, each, weights.device) for name, each in calls.items()}


def matmul_error(weights: Weights) -> float:
    """Return the largest relative error of the first layer's matmuls for one token, against the reference backend."""
    layer, backends = (
        weights.layers[0],
        (TritonBackend(weights, torch.bfloat16, False, False), ReferenceBackend(weights)),
    )
    errors = []
    for matrix in layer.matrices().values():
        x = torch.randn(1, matrix.inputs, device=weights.device) * (
            1.5 * max(matrix.threshold, *matrix.cutoffs[1:2], 0) or 1
        )
        found, expected = (backend.linear(x, None, matrix) for backend in backends)
        errors.append((found - expected).norm() / expected.norm())
    return torch.stack(errors).max().item()


def _cache_for(weights: Weights, ids: list[int]) -> tuple[KVCache, TokenSequence]:
    cache = KVCache(weights.manifest.config, len(ids), torch.bfloat16, weights.device)
    cache.start(sequence := TokenSequence(ids, len(ids)), 0)
    cache.reserve(sequence, len(ids))
    return cache, sequence


def attention_times(weights: Weights) -> dict[int, float]:
    """Return the microseconds of attention, by the number of cached tokens."""
    config, device, longest = weights.manifest.config, weights.device, min(4096, weights.manifest.config.context)
    runner = ModelRunner(weights, TritonBackend(weights, torch.bfloat16, False, False))
    cache, sequence = _cache_for(weights, longest * [0])
    for part in (part for layer in range(config.layers) for part in cache.layer(layer)[:2]):
        part.normal_()
    qkv = torch.randn(1, 3 * config.hidden_size, device=device)

    def time(tokens: int) -> float:
        batch = runner.batch_of([Chunk(sequence, [tokens - 1])]).to(device)
        rotary, attention = runner.rotaries(batch.positions)[0], runner.backend.attention
        return microseconds(
            lambda at: attention(at, qkv, batch, rotary, cache.pools[0].layers[at]), range(config.layers), device
        )

    return {tokens: time(tokens) for tokens in (longest // 32, longest // 4, longest)}
