"""The search of `optimize`: the choice that reads the fewest bytes, and passes on held-out text and on answers."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from relufy.calibration.optimize.candidates import QuantizedCandidates
from relufy.calibration.optimize.trials import Trials
from relufy.calibration.pipeline.budget import spend
from relufy.calibration.pipeline.choices import Choice, Choices
from relufy.calibration.pipeline.sweeps import Pipeline
from relufy.calibration.pipeline.writer import cached_export
from relufy.data.corpus import HELD_OUT_TOKENS
from relufy.errors import UserError
from relufy.evaluation.answers import chance_of_losing
from relufy.formats.manifest import Manifest
from relufy.models.checkpoint.fingerprint import digest
from relufy.progress import Progress

SIGNIFICANCE = 0.05  # Answers fail if an equally good model would lose as many less often than this.
BACK_OFF = 0.7, 0.4, 0.1, 0.0  # Of the predicted KL that failed. The last is int8 alone, whose answers are the mark.
EXPECTED_TRIALS = 4
log = logging.getLogger(__name__)


@dataclass
class Search:
    """Makes choices, and measures each as a finished export."""

    pipeline: Pipeline
    candidates: QuantizedCandidates
    choices: Choices
    trials: Trials
    manifest: Manifest
    step: dict[str, Any]  # For the export's history.
    tokenizer: Any
    trial_progress: Callable[[int, int], Progress]  # Returns the progress of one trial among so many.
    _started: set[tuple[str, str]] = field(default_factory=set)

    def best(self, max_kl: float | None, floor: float, sparsity: float | None) -> Choice:
        """Return the choice for `sparsity` unless it exceeds `max_kl`. `floor` estimates the KL of int8 alone."""
        if sparsity:
            choice = self.choices.for_sparsity(sparsity)
            if not max_kl or (kl := self.quality(choice)["kl"]) <= max_kl:
                return choice
            log.warning(f"That --sparsity has a KL of {kl:.3g}, so --max-kl allows less sparsity.")
        assert max_kl
        within_kl = self.choices.within_kl
        choice = within_kl(spend(max_kl, lambda predicted_kl: self.quality(within_kl(predicted_kl))["kl"], floor))
        if (kl := self.quality(choice)["kl"]) > max_kl:  # The worst domain's floor is above the estimate.
            raise budget_too_small(kl)
        return choice

    def keeping_answers(self, choice: Choice, int8_answers: list[bool], max_kl: float | None) -> Choice:
        """Return the choice, or a more conservative one if it gets significantly fewer answers right than int8."""

        def answers_hold(choice: Choice) -> bool:
            return chance_of_losing(self.answers(choice), int8_answers) >= SIGNIFICANCE

        if answers_hold(choice):
            return choice
        if not max_kl:
            log.warning("At this --sparsity the model gets fewer answers right. Lower it, or give --max-kl.")
            return choice
        log.warning("Within the budget the model got fewer answers right, so less of the budget is spent.")
        for conservative in (self.choices.within_kl(share * choice.predicted_kl) for share in BACK_OFF):
            if answers_hold(conservative) and self.quality(conservative)["kl"] <= max_kl:
                break
        return conservative

    def quality(self, choice: Choice) -> dict[str, Any]:
        return self.trials.quality(*self._trial("quality", choice))

    def answers(self, choice: Choice) -> list[bool]:
        return self.trials.answers(*self._trial("answers", choice))

    def report(self, choice: Choice, int8_answers: list[bool], states: torch.Tensor) -> dict[str, Any]:
        """`states` are the checkpoint's last hidden states on the held-out text."""
        own, screening = self.answers(choice), self.candidates.screening(choice)
        answers = own and {"questions": len(own), "right": float(mean(own)), "int8_right": float(mean(int8_answers))}
        head = screening and self.candidates.head_effect(screening, states[:: math.ceil(len(states) / HELD_OUT_TOKENS)])
        figures = self.quality(choice) | self.trials.reads(self.folder(choice))
        return figures | {"answers": answers or None, "screen": head}

    def folder(self, choice: Choice) -> Path:
        """Return the choice's export. Only one is on disk at a time."""
        cache, name = self.pipeline.cache, f"export-{_name(choice)}"
        for other in {each.name for each in cache.folder.glob("export-*") if each.is_dir()} - {name}:
            cache.discard(other)
        history = self.pipeline.source.history.then(self.step, choice.plan)
        manifest = replace(self.manifest, history=history, screening=self.candidates.screening(choice))
        return cached_export(self.pipeline, name, manifest, partial(self.candidates.group, choice), self.tokenizer)

    def _trial(self, measure: str, choice: Choice) -> tuple[str, Callable[[], Path], Progress]:
        self._started.add((measure, name := _name(choice)))
        return name, partial(self.folder, choice), self.trial_progress(len(self._started) - 1, EXPECTED_TRIALS)


def budget_too_small(floor: float) -> UserError:
    return UserError(f"Even 8-bit weights have a KL of {floor:.2g}. Raise --max-kl, or use `relufy export`.")


def _name(choice: Choice) -> str:
    return digest(choice.plan.to_json(), choice.formats, choice.head)
