"""The forward and the backward sweep. Every calibration method is an observer that a sweep calls for each block.

Only the current block is in memory. Hidden states are in file-backed tensors, and are cached with the observer's result
after each block, so an interrupted sweep repeats at most one block.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import takewhile
from typing import Any

import torch
from torch.nn import functional

from relufy.calibration.pipeline.batches import Batch, autocast, capture_block_inputs, carried_widths, fast_matmuls
from relufy.calibration.pipeline.head import Head
from relufy.calibration.pipeline.step_cache import Result, StepCache
from relufy.data.windows import count_tokens
from relufy.errors import NotFinite
from relufy.formats.groups import Tensors
from relufy.hardware import Compute
from relufy.models.block import Block
from relufy.models.checkpoint.fingerprint import digest
from relufy.models.checkpoint.source import BlockSource
from relufy.progress import Progress


@dataclass(frozen=True)
class Visit:
    """One block in a forward sweep. The observer may change `block`, and must leave its outputs in `hidden`."""

    block: Block
    batches: list[Batch]
    states: Tensors  # What is carried from block to block. An observer may add entries of its own.
    compute: Compute

    @property
    def hidden(self) -> torch.Tensor:
        return self.states["hidden"]

    def advance(self) -> None:
        """Run the block on the whole text."""
        with fast_matmuls(self.compute):
            for batch in self.batches:
                self.hidden[batch.rows] = batch.forward(self.block, self.hidden[batch.rows])


@dataclass(frozen=True)
class BackwardVisit:
    """One block in a backward sweep. The observer must run `backpropagate` to its end."""

    block: Block
    batches: list[Batch]
    inputs: torch.Tensor
    outputs: torch.Tensor
    gradient: torch.Tensor  # At the block's outputs, and afterwards at its inputs.
    compute: Compute

    def backpropagate(self, watched: dict[Any, torch.Tensor]) -> Iterator[tuple[Batch, dict[Hashable, torch.Tensor]]]:
        """Yield each batch with the gradients of the activations that the observer's hooks put in `watched`."""
        self.block.module.requires_grad_(False)
        for batch in self.batches:
            with autocast(self.compute):
                with torch.enable_grad(), fast_matmuls(self.compute):
                    output = batch.forward(self.block, inputs := self.inputs[batch.rows].clone().requires_grad_())
                # Autograd returns this very tensor as the gradient of anything that is added to the residual stream.
                upstream = self.gradient[batch.rows].to(batch.device, copy=True)
                self.gradient[batch.rows], *found = torch.autograd.grad(output, [inputs, *watched.values()], upstream)
                yield batch, dict(zip(watched, found, strict=True))
            watched.clear()  # Hooks refer to it, so it could keep the block in a reference cycle.
        if not self.gradient.isfinite().all():
            raise NotFinite("A gradient on this text")


@dataclass(frozen=True)
class Sweep:
    """A finished sweep. Its steps are the layers in the order that it visited them."""

    cache: StepCache
    steps: int
    hidden_size: int

    def result(self, step: int) -> Result:
        return self.cache.read(f"result-{step}")

    def results(self) -> list[Result]:
        return list(map(self.result, range(self.steps)))

    def inputs(self, layer: int) -> torch.Tensor:
        """Return a block's inputs in a forward sweep that was run with `keep_inputs`."""
        return self.cache.read(f"states-{layer}")["hidden"]

    def outputs(self) -> torch.Tensor:
        """Return the last block's outputs in a forward sweep."""
        return self.inputs(self.steps)[:, : self.hidden_size]


@dataclass(frozen=True)
class Pipeline:
    """A sweep's `name` is its cache key, so it must cover every setting of the observer that `cache` does not."""

    source: BlockSource
    compute: Compute
    cache: StepCache
    progress: Progress

    def reporting_to(self, progress: Progress) -> "Pipeline":
        return replace(self, progress=progress)

    def head(self) -> Head:
        return Head(self.source, self.compute, self.cache)

    def forward(
        self,
        name: str,
        windows: Sequence[torch.Tensor],
        observe: Callable[[Visit], Result | None] = Visit.advance,
        task: str = "Measuring",
        keep_inputs: bool = False,
    ) -> Sweep:
        source, device = self.source, self.compute.device

        @cache
        def start() -> tuple[Tensors, list[list[Batch]]]:
            hidden = self.cache.scratch(count_tokens(windows), sum(carried_widths(source.config)))
            return {"hidden": hidden}, capture_block_inputs(source, windows, device, hidden)

        def visit(layer: int, states: Tensors) -> Result:
            return observe(Visit(source.block(layer, device), start()[1][layer], states, self.compute)) or {}

        return self._run(name, windows, task, lambda: start()[0], visit, keep_inputs)

    def backward(
        self,
        name: str,
        windows: Sequence[torch.Tensor],
        forward: Sweep,
        observe: Callable[[BackwardVisit], Result],
        task: str = "Estimating sensitivity",
    ) -> list[Result]:
        """Backpropagate the Fisher gradient, and return the results by layer.

        `forward` has kept its inputs, for a text that starts with `windows`.
        """
        source, device, tokens = self.source, self.compute.device, count_tokens(windows)
        batches = cache(partial(capture_block_inputs, source, windows, device))

        def start() -> Tensors:
            gradient = self.head().fisher_gradient(forward.outputs()[:tokens])
            shared = sum(carried_widths(source.config)[1:])
            return {"gradient": functional.pad(gradient, (0, shared)) if shared else gradient}

        def visit(step: int, states: Tensors) -> Result:
            layer = forward.steps - 1 - step
            hidden = forward.inputs(layer)[:tokens], forward.inputs(layer + 1)[:tokens]
            found = batches()[layer]
            return observe(BackwardVisit(source.block(layer, device), found, *hidden, states["gradient"], self.compute))

        return self._run(name, windows, task, start, visit, False).results()[::-1]

    @torch.no_grad()
    def _run(
        self,
        name: str,
        windows: Sequence[torch.Tensor],
        task: str,
        start: Callable[[], Tensors],
        visit: Callable[[int, Tensors], Result],
        keep_states: bool,
    ) -> Sweep:
        steps, stored = self.source.config.layers, self.cache.within(f"{name}-{text_key(windows)}")

        def intact(step: int) -> bool:
            return stored.has(f"result-{step}") and (not keep_states or stored.has(f"states-{step}"))

        finished = len(list(takewhile(intact, range(steps))))
        first = next((step for step in range(finished, 0, -1) if stored.has(f"states-{step}")), 0)
        self.progress(task, first, steps)
        states = Tensors() if first else start()
        if keep_states and not first:
            stored.put("states-0", states)
        for key, saved in stored.read(f"states-{first}").items() if 0 < first < steps else ():
            states[key] = self.cache.scratch(*saved.shape, dtype=saved.dtype).copy_(saved)
        for step in range(first, steps):
            stored.put(f"result-{step}", visit(step, states))
            stored.put(f"states-{step + 1}", states)
            if not keep_states:
                stored.discard(f"states-{step}")
            self.progress(task, step + 1, steps)
        return Sweep(stored, steps, self.source.config.hidden_size)


def text_key(windows: Sequence[torch.Tensor]) -> str:
    return digest([window.tolist() for window in windows])
