"""Replaying a step of the CPU backend as one compiled call.

In a small model, the Python code between kernels takes as long as the kernels do.
"""

from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from relufy.engine.cache.kv_cache import KVCache
from relufy.engine.model_runner import ModelRunner
from relufy.engine.sequence import Chunk
from relufy.formats.weights import Layer, Predictor, Weights
from relufy.kernels.batch import Rotary
from relufy.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelConfig, RecurrentSpec

MAX_TOKENS = 32  # With more tokens, Python's overhead is negligible.
MAX_STEPS = 8  # Each captured step holds its activations, so the least recently used is evicted.
CALLS_PER_LAYER = 10
TABLE_STEP = 64  # A longer block table needs a new capture, so tables grow by this many blocks.
# A replay repeats kernel calls and nothing else. These fields may have any value, because they act only inside kernels,
# or before or after the layers. Every other field must have its default.
REPLAYABLE_FIELDS: dict[type, set[str]] = {
    ModelConfig: {
        *("specs", "hidden_size", "heads", "kv_heads", "head_size", "vocab", "context", "norm_eps", "rms_norm"),
        *("input_norms", "final_norm", "head_norms", "score_divisor", "score_cap", "logit_cap", "embedding_scale"),
        *("short_context", "query_span"),
    },
    LayerSpec: {"mixer", "mlp", "rotation"},
    AttentionSpec: {"window", "rope", "gated", "sinks"},
    RecurrentSpec: {"kind", "conv_size", "heads", "value_size", "groups", "key_size", "norm_eps"},
    MlpSpec: {
        *("intermediate_size", "gated", "experts", "active_experts", "normalized_routing"),
        *("shared_experts", "shared_gate", "bypass", "sigmoid_routing", "routing_scale", "limit"),
    },
    Layer: {
        *("attention_norm", "qkv", "o", "mlp_norm", "gate", "up", "down", "threshold", "predictors", "firing"),
        *("query_norm", "key_norm", "router", "router_norm", "bypass", "bypass_norm", "carrier", "rotation"),
        *("recurrence", "correction_bias", "expert_bias", "sinks"),
    },
    Predictor: {"norm", "first", "last", "ahead"},
}
# The torch functions that may run between kernels, provided that they return a view or no tensor at all.
_VIEW_FUNCTIONS = {"__get__", "__getitem__", "__len__", "contiguous", "numpy", "view"}


def can_replay(weights: Weights) -> bool:
    """Return whether the layers are known to consist only of kernel calls."""
    config = weights.manifest.config
    predictors = [each for layer in weights.layers for each in layer.predictors.values()]
    specs = (part for spec in config.specs for part in (spec, spec.mixer, spec.mlp) if part)
    # Only a mixture's predictor is part of a kernel, and one that looks ahead copies its input with torch.
    fused = all(each.last.experts > 1 and not each.ahead for each in predictors)
    return fused and all(map(_is_replayable, (config, *specs, *weights.layers, *predictors)))


def _is_replayable(part: Any) -> bool:
    if (allowed := REPLAYABLE_FIELDS.get(type(part))) is None:
        return False
    return all(field.name in allowed or _has_default(part, field) for field in fields(part))


def _has_default(part: Any, field: Field[Any]) -> bool:
    value, default = getattr(part, field.name), field.default
    if field.default_factory is not MISSING:
        default = field.default_factory()
    return type(value) is type(default) and value == default


class _TorchWorkDetector(TorchFunctionMode):
    """Notes whether torch computed or copied anything, which a replay would skip."""

    found = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") not in _VIEW_FUNCTIONS or (
            isinstance(result, torch.Tensor)
            and result.untyped_storage().data_ptr() != args[0].untyped_storage().data_ptr()
        ):
            self.found = True
        return result


class _Step(NamedTuple):
    inputs: list[np.ndarray]
    replay: Callable[[], None]
    output: np.ndarray


class ReplayRunner:
    """Captures a step as it runs, and replays it for later steps with the same shapes."""

    def __init__(self, runner: ModelRunner, capture: Callable[[Callable[[], object], int], Callable[[], None]]) -> None:
        self.eager, self.prepare, self._capture = runner, runner.prepare, capture
        self._steps: dict[object, _Step] = {}
        self._predicts = runner.weights.predicts
        self._pools: object = None
        self._disabled = False
        self._rope_tables: list[np.ndarray] = []

    def run(self, chunks: list[Chunk], cache: KVCache) -> torch.Tensor:
        runner, batch = self.eager, self.eager.batch_of(chunks, TABLE_STEP)
        if self._disabled or len(batch.ids) > MAX_TOKENS or any(each.sequence.long_rope for each in chunks):
            return runner.forward(batch, cache)
        if (pools := [(pool, pool.size) for pool in cache.pools.values()]) != self._pools:
            self._steps, self._pools = {}, pools  # Growing the cache changes its addresses.
        x, tables = runner.embed(batch), [*batch.block_tables.values(), batch.state_table]
        inputs = [
            each.numpy() for each in (x, batch.positions, batch.sequences, batch.dense, *tables) if each is not None
        ]
        sizes = batch.decoding if self._predicts else 0, *(each.shape for each in inputs)
        if found := self._steps.pop(sizes, None):
            for kept, new in zip(found.inputs, inputs + self._rope(inputs[1]), strict=True):
                kept[...] = new
            found.replay()
        else:
            layers, rotaries = range(runner.config.layers), runner.rotaries(batch.positions)
            detector, outputs = _TorchWorkDetector(), list[torch.Tensor]()

            def step() -> None:
                with detector:
                    outputs.append(runner.through_layers(x, batch, cache, layers, rotaries))

            replay = self._capture(step, CALLS_PER_LAYER * len(layers))
            found = _Step(inputs + _arrays(rotaries), replay, outputs[0].numpy())
            if detector.found:
                self._disabled, self._steps = True, {}
                return runner.logits(outputs[0][batch.logit_rows], batch.use_approximate_head)
        self._steps[sizes] = found
        if len(self._steps) > MAX_STEPS:
            del self._steps[next(iter(self._steps))]
        return runner.logits(torch.from_numpy(found.output[batch.logit_rows.numpy()]), batch.use_approximate_head)

    def _rope(self, positions: np.ndarray) -> list[np.ndarray]:
        if not self._rope_tables or positions.max() >= len(self._rope_tables[0]):
            self._rope_tables = _arrays(self.eager.rotaries(torch.arange(2 * positions.max() + 256)))
        return [table[positions] for table in self._rope_tables]


def _arrays(rotaries: list[Rotary]) -> list[np.ndarray]:
    """Return the cosine and sine arrays of each distinct `Rotary`."""
    return [part.numpy() for each in {id(each): each for each in rotaries}.values() for part in each]
