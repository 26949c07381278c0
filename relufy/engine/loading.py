"""Loading a model onto its devices according to the runtime options, and building its runner."""

import logging
from dataclasses import dataclass

import torch

from relufy.counts import parse_size
from relufy.engine.cache.memory import needs, size_cache
from relufy.engine.extras.lazy_prefill import LazyRunner
from relufy.engine.extras.lazy_schedule import Schedule
from relufy.engine.extras.partitions import split
from relufy.engine.extras.placement import Placement, place
from relufy.engine.extras.predictor_runner import PredictorRunner
from relufy.engine.graph import GraphRunner
from relufy.engine.model_runner import ModelRunner, Runner
from relufy.engine.options import RuntimeOptions
from relufy.engine.replay import ReplayRunner, can_replay
from relufy.engine.sampling.logits_processors import warn_about_unsupported
from relufy.errors import UserError
from relufy.formats.storage import metadata_of, open_weights
from relufy.formats.weights import Weights
from relufy.hardware import check_room, parse_dtype, use_threads
from relufy.kernels import make_backend
from relufy.kernels.choice import choose_backend
from relufy.kernels.hybrid import HybridBackend
from relufy.models.spec import ModelConfig

CPU = torch.device("cpu")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    """The weights and the settings that were resolved at load time. Several engines can share one."""

    weights: Weights
    backend: str
    dtype: torch.dtype  # The dtype of reduced-precision activations on a GPU, and by default of the KV cache.
    context: int
    cache_tokens: int
    cold: Weights | None = None  # The CPU partition, with the neurons that `weights` lacks.
    placement: Placement | None = None


def load(name: str, options: RuntimeOptions) -> LoadedModel:
    """Load a model. Every option is validated before the weights are read."""
    budget = None if options.gpu_budget is None else parse_size(options.gpu_budget)
    backend, device = choose_backend(options.backend, options.device)
    if options.autotune and (backend, device.type) != ("triton", "cuda"):
        raise UserError(f"--autotune is for the triton backend on a GPU, and this is {backend} on {device}.")
    metadata = metadata_of(name)
    _schedule(options, metadata.config)  # Validate it early, although only `make_runner` uses it.
    dtype = parse_dtype(str(options.dtype or metadata.activations(device)))
    context, cache_tokens = size_cache(metadata, options, dtype, device)
    sizes = needs(metadata, options, dtype, context, cache_tokens)
    use_threads(options.threads)
    if budget is None:
        check_room(device, sizes, "Lower --max-context, or use --gpu-budget or --device cpu.")
    weights = open_weights(name, device if budget is None else CPU, options.predicts, options.max_kl)
    if weights.manifest.history.unrecovered:
        log.warning(
            f"{name} had its activation function replaced but was never repaired or tuned, so its output will be poor. "
            "Convert it without --no-repair, or run `relufy finetune`."
        )
    warn_about_unsupported(weights.manifest.generation, name)
    if budget is None:
        return LoadedModel(weights, backend, dtype, context, cache_tokens)
    placement = place(weights, budget, sum(sizes.values()) - metadata.weight_bytes)
    check_room(device, {"what --gpu-budget places there": placement.gpu_bytes}, "Lower --gpu-budget.")
    if device.type != "cuda":
        log.warning("No GPU is in use, so the CPU stands in for it: --gpu-budget gives a placement, but no speed.")
    if weights.manifest.history.plan.stage and not weights.manifest.predictors:
        log.warning(f"{name} has no firing counts, so all neurons count the same. Run `relufy train-predictors`.")
    hot, cold = split(weights, placement.neurons, device)
    return LoadedModel(hot, backend, dtype, context, cache_tokens, cold, placement)


def make_runner(model: LoadedModel, options: RuntimeOptions) -> tuple[Runner, int]:
    """Return the runner, and the maximum number of tokens in a step."""
    weights = model.weights if options.predicts else model.weights.without_predictors()
    config = weights.manifest.config
    backend = make_backend(model.backend, weights, model.dtype, options.dense, options.autotune)
    if model.cold:
        assert model.placement
        # A mixture's last predictor matrix runs on the device that holds its experts.
        cold = model.cold if config.has_experts else model.cold.without_predictors()
        cpu = make_backend("cpu", cold, model.dtype, options.dense)
        backend = HybridBackend(backend, cpu, model.placement.neurons, [mlp.intermediate_size for mlp in config.mlps])
    eager = (
        PredictorRunner(weights, backend, options.max_sequences) if weights.predicts else ModelRunner(weights, backend)
    )
    # A CUDA graph cannot wait for the CPU, which computes the cold neurons.
    runner: Runner = GraphRunner(eager) if model.backend == "triton" and not model.cold else eager
    if hasattr(backend, "capture") and can_replay(weights):
        runner = ReplayRunner(eager, backend.capture)
    schedule = _schedule(options, config)
    return LazyRunner(runner, eager, schedule) if schedule else runner, backend.step_tokens


def _schedule(options: RuntimeOptions, config: ModelConfig) -> Schedule | None:
    if options.lazy and not config.has_plain_attention:
        raise UserError("--lazy does not work with recurrent layers, or with Gemma 4's attention. Leave it out.")
    return Schedule.parse(None if options.lazy is True else options.lazy, config.layers) if options.lazy else None
