"""From a model's name and the runtime's options to its tensors on their devices, and from those to a decoder."""

import logging
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from relufy.engine.decoder import Decoder
from relufy.engine.graph import GraphDecoder
from relufy.engine.logits_processors import warn_of_unapplied
from relufy.engine.memory import needs, working_bytes
from relufy.engine.partitions import moved, partition_of
from relufy.engine.placement import Placement, place
from relufy.formats.storage import open_weights
from relufy.formats.weights import Weights
from relufy.hardware import check_room
from relufy.jit import kernel_lock
from relufy.kernels import Backend, make_backend
from relufy.kernels.cache import Cache
from relufy.kernels.hybrid import HybridBackend
from relufy.models.metadata import Metadata

CPU = torch.device("cpu")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    weights: Weights
    cache: Cache
    cold: Weights | None = None  # the neurons that `weights` lacks, on the CPU
    placement: Placement | None = None

    def without_predictors(self) -> "Loaded":
        return replace(self, weights=self.weights.without_predictors())

    def decoder(self, backend: str, dense: bool = False, autotune: bool = False) -> Decoder:
        """Ready to be timed: its kernels are compiled, and its libraries started."""
        with self.lock(backend):
            return self._warm_decoder(backend, dense, autotune)

    def lock(self, backend: str) -> AbstractContextManager[Any]:
        """Return what keeps other engines' kernels out of the way while this one's run."""
        return kernel_lock() if backend == "cpu" or self.cold else nullcontext()

    def _warm_decoder(self, backend: str, dense: bool, autotune: bool) -> Decoder:
        weights, make = self.weights, partial(self._backend, backend, dense, autotune)
        with torch.inference_mode(False):  # scratch memory outlives whatever mode the caller is in
            first = make(spared=True) if weights.manifest.history.plan.dense_sink else None
            # A graph cannot wait for the CPU.
            kind = GraphDecoder if backend == "triton" and not self.cold else Decoder
            decoder = kind(weights, self.cache, make(spared=False), first)
        for position in range(min(self.cache.slots, 2 if weights.predicts or self.cold else 1)):
            decoder.decode(0, position)
        if weights.device.type == "cuda":
            decoder.prefill([0] * min(self.cache.slots, 3))  # cuBLAS starts on its first product
        return decoder

    def _backend(self, name: str, dense: bool, autotune: bool, spared: bool) -> Backend:
        hot = make_backend(
            name, self.weights.without_thresholds() if spared else self.weights, self.cache, dense, autotune
        )
        if not self.cold:
            return hot
        unused = Cache(self.cold.manifest, 1, self.cache.keys.dtype, CPU)
        cold = make_backend("cpu", self.cold.without_thresholds() if spared else self.cold, unused, dense)
        return HybridBackend(hot, cold, [len(layer.down.weight) for layer in self.weights.layers])


def load(
    metadata: Metadata,
    slots: int,
    dtype: torch.dtype,
    device: torch.device,
    predictors: bool,
    budget: int | None,
    lazy: bool,
) -> Loaded:
    name = metadata.name
    if budget is None:
        check_room(
            device, needs(metadata, slots, dtype, lazy), "Lower --max-context, or use --gpu-budget or --device cpu."
        )
    weights = open_weights(name, device if budget is None else CPU, predictors)
    if weights.manifest.history.unrecovered:
        log.warning(
            f"{name} had its activations swapped but was never repaired or tuned, so its text will be poor. "
            "Convert it without --no-repair, or run `relufy finetune`."
        )
    warn_of_unapplied(weights.manifest.generation, name)
    placement, cold = None, None
    if budget is not None:
        placement = place(weights, budget, working_bytes(metadata, slots, dtype, lazy))
        check_room(device, {"what --gpu-budget places there": placement.gpu_bytes}, "Lower --gpu-budget.")
        if device.type != "cuda":
            log.warning("No GPU is in use, so the CPU stands in for it: --gpu-budget gives a placement, but no speed.")
        if weights.manifest.history.plan.stage and not weights.manifest.predictors:
            log.warning(f"{name} has no firing counts, so all neurons count the same. Run `relufy train-predictors`.")
        weights, cold = split(weights, placement.neurons, device)
    with torch.inference_mode(False):  # the cache outlives whatever mode the caller is in
        return Loaded(weights, Cache(weights.manifest, slots, dtype, device), cold, placement)


def split(weights: Weights, hot: list[int], device: torch.device) -> tuple[Weights, Weights | None]:
    """The weights on `device` with each layer's first `hot` neurons, and the other neurons, if there are any."""
    neurons = weights.manifest.config.intermediate_size
    cold = partition_of(weights, [range(count, neurons) for count in hot]) if min(hot) < neurons else None
    return moved(partition_of(weights, [range(count) for count in hot]), device), cold
