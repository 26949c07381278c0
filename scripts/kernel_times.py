"""Kernel microbenchmarks for gpu_bench.py. Each runs on every layer in one CUDA graph, so no weights are cached."""

from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter
from typing import Any

import torch
from dense_baseline import DenseLayer
from torch.nn import functional

from relufy.engine.cache.kv_cache import KVCache
from relufy.engine.graph import capture
from relufy.engine.model_runner import ModelRunner
from relufy.engine.sequence import Chunk
from relufy.engine.sequence import Sequence as TokenSequence
from relufy.formats.weights import Weights
from relufy.kernels.triton.backend import TritonBackend
from relufy.kernels.triton.launch import Launcher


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

    return {name: time(name) for name in ("qkv", "o", "gate_up", "down")}


def matmul_times(weights: Weights, autotune: bool) -> tuple[dict[str, float], dict[str, str]]:
    """Return the microseconds of the same four matmuls with their fused ops, and the autotuned configurations."""
    config, device = weights.manifest.config, weights.device
    launcher = Launcher(weights.manifest, device, torch.bfloat16, False, autotune)
    x, out, qkv = (torch.randn(1, size * config.hidden_size, device=device) for size in (1, 1, 3))
    hidden = {id(layer): launcher.gate_up(x, layer, None, None) for layer in weights.layers}
    kernels = {
        "qkv": lambda layer: launcher.gemv(x, layer.attention_norm, layer.qkv, qkv),
        "o": lambda layer: launcher.gemv(x, None, layer.o, out, add=True),
        "gate_up": lambda layer: launcher.gate_up(x, layer, None, None),
        "down": lambda layer: launcher.gemv(hidden[id(layer)], None, layer.down, out, add=True),
    }
    times = {name: microseconds(kernel, weights.layers, device) for name, kernel in kernels.items()}
    chosen = {
        f"{tuner.base_fn.__name__}{key[:2]}": str(config)
        for tuner in launcher.tuners.values()
        for key, config in tuner.cache.items()
    }
    return times, chosen


def attention_times(weights: Weights) -> dict[int, float]:
    """Return the microseconds of attention, by the number of cached tokens."""
    config, device, dtype = weights.manifest.config, weights.device, weights.embedding.weight.dtype
    runner = ModelRunner(weights, TritonBackend(weights, dtype, False, False))
    cache, sequence = KVCache(config, config.context, dtype, device), TokenSequence(config.context * [0], 1)
    cache.start(sequence, 0)
    cache.reserve(sequence, config.context)
    for part in (part for layer in range(config.layers) for part in cache.layer(layer)[:2]):
        part.normal_()
    qkv = torch.randn(1, 3 * config.hidden_size, device=device)

    def time(tokens: int) -> float:
        batch = runner.batch_of([Chunk(sequence, [tokens - 1])]).to(device)
        rotary, attention = runner.rotaries(batch.positions)[0], runner.backend.attention
        return microseconds(lambda at: attention(at, qkv, batch, rotary, cache.layer(at)), range(config.layers), device)

    return {tokens: time(tokens) for tokens in (config.context // 32, config.context // 4, config.context)}
