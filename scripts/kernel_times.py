"""Single kernels for gpu_bench.py. Each runs once for every layer under one graph, so no weight comes from a cache."""

from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter
from typing import Any

import torch
from dense_baseline import DenseLayer
from torch.nn import functional

from relufy.engine.graph import capture
from relufy.formats.weights import Weights
from relufy.kernels.cache import Cache
from relufy.kernels.triton.launch import Launcher


def microseconds(work: Callable[[Any], object], items: Sequence[Any], device: torch.device) -> float:
    """Of `work` on one item: the median of five timings, of ten passes each. The interpreter runs one, to check."""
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
    """Counting the bytes read and the bytes written."""
    source = torch.randn(size // 4, device=device)
    return 2 * size / microseconds(torch.empty_like(source).copy_, [source], device) / 1e3


def cublas_times(layers: list[DenseLayer]) -> dict[str, float]:
    def time(name: str) -> float:
        matrices = [getattr(layer, name) for layer in layers]
        x = torch.randn_like(matrices[0][:1])
        return microseconds(lambda matrix: functional.linear(x, matrix), matrices, x.device)

    return {name: time(name) for name in ("qkv", "o", "gate_up", "down")}


def product_times(weights: Weights, autotune: bool) -> tuple[dict[str, float], dict[str, str]]:
    """Microseconds of the same four products, with what is fused into them, and the settings that autotuning chose."""
    config, device = weights.manifest.config, weights.device
    launcher, neurons = Launcher(weights.manifest, device, False, autotune), range(config.intermediate_size)
    sizes = (
        config.hidden_size,
        config.hidden_size,
        3 * config.hidden_size,
        (2, config.intermediate_size),
        config.intermediate_size,
    )
    x, out, qkv, gate, hidden = (torch.randn(size, device=device) for size in sizes)
    kernels = {
        "qkv": lambda layer: launcher.project(x, layer.attention_norm, layer.qkv, qkv),
        "o": lambda layer: launcher.project(x, None, layer.o, out, add=True),
        "gate_up": lambda layer: launcher.fire(x, layer, gate, hidden, neurons, None),
        "down": lambda layer: launcher.project(hidden, None, layer.down, out, add=True),  # with the zeros left above
    }
    times = {name: microseconds(kernel, weights.layers, device) for name, kernel in kernels.items()}
    chosen = {
        f"{tuner.base_fn.__name__}{key[:2]}": str(config)
        for tuner in launcher.tuners.values()
        for key, config in tuner.cache.items()
    }
    return times, chosen


def attention_times(weights: Weights) -> dict[int, float]:
    """Microseconds by the tokens in the cache, whose size stays the model's whole context."""
    config, device = weights.manifest.config, weights.device
    launcher = Launcher(weights.manifest, device, False, False)
    cache = Cache(weights.manifest, config.context, weights.embedding.weight.dtype, device)
    for tensor in (cache.keys, cache.values):
        tensor.normal_()
    cache.filled.fill_(True)
    qkv, y = torch.randn(3 * config.hidden_size, device=device), torch.empty(config.hidden_size, device=device)

    def time(tokens: int) -> float:
        position = torch.tensor([tokens - 1], device=device)
        return microseconds(lambda layer: launcher.attend(qkv, position, cache, layer, y), range(config.layers), device)

    return {tokens: time(tokens) for tokens in (config.context // 32, config.context // 4, config.context)}
