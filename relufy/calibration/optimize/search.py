"""The search of `optimize`, for the choice that reads the least and passes on held-out text and on answers."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

from relufy.calibration.optimize.candidates import Parts
from relufy.calibration.optimize.trials import Trials
from relufy.calibration.pipeline.allocation import Choice, Costs
from relufy.calibration.pipeline.budget import spend
from relufy.calibration.pipeline.step_cache import Work
from relufy.calibration.thresholds.calibrate import steps_for
from relufy.data.corpus import HELD_OUT_TOKENS
from relufy.errors import UserError
from relufy.evaluation.answers import chance_of_losing
from relufy.formats.manifest import Manifest
from relufy.formats.storage import write_export
from relufy.models.checkpoint.fingerprint import digest
from relufy.models.families.family import Family
from relufy.progress import Progress

MOST_CHANCE = 0.05  # Answers fail if an equally good model would lose as many less often than this.
BACK_OFF = 0.7, 0.4, 0.1, 0.0  # of the damage that failed. The last is int8 alone, which set the marks to match.
EXPECTED_TRIALS = 4
log = logging.getLogger(__name__)


class Search:
    """Makes choices, and measures each as a finished export."""

    def __init__(
        self,
        parts: Parts,
        costs: Costs,
        manifest: Manifest,
        step: dict[str, Any],
        tokenizer: Any,
        trials: Trials,
        work: Work,
        progress: Callable[[int, int], Progress],  # of one trial among so many
    ) -> None:
        self._parts, self._costs, self._manifest, self._step = parts, costs, manifest, step
        self._tokenizer, self._trials, self._work, self._progress = tokenizer, trials, work, progress
        self._begun = set[tuple[str, str]]()

    def best(self, max_kl: float | None, floor: float, first: Choice | None) -> Choice:
        """Return `first`, unless it is missing or past the budget. `floor` is about the KL of 8 bits alone."""
        if first and (not max_kl or self.quality(first)["kl"] <= max_kl):
            return first
        assert max_kl
        if first:
            log.warning(f"That --sparsity has a KL of {self.quality(first)['kl']:.3g}, so --max-kl allows fewer zeros.")
        choice = self.for_damage(spend(max_kl, lambda aim: self.quality(self.for_damage(aim))["kl"], floor))
        if (kl := self.quality(choice)["kl"]) > max_kl:  # The worst domain's floor is above the estimate.
            raise budget_too_small(kl)
        return choice

    def for_damage(self, aim: float) -> Choice:
        return self._costs.at_price(self._costs.price_for("damage", aim) if aim else 0.0)

    def for_sparsity(self, family: Family, sparsity: float) -> Choice:
        """A price alone would give the share only roughly, since a site may jump several steps at once."""
        steps = steps_for(family, self._costs.sensitivity, sparsity)
        return self._costs.at_price(self._costs.price_for("skipped", sparsity), steps)

    def quality(self, choice: Choice) -> dict[str, Any]:
        return self._trials.quality(*self._trial("quality", choice))

    def keeping_answers(self, choice: Choice, marks: list[bool], max_kl: float | None) -> Choice:
        """Return the choice, or if it gets fewer answers right than `marks` has beyond chance, a more careful one."""
        if self._answers_hold(choice, marks):
            return choice
        if not max_kl:
            log.warning("At this --sparsity the model gets fewer answers right. Lower it, or give --max-kl.")
            return choice
        log.warning("Within the budget the model got fewer answers right, so less of the budget is spent.")
        for careful in (self.for_damage(share * choice.damage) for share in BACK_OFF):
            if self._answers_hold(careful, marks) and self.quality(careful)["kl"] <= max_kl:
                break
        return careful

    def report(self, choice: Choice, marks: list[bool]) -> dict[str, Any]:
        own, screening = self._trials.marks(*self._trial("marks", choice)), self._parts.screening(choice)
        answers = {"questions": len(own), "right": float(mean(own)), "int8_right": float(mean(marks))} if own else None
        states = self._trials.original_states
        screen = screening and self._parts.screen_effect(screening, states[:: math.ceil(len(states) / HELD_OUT_TOKENS)])
        found = self.quality(choice) | self._trials.reads(self._folder(choice))
        return found | {"answers": answers, "screen": screen}

    def write(self, folder: Path, choice: Choice) -> None:
        history = self._manifest.history.then(self._step, self._costs.sensitivity.plan(choice.steps))
        manifest = replace(self._manifest, history=history, screening=self._parts.screening(choice))
        write_export(folder, manifest, self._parts.groups(choice), self._tokenizer)

    def _answers_hold(self, choice: Choice, marks: list[bool]) -> bool:
        return chance_of_losing(self._trials.marks(*self._trial("marks", choice)), marks) >= MOST_CHANCE

    def _trial(self, measure: str, choice: Choice) -> tuple[str, Callable[[], Path], Progress]:
        self._begun.add((measure, name := _name(choice)))
        return name, lambda: self._folder(choice), self._progress(len(self._begun) - 1, EXPECTED_TRIALS)

    def _folder(self, choice: Choice) -> Path:
        """Return the choice's export. Only one is on disk at a time."""
        name = f"export-{_name(choice)}"
        for other in set(self._work.root.glob("export-*")) - {self._work.root / name}:
            self._work.discard(other)
        return self._work.folder(name, lambda draft: self.write(draft, choice))


def budget_too_small(floor: float) -> UserError:
    return UserError(f"Even 8-bit weights have a KL of {floor:.2g}. Raise --max-kl, or use `relufy export`.")


def _name(choice: Choice) -> str:
    return digest(choice.steps.tolist(), choice.int8.tolist(), choice.head)
