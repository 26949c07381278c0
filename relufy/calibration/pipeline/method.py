"""`Method`: the interface between `convert` and a calibration method.

A new method is one file with a subclass that runs observers through the pipeline, and an entry in convert_methods.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from relufy.calibration.pipeline.step_cache import Result
from relufy.calibration.pipeline.sweeps import Pipeline
from relufy.data.corpus import Corpus
from relufy.data.domains import ONE_DOMAIN, ByDomain
from relufy.errors import UserError
from relufy.hardware import Compute
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.models.plan import Plan
from relufy.progress import Progress


@dataclass(frozen=True)
class Options:
    """The options of `convert`."""

    activation: str
    stage: int
    sparsity: float | None
    norm_sparsity: float | None
    max_kl: float | None
    repair: bool
    passes: int | None
    tokens: int
    seed: int
    bypass: bool | None
    rotate: bool | None


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    tokens: int  # How many were calibrated on.
    blocks: Sequence[Result] = ()  # Each layer's `block_file_tensors`, if the weights have changed.
    # What the checkpoint's history records.
    sparsity: float | None = None
    norm_sparsity: float | None = None
    repaired: bool = False
    bypass: bool = False  # Whether one was added.
    rotations: tuple[int, ...] = ()  # The layers that gained one.
    report: dict[str, Any] = field(default_factory=dict)  # Further entries for the command's result.


class Method(ABC):
    def __init__(self, config: Any, options: Options) -> None:
        self.config, self.options = config, options
        self.name, self.family, self.history = config.name_or_path, family_of(config), history_of(config)

    def check(self) -> None:  # noqa: B027
        """Raise a UserError for options that do not suit the method or the model, before any weights are read."""

    def read_text(self, corpus: Corpus, compute: Compute, progress: Progress) -> tuple[list[torch.Tensor], ByDomain]:
        """Return the calibration windows and the held-out windows."""
        calibration, held_out = corpus.read_with_held_out(self.options.tokens, self.options.seed, compute, progress)
        return calibration, {ONE_DOMAIN: held_out}

    @abstractmethod
    def run(self, pipeline: Pipeline, calibration: list[torch.Tensor], held_out: ByDomain) -> Outcome | None:
        """Return the converted model, or None if there is nothing to change."""

    def incompatible_rules(self) -> UserError:
        plan = self.history.plan
        rules = f"stage {plan.stage} with {plan.kind}" if plan.stage else "thresholds"
        return UserError(
            f"{self.name} has {rules}, and cannot take {self.options.activation} on top. "
            f"Convert {self.history.original} instead."
        )
