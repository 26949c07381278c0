"""For gpu_bench.py: a model with predictors, on the GPU alone and split with the CPU."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from relufy import Engine
from relufy.engine.cache.kv_cache import KVCache
from relufy.engine.extras.partitions import bytes_in, moved, split
from relufy.engine.extras.placement import Placement, place
from relufy.engine.loading import CPU, LoadedModel
from relufy.engine.model_runner import ModelRunner
from relufy.engine.options import RuntimeOptions
from relufy.engine.sequence import Sequence
from relufy.formats.groups import flatten
from relufy.formats.weights import Matrix, Weights
from relufy.kernels import make_backend
from relufy.kernels.batch import Batch, Rotary
from relufy.models.history import History
from relufy.models.plan import Plan
from relufy.models.predictors import FIRING, NEURONS, Form, LayerPredictors

SPARSITY = 0.9
# The standard deviation of the gates' biases, relative to that of their outputs. The most active quarter of the neurons
# then has about three quarters of the activations, close to what PowerInfer's paper reports for a ReLU Llama.
SKEW = 1.0
CONTEXT = 512  # Only the timed sequences must fit.
CACHE_TOKENS = 16 * CONTEXT


def force_firing(model: Any, to_int4: Callable[[torch.Tensor], Matrix], ahead: bool) -> list[LayerPredictors]:
    """Give each gate a bias, so that its activation frequency is known. Its predictor is an int4 copy of the gate."""
    History(Plan.for_stage(1, model.config.num_hidden_layers), "random", "relu").write_to(model.config)
    center, layers = (
        torch.special.ndtri(torch.tensor(1 - SPARSITY)).item() * (1 + SKEW**2) ** 0.5,
        list[LayerPredictors](),
    )
    for block in model.model.layers:
        gate = block.mlp.gate_proj
        for norm in (block.input_layernorm, block.post_attention_layernorm):
            norm.weight.data.fill_(1)
        offsets = center + SKEW * torch.randn(gate.out_features, generator=torch.Generator().manual_seed(len(layers)))
        bias = offsets.to(model.device) * gate.weight.data.float().norm(dim=1)
        gate.bias = torch.nn.Parameter(bias.to(model.dtype))
        tensors = {FIRING: torch.special.ndtr(offsets), f"{NEURONS}.last.bias": bias}
        tensors |= flatten({f"{NEURONS}.last": to_int4(gate.weight.data)})
        layers.append(LayerPredictors(tensors, {NEURONS: Form(ahead=ahead)}, {}))
    return layers


def engine_for(
    weights: Weights,
    backend: str = "triton",
    cold: Weights | None = None,
    placement: Placement | None = None,
    context: int = CONTEXT,
    **options: Any,
) -> Engine:
    context = min(context, weights.manifest.config.context)
    return Engine(
        "random",
        LoadedModel(weights, backend, torch.bfloat16, context, max(context, CACHE_TOKENS), cold, placement),
        RuntimeOptions(**options),
    )


def hybrid(weights: Weights, device: torch.device, budget: int) -> tuple[Engine, Placement]:
    placement = place(weights, budget, 0)
    hot, cold = split(weights, placement.neurons, device)
    return engine_for(hot, cold=cold, placement=placement), placement


def offloaded(weights: Weights, device: torch.device, budget: int) -> Engine:
    """Return the baseline: as many whole layers on the GPU as the budget holds, and the rest on the CPU, all dense."""
    weights = weights.without_predictors()
    count = (budget - bytes_in(replace(weights, layers=[]))) // bytes_in(weights.layers[0])
    on_gpu = moved(replace(weights, layers=weights.layers[:count]), device)
    config = replace(weights.manifest.config, specs=weights.manifest.config.specs[:count])
    context = min(CONTEXT, weights.manifest.config.context)
    engine = Engine("random", LoadedModel(weights, "cpu", torch.bfloat16, context, context), RuntimeOptions(dense=True))
    engine.runner = _WholeLayers(replace(on_gpu, manifest=replace(weights.manifest, config=config)), engine)
    return engine


class _WholeLayers(ModelRunner):
    """The residual stream moves to the CPU once per step, and returns for the LM head."""

    def __init__(self, weights: Weights, cpu: Engine) -> None:
        super().__init__(weights, make_backend("triton", weights, torch.bfloat16, dense=True))
        eager = getattr(cpu.runner, "eager", cpu.runner)
        assert isinstance(eager, ModelRunner)
        # The GPU's cache allocates every block up front, so the CPU cache's block tables are valid for it too.
        self._cpu, self._cache = eager, KVCache(self.config, cpu.max_context, torch.bfloat16, self.device)
        self._cache.start(everything := Sequence([0], 1), 0)
        self._cache.reserve(everything, cpu.max_context)

    def through_layers(
        self,
        x: torch.Tensor,
        batch: Batch,
        cache: KVCache,
        layers: range,
        rotaries: list[Rotary] | None = None,
        logit_rows_only: bool = False,
    ) -> torch.Tensor:
        others = range(layers.stop, self._cpu.config.layers)
        x = super().through_layers(x, batch, self._cache, layers, None, logit_rows_only and not others)
        return self._cpu.through_layers(x.cpu(), batch.to(CPU), cache, others, None, logit_rows_only).to(self.device)
