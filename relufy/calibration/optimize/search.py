"""The search of `optimize`: the choice that takes the least time, and passes on held-out text and on answers."""

import logging
from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from relufy.calibration.optimize.candidates import QuantizedCandidates
from relufy.calibration.optimize.choices import Choice, Choices, Layout
from relufy.calibration.optimize.trials import Generations, Trials
from relufy.calibration.pipeline.budget import Budget, spend
from relufy.calibration.pipeline.sweeps import Pipeline
from relufy.calibration.pipeline.writer import cached_export
from relufy.calibration.thresholds.method import CORRECTIONS, TOLERANCE
from relufy.errors import UserError
from relufy.evaluation.answers import chance_of_losing
from relufy.formats.manifest import Level, Manifest
from relufy.models.checkpoint.fingerprint import digest
from relufy.models.cost import block_weights
from relufy.progress import Progress

SIGNIFICANCE = 0.05  # Answers fail if an equally good model would lose as many less often than this.
BACK_OFF = 0.7, 0.4, 0.1, 0.0  # Of the predicted KL that failed. The last is int8 alone, whose answers are the mark.
LEVELS = 0.4, 2.0, 4.0  # The predicted KL of the other levels, over that of the default.
MEAN_OVER_WORST = 0.8  # A guess of the mean KL over that of the tightest domain, which saves the search a trial.
EXPECTED_TRIALS = 3 + len(LEVELS)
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

    def best(self, budget: Budget | None, floor: float, sparsity: float | None) -> Choice:
        """Return the choice for `sparsity` unless it exceeds the budget. `floor` estimates the KL of int8 alone."""
        if sparsity:
            choice = self._for_sparsity(sparsity)
            if not budget or self.fits(choice, budget):
                return choice
            log.warning(
                f"That --sparsity has a KL of {self.quality(choice)['kl']:.3g}, so --max-kl allows less sparsity."
            )
        assert budget
        limits = budget.by_domain.values()
        scale = MEAN_OVER_WORST * mean(limits) / budget.max_kl if len(limits) > 1 else 1

        def aiming_at(kl: float) -> Choice:
            return self.choices.within_kl(scale * kl)

        return aiming_at(spend(budget.max_kl, lambda kl: budget.used(self.quality(aiming_at(kl))), floor))

    def _for_sparsity(self, sparsity: float) -> Choice:
        """Cutoffs come from the dense model's activations, which they change. So measure, and correct the share."""
        total, outside = block_weights(self.manifest.config), self.candidates.weights_outside_planes()
        share = sparsity
        for _ in range(CORRECTIONS):
            choice = self.choices.for_weights_read((1 - share) * total - outside)
            if abs(missing := sparsity - self.trials.reads(self.folder(choice))["blocks_skipped"]) <= TOLERANCE:
                break
            share += missing
        return choice

    def keeping_generations(self, choice: Choice, int8: Generations, budget: Budget | None) -> Choice:
        """Return the choice, or a more conservative one if it answers significantly worse than int8, or loops more."""

        def fault(choice: Choice) -> str | None:
            own = self.generations(choice)
            if chance_of_losing(own.right, int8.right) < SIGNIFICANCE:
                return "gets fewer answers right"
            return (
                "falls into more repetition loops" if chance_of_losing(int8.loops, own.loops) < SIGNIFICANCE else None
            )

        if not (found := fault(choice)):
            return choice
        if not budget:
            log.warning(f"At this --sparsity the model {found}. Lower it, or give --max-kl.")
            return choice
        log.warning(f"Within the budget the model {found}, so less of the budget is spent.")
        for conservative in (self.choices.within_kl(share * choice.predicted_kl) for share in BACK_OFF):
            if not fault(conservative) and self.fits(conservative, budget):
                break
        return conservative

    def fits(self, choice: Choice, budget: Budget) -> bool:
        return budget.used(self.quality(choice)) <= budget.max_kl

    def levels(self, default: Choice) -> list[Choice]:
        """Return the default, and the other levels for its weights."""
        others = [self.choices.within_kl(factor * default.predicted_kl, default.layout) for factor in LEVELS]
        return list({_name(each): each for each in (default, *others)}.values())

    def quality(self, choice: Choice) -> dict[str, Any]:
        return self.trials.quality(*self._trial("quality", choice))

    def generations(self, choice: Choice) -> Generations:
        return self.trials.generations(*self._trial("answers", choice))

    def report(self, levels: list[Choice], int8: Generations, states: torch.Tensor) -> dict[str, Any]:
        """`states` are the checkpoint's last hidden states on the held-out text."""
        (right, loops), screening = self.generations(levels[0]), self.candidates.screening(levels[0].layout)
        answers = right and {
            "questions": len(right),
            "right": float(mean(right)),
            "int8_right": float(mean(int8.right)),
        }
        head = screening and self.candidates.head_effect(screening, states)
        figures = [self.quality(each) | self.trials.reads(self.folder(each)) for each in levels]
        listed = [{key: each[key] for key in ("kl", "mean_kl", "bytes_per_token")} for each in figures]
        return figures[0] | {
            "answers": answers or None,
            "loops": {"prompts": len(loops), "count": sum(loops), "int8_count": sum(int8.loops)} if loops else None,
            "screen": head,
            "levels": sorted(listed, key=lambda each: each["kl"]),
        }

    def export(self, levels: list[Choice]) -> Path:
        return self._write(
            levels[0].layout, [Level(self.quality(each)["kl"], self.candidates.cutoffs(each)) for each in levels]
        )

    def folder(self, choice: Choice) -> Path:
        """Return an export with that choice as its only level, whose KL is not known yet."""
        return self._write(choice.layout, [Level(0.0, self.candidates.cutoffs(choice))])

    def _write(self, layout: Layout, levels: list[Level]) -> Path:
        """Only one layout is on disk at a time."""
        cache, name = self.pipeline.cache, f"export-{digest(astuple(layout))}"
        for other in {each.name for each in cache.folder.glob("export-*") if each.is_dir()} - {name}:
            cache.discard(other)
        history = self.pipeline.source.history.then(self.step, self.manifest.history.plan)
        manifest = replace(self.manifest, history=history, screening=self.candidates.screening(layout), levels=levels)
        return cached_export(self.pipeline, name, manifest, partial(self.candidates.group, layout), self.tokenizer)

    def _trial(self, measure: str, choice: Choice) -> tuple[str, Callable[[], Path], Progress]:
        self._started.add((measure, name := _name(choice)))
        return name, partial(self.folder, choice), self.trial_progress(len(self._started) - 1, EXPECTED_TRIALS)


def budget_too_small(floor: float) -> UserError:
    return UserError(f"Even 8-bit weights have a KL of {floor:.2g}. Raise --max-kl, or use `relufy export`.")


def _name(choice: Choice) -> str:
    return digest(astuple(choice.layout), choice.steps)
