"""How long jobs tell their caller where they are."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, task: str, done: int, total: int, note: str = "") -> None: ...


def silent(task: str, done: int, total: int, note: str = "") -> None:
    """The `Progress` of a caller that does not care."""


class Stages:
    """Shows a job of several stages as one task, so that the time left is that of all."""

    _UNITS = 10_000

    def __init__(self, task: str, costs: dict[str, float], progress: Progress) -> None:
        self._task, self._costs, self._progress, self._done = task, costs, progress, 0

    def of(self, stage: str, part: int = 0, parts: int = 1) -> Progress:
        """Return the progress of a stage, or of one of its equal parts. Parts past the last add nothing."""
        costs = list(self._costs.values())
        before = sum(costs[: list(self._costs).index(stage)])

        def report(task: str, done: int, total: int, note: str = "") -> None:
            share = (before + self._costs[stage] * min(1, (part + done / total) / parts)) / sum(costs)
            self._done = max(self._done, int(share * (self._UNITS - 1)))
            self._progress(self._task, self._done, self._UNITS, stage)

        return report

    def finish(self) -> None:
        self._progress(self._task, self._UNITS, self._UNITS)
