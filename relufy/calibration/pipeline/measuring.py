"""Measuring a streamed model on held-out text: perplexity, activation sparsity, and KL from a baseline."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from relufy.calibration.pipeline.sweeps import Pipeline, Visit, text_key
from relufy.data.domains import ByDomain, all_windows
from relufy.evaluation.compare import compare, compare_by_domain
from relufy.evaluation.scorers import Scorer
from relufy.evaluation.sparsity import ZeroCounter
from relufy.models.block import Block
from relufy.progress import Progress, silent

Change = Callable[[Block], object]  # Modifies a block before it runs.


def run_changed(
    pipeline: Pipeline,
    name: str,
    windows: Sequence[torch.Tensor],
    change: Change = lambda block: None,
    task: str = "Measuring",
) -> tuple[torch.Tensor, list[dict[str, float]]]:
    """Return the last block's outputs, which stand for the logits at a fraction of their size, and the sparsity."""

    def observe(visit: Visit) -> dict[str, float]:
        change(visit.block)
        with (counter := ZeroCounter(pipeline.source.history.plan)).watching([visit.block]):
            visit.advance()
        return counter.layers()[0]

    sweep = pipeline.forward(name, windows, observe, task)
    return sweep.outputs(), list(map(dict, sweep.results()))


def perplexity_of(pipeline: Pipeline, name: str, windows: Sequence[torch.Tensor], states: torch.Tensor) -> float:
    def compute() -> dict[str, float]:
        return compare(pipeline.head().scorer(windows, states), None, windows, silent)

    return pipeline.cache.get(f"perplexity-{name}-{text_key(windows)}", compute)["perplexity"]


class Baseline:
    """A model's predictions on held-out text, which others are compared with."""

    def __init__(self, pipeline: Pipeline, name: str, held_out: ByDomain) -> None:
        self._pipeline, self._name, self._held_out = pipeline, name, held_out
        self.windows = all_windows(held_out)
        self.states, _ = run_changed(pipeline, name, self.windows)

    def scorer(self) -> Scorer:
        return self._pipeline.head().scorer(self.windows, self.states)

    def compare(self, name: str, make_scorer: Callable[[], Scorer], progress: Progress = silent) -> dict[str, Any]:
        """Return the figures of `compare_by_domain` for another model. They are cached under its `name`."""

        def compute() -> dict[str, Any]:
            return compare_by_domain(make_scorer(), self.scorer(), self._held_out, progress)

        return dict(self._pipeline.cache.get(f"{name}-from-{self._name}-{text_key(self.windows)}", compute))

    def compare_changed(self, pipeline: Pipeline, name: str, change: Change = lambda block: None) -> dict[str, Any]:
        """Compare the pipeline's model, with `change` made to each block."""
        states, _ = run_changed(pipeline, name, self.windows, change)
        return self.compare(name, lambda: pipeline.head().scorer(self.windows, states))
