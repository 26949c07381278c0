"""For gpu_bench.py: a model with predictors, on the GPU alone and split with the CPU."""

from dataclasses import replace
from typing import Any

import torch

from relufy import Engine
from relufy.engine.decoder import Decoder
from relufy.engine.loading import CPU, Loaded, split
from relufy.engine.partitions import bytes_in, moved
from relufy.engine.placement import Placement, place
from relufy.formats.weights import Weights
from relufy.kernels import make_backend
from relufy.kernels.cache import Cache
from relufy.models.history import History
from relufy.models.plan import Plan
from relufy.models.predictors import FIRING, NEURONS, Form, LayerPredictors

ZEROS = 0.9
# The spread of the gates' biases, over that of their outputs. The busiest quarter of the neurons then has about three
# quarters of the firings, close to what PowerInfer's paper reports of a ReLU Llama.
SKEW = 1.0
SLOTS = 512


def force_firing(model: Any, round_to_int4: Any, ahead: bool) -> list[LayerPredictors]:
    """Give each gate a bias, so that its rate is known. Its predictor is its own copy in 4 bits."""
    History(Plan.for_stage(1, model.config.num_hidden_layers), "random", "relu").write_to(model.config)
    centre, layers = torch.special.ndtri(torch.tensor(1 - ZEROS)).item() * (1 + SKEW**2) ** 0.5, list[LayerPredictors]()
    for block in model.model.layers:
        gate = block.mlp.gate_proj
        for norm in (block.input_layernorm, block.post_attention_layernorm):
            norm.weight.data.fill_(1)
        offsets = centre + SKEW * torch.randn(gate.out_features, generator=torch.Generator().manual_seed(len(layers)))
        bias = offsets.to(model.device) * gate.weight.data.float().norm(dim=1)
        gate.bias = torch.nn.Parameter(bias.to(model.dtype))
        tensors = {FIRING: torch.special.ndtr(offsets), f"{NEURONS}.last.bias": bias}
        tensors |= round_to_int4(f"{NEURONS}.last", gate.weight.data)
        layers.append(LayerPredictors(tensors, {NEURONS: Form(ahead=ahead)}, {}))
    return layers


def hybrid(weights: Weights, device: torch.device, budget: int) -> tuple[Engine, Placement]:
    placement = place(weights, budget, 0)
    hot, cold = split(weights, placement.neurons, device)
    return Engine("random", Loaded(hot, _cache(weights, device), cold).decoder("triton"), "triton"), placement


def offloaded(weights: Weights, device: torch.device, budget: int) -> Engine:
    """The peer: as many whole layers on the GPU as the budget holds, and the rest on the CPU, all read densely."""
    weights = weights.without_predictors()
    count = (budget - bytes_in(replace(weights, layers=[]))) // bytes_in(weights.layers[0])
    on_gpu = moved(replace(weights, layers=weights.layers[:count]), device)
    caches = _cache(weights, device), _cache(weights, CPU)
    backend = _WholeLayers(
        make_backend("triton", on_gpu, caches[0], True), make_backend("cpu", weights, caches[1], True), count, caches[1]
    )
    return Engine("random", Decoder(replace(on_gpu, layers=weights.layers), caches[0], backend), "triton")


def _cache(weights: Weights, device: torch.device) -> Cache:
    return Cache(weights.manifest, min(SLOTS, weights.manifest.config.context), torch.bfloat16, device)


class _WholeLayers:
    """The stream goes to the CPU once a token, and comes back for the head."""

    def __init__(self, gpu: Any, cpu: Any, count: int, cpu_cache: Cache) -> None:
        self._gpu, self._cpu, self._count, self._cpu_cache = gpu, cpu, count, cpu_cache
        self.predict, self.queries = gpu.predict, gpu.queries

    def attention(
        self, layer: int, x: torch.Tensor, out: torch.Tensor, positions: torch.Tensor, groups: Any = None
    ) -> None:
        if layer < self._count:
            return self._gpu.attention(layer, x, out, positions)
        if layer == self._count:
            self._x, self._positions = x.cpu(), positions.cpu()
            if not self._positions[0]:
                self._cpu_cache.clear()
        self._cpu.attention(layer, self._x, self._x, self._positions)

    def mlp(self, layer: int, x: torch.Tensor, out: torch.Tensor, neurons: range, mask: Any = None) -> None:
        backend, x = (self._gpu, x) if layer < self._count else (self._cpu, self._x)
        backend.mlp(layer, x, x, neurons)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        return self._gpu.logits(self._x[-1:].to(x.device))
