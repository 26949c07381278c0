"""Tracing the runtime's matmuls, to count the rows that they read or to observe their activations."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from relufy.engine.core import EngineCore
from relufy.engine.loading import LoadedModel
from relufy.engine.model_runner import ModelRunner
from relufy.engine.options import RuntimeOptions
from relufy.evaluation.activations import GATE, PREACTIVATION, Activations, Observer
from relufy.formats.weights import Matrix, Norm, Weights, normed
from relufy.kernels import Backend
from relufy.kernels.batch import Batch
from relufy.kernels.planes import input_depths
from relufy.kernels.reference import by_expert, thresholded, unfused_mlp
from relufy.models.experts import Routing
from relufy.models.spec import site_of


class Matmul(NamedTuple):
    """One call of `Backend.linear`. With `routing`, a token has a row for each of its experts."""

    matrix: Matrix
    inputs: torch.Tensor  # After the norm and the threshold.
    outputs: torch.Tensor  # They may be overwritten later.
    batch: Batch | None
    wanted: torch.Tensor | None
    routing: Routing | None = None

    @property
    def depths(self) -> torch.Tensor | None:
        """How many planes of its row each input reads, or whether it reads the row. None for an [out, in] matrix."""
        matrix, dense = self.matrix, self.batch.dense if self.batch else None
        if not matrix.planes:
            return self.inputs != 0 if matrix.in_out else None
        return input_depths(self.inputs, matrix, dense, self.routing.chosen.flatten() if self.routing else None)

    @property
    def needed(self) -> torch.Tensor | None:
        """For each token, nonzero at the rows that it reads, in either layout. None if it reads all."""
        return self.depths if self.matrix.in_out else self.wanted

    @property
    def multiply_adds(self) -> int:
        """Summed over the tokens. A row counts whole if any of its planes is read."""
        needed = self.needed
        rows = len(self.inputs) * self.matrix.height if needed is None else int(needed.count_nonzero())
        return rows * self.matrix.format.columns


def traced_engine(model: LoadedModel, options: RuntimeOptions, on_matmul: Callable[[Matmul], None]) -> EngineCore:
    """Return an engine that reports every matmul. It runs eagerly, since a replayed graph would report none."""
    engine = EngineCore(model, replace(options, lazy=False))
    engine.runner = runner = getattr(engine.runner, "eager", engine.runner)
    assert isinstance(runner, ModelRunner)
    runner.prunes_last_mlp = False  # Observers expect every token in every matmul.
    runner.backend = _TracingBackend(runner.backend, runner.weights, on_matmul)
    return engine


class _TracingBackend:
    """Wraps a backend. MLPs run unfused, so that each of their matmuls is visible."""

    def __init__(self, backend: Backend, weights: Weights, on_matmul: Callable[[Matmul], None]) -> None:
        self._backend, self._weights, self._on_matmul = backend, weights, on_matmul
        self.step_tokens, self.attention, self.recurrence = backend.step_tokens, backend.attention, backend.recurrence

    def linear(
        self,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        batch: Batch | None = None,
        wanted: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        inputs = thresholded(normed(x, norm), matrix, batch)
        outputs = self._backend.linear(x, norm, matrix, batch, wanted, out)
        self._on_matmul(Matmul(matrix, inputs, outputs, batch, wanted))
        return outputs

    def mlp(
        self, layer: int, x: torch.Tensor, batch: Batch, out: torch.Tensor, predicted: torch.Tensor | None = None
    ) -> None:
        unfused_mlp(self, self._weights, layer, x, batch, out, predicted, self._by_expert)

    def _by_expert(
        self,
        routing: Routing,
        x: torch.Tensor,
        norm: Norm | None,
        matrix: Matrix,
        batch: Batch,
        wanted: torch.Tensor | None,
    ) -> torch.Tensor:
        inputs = thresholded(normed(x, norm), matrix, batch)
        outputs = by_expert(self._backend, routing, x, norm, matrix, batch, wanted)
        self._on_matmul(Matmul(matrix, inputs, outputs, batch, wanted, routing))
        return outputs


class ActivationRecorder:
    """Gives observers the activations of one sequence at a time, from its traced matmuls.

    The scheduler splits a sequence into steps of any length, and a span of tokens must not be cut in two. Activations
    are therefore buffered, and passed on in multiples of `chunk_tokens`. Call `flush` at the end of each sequence.
    """

    def __init__(self, weights: Weights, observers: Sequence[Observer], chunk_tokens: int) -> None:
        self._observers, self._chunk_tokens = observers, chunk_tokens
        self._names = {name for observer in observers for name in observer.names}
        self._roles = {
            getattr(layer, name): (index, name)
            for index, layer in enumerate(weights.layers)
            for name in weights.manifest.site_layouts(index)
            if name != "bypass"  # It reads what the gate reads.
        }
        self._pending = defaultdict[tuple[int, str], list[Activations]](list)

    def __call__(self, matmul: Matmul) -> None:
        if matmul.matrix not in self._roles:
            return
        layer, role = self._roles[matmul.matrix]
        if role != "up":  # The site `up` is measured at the gate.
            self._record(
                layer,
                site_of(role),
                matmul.inputs != 0 if (depths := matmul.depths) is None else depths > 0,
                matmul.routing,
            )
        elif matmul.wanted is not None:  # After a ReLU, `up` is computed for the neurons whose gate is nonzero.
            self._record(layer, GATE, matmul.wanted, matmul.routing)
        if role == "gate":
            self._record(layer, PREACTIVATION, matmul.outputs, matmul.routing)

    def flush(self) -> None:
        for parts in self._pending.values():
            self._emit(_slice(parts, slice(None)))
        self._pending.clear()

    def _record(self, layer: int, name: str, rows: torch.Tensor, routing: Routing | None) -> None:
        if name not in self._names:
            return
        values = rows.clone().reshape(1, len(routing.chosen if routing else rows), -1)
        (parts := self._pending[layer, name]).append(Activations(layer, name, values, routing))
        tokens = sum(part.values.shape[1] for part in parts)
        if ready := tokens - tokens % self._chunk_tokens:
            self._emit(_slice(parts, slice(ready)))
            parts[:] = [_slice(parts, slice(ready, None))]

    def _emit(self, activations: Activations) -> None:
        for observer in self._observers:
            if activations.name in observer.names and activations.values.numel():
                observer.observe(activations)


def _slice(parts: list[Activations], tokens: slice) -> Activations:
    """Concatenate consecutive parts of a sequence, and return those of their tokens."""
    values, routing = torch.cat([part.values for part in parts], 1)[:, tokens].clone(), None
    if routings := [part.routing for part in parts if part.routing]:
        chosen, weights = torch.cat([each.chosen for each in routings]), torch.cat([each.weights for each in routings])
        routing = Routing(chosen[tokens], weights[tokens], routings[0].experts)
    return parts[0]._replace(values=values, routing=routing)
