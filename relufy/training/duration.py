"""How long a run's steps will take, from the model's config and a few kernels that are timed on the device."""

import math
from collections.abc import Callable
from time import perf_counter

import torch
from torch.nn import functional

from relufy.hardware import Compute, multiplies_natively
from relufy.models.spec import ModelConfig
from relufy.onednn import matmul
from relufy.training.estimate import Footprint
from relufy.training.flops import flops_per_token

# The bytes that elementwise operations read and write: for each byte of activations in each forward or backward pass,
# for each logit of each model, and for each trainable weight in a step.
BYTES_PER_ACTIVATION, BYTES_PER_LOGIT, BYTES_PER_WEIGHT = 5, 40, 48
OPERATIONS_PER_BLOCK = 150  # The time to dispatch one pass through a block, in units of the smallest operation.
# The timed matrices' sides are capped, so that a dry run stays quick.
GPU_SIDE, CPU_SIDE, EMULATED_SIDE = 4096, 1024, 128


def step_seconds(footprint: Footprint, micro_batch_tokens: int) -> float:
    """This assumes a teacher of the model's size, and no cost for communication."""
    config, settings, compute, seq_len = footprint.sizes, footprint.settings, footprint.compute, footprint.seq_len
    tokens = footprint.batch_tokens / footprint.processes
    probe = _Probe(compute, config, math.ceil(min(tokens, max(seq_len, micro_batch_tokens))), seq_len)
    flops = flops_per_token(config, config if settings.has_teacher else None, settings, seq_len, recomputed=True)
    passes = 2 + settings.has_teacher + settings.gradient_checkpointing
    traffic = passes * BYTES_PER_ACTIVATION * sum(footprint.saved_by_block())
    traffic += (1 + settings.has_teacher) * BYTES_PER_LOGIT * config.vocab
    computing = tokens * (flops.projections / probe.matmul_flops() + flops.attention / probe.attention_flops())
    computing += (tokens * traffic + BYTES_PER_WEIGHT * footprint.trainable) / probe.bandwidth()
    operations = math.ceil(tokens / max(seq_len, micro_batch_tokens)) * passes * config.layers * OPERATIONS_PER_BLOCK
    dispatching = operations * probe.dispatch_seconds()
    # A GPU computes while the host dispatches.
    return max(computing, dispatching) if compute.device.type == "cuda" else computing + dispatching


class _Probe:
    def __init__(self, compute: Compute, config: ModelConfig, tokens: int, seq_len: int) -> None:
        self._compute, self._config = compute, config
        native_side = GPU_SIDE if compute.device.type == "cuda" else CPU_SIDE
        self._side = native_side if multiplies_natively(compute.device, compute.dtype) else EMULATED_SIDE
        self._tokens, self._seq_len = min(tokens, self._side), min(tokens, seq_len, self._side)

    def matmul_flops(self) -> float:
        config = self._config
        inputs, outputs = (
            min(size, self._side) for size in (config.hidden_size, max(mlp.intermediate_size for mlp in config.mlps))
        )
        x, weight = self._random(self._tokens, inputs), self._random(outputs, inputs)
        return 2 * self._tokens * inputs * outputs / self._seconds(lambda: matmul(x, weight))

    def attention_flops(self) -> float:
        """Over a forward and a backward pass, counted as flops.py counts them."""
        heads = max(1, min(self._config.heads, self._side // self._config.head_size))
        x = self._random(self._tokens // self._seq_len, heads, self._seq_len, self._config.head_size).requires_grad_()

        def attend() -> None:
            functional.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()

        return 12 * x.numel() * self._seq_len / self._seconds(attend)

    def bandwidth(self) -> float:
        """In bytes per second, on a tensor that is larger than a cache unless the model's are too small for that."""
        x = self._random(1).expand(self._tokens, min(self._config.vocab, 16 * self._side)).contiguous()
        return 2 * x.nbytes / self._seconds(x.neg)

    def dispatch_seconds(self) -> float:
        x, count = self._random(1).requires_grad_(), 100
        return self._seconds(lambda: [x * 2 for _ in range(count)]) / count

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self._compute.device, dtype=self._compute.dtype)

    def _seconds(self, work: Callable[[], object]) -> float:
        """Return the fastest of three calls. The first also selects the kernels."""
        times = []
        for _ in range(3):
            started = perf_counter()
            work()
            torch.get_device_module(self._compute.device).synchronize(self._compute.device)
            times.append(perf_counter() - started)
        return min(times)
