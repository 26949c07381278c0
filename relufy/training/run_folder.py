"""A training run's files in --out: its identity, its metrics and its periodic checkpoints."""

import json
import logging
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median_high
from typing import Any

import torch

from relufy.errors import check_version, first_line
from relufy.models.checkpoint.location import read_json_object
from relufy.output import Output, recover
from relufy.training.settings import Settings

FORMAT_VERSION = 6
# The settings that each version added: the value that earlier runs implied, and today's by default or in `quick`.
NEW_IN: dict[int, dict[str, tuple[Any, Any]]] = {
    4: {
        "shuffle": (False, True),
        "held_out_tokens": (0, 4096),
        "move_thresholds": (False, True),
        "straight_through": (False, True),
    },
    5: {"center_inputs": (False, True), "centered_lr_scale": (1, 10), "bypass_lr_scale": (1, 0.25)},
    6: {"hold_norm_sparsity": (False, True)},
}
# The values of `quick` before version 4, and since.
QUICK_CHANGED_IN_4: dict[str, tuple[Any, Any]] = {"match": (10, 0), "train": ("mlp", "blocks"), "lr_scale": (0.4, 0.3)}
RUN, METRICS, CHECKPOINTS, STATE = "run.json", "metrics.jsonl", "checkpoints", "training_state.pt"
log = logging.getLogger(__name__)


def has_run(folder: Path) -> bool:
    recover(folder)
    return RUN in Output(folder).written and (folder / RUN).exists()


def read_run(folder: Path) -> dict[str, Any]:
    """Return the run's identity. A setting that is newer than the run gets the value that preserves its behavior."""
    stored = read_json_object(folder / RUN)
    check_version(stored.get("format_version"), FORMAT_VERSION, folder / RUN)
    return (
        Settings().identity()
        | {key: old for added in NEW_IN.values() for key, (old, _) in added.items()}
        | {"lanes": 1}
        | stored
    )


def original_settings(settings: Settings, run: dict[str, Any]) -> Settings:
    """Return the settings that the same command gave when an earlier relufy started the run."""
    changed = {
        key: each for version in NEW_IN if version > run["format_version"] for key, each in NEW_IN[version].items()
    }
    changed |= QUICK_CHANGED_IN_4 if run["format_version"] < 4 else {}
    return replace(settings, **{key: run[key] for key in changed if (run[key], getattr(settings, key)) == changed[key]})


def first_loss(folder: Path) -> float | None:
    return next((metrics["loss"] for metrics in _logged_metrics(folder) if metrics["loss"] is not None), None)


def median_speed(folder: Path) -> dict[str, float | None]:
    """Return the median over the steps of each measure of speed, or None if it was not logged."""
    logged: dict[str, list[float]] = {key: [] for key in ("tokens_per_s", "tflops", "mfu", "micro_batch_tokens")}
    for metrics in _logged_metrics(folder):
        for key, values in logged.items():
            values += [metrics[key]] if metrics.get(key) else []
    return {key: median_high(values) if values else None for key, values in logged.items()}


def _logged_metrics(folder: Path) -> Iterator[dict[str, Any]]:
    with suppress(OSError, ValueError), (folder / METRICS).open() as file:
        yield from map(json.loads, file)


def newest_state(folder: Path) -> dict[str, Any] | None:
    """Return the training state of the newest intact checkpoint."""
    for save in reversed(_checkpoints(folder)):
        try:
            state = torch.load(save / STATE, map_location="cpu", weights_only=True, mmap=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            log.warning(f"Skipping {save}, which is damaged: {first_line(error)}")
            continue
        check_version(state["format_version"], FORMAT_VERSION, save / STATE)
        return state
    return None


def _checkpoints(folder: Path) -> list[Path]:
    return sorted((folder / name).parent for name in Output(folder).written if name.endswith(f"/{STATE}"))


class RunWriter:
    """Only the main process has one."""

    def __init__(self, output: Output, keep: int) -> None:
        self._output, self._keep = output, keep

    def start(self, identity: dict[str, Any]) -> None:
        with self._output.staged(replace=True) as folder:
            (folder / RUN).write_text(json.dumps({**identity, "format_version": FORMAT_VERSION}, indent=1))
            (folder / METRICS).touch()

    def rewind(self, step: int) -> None:
        """Drop the metrics and the damaged checkpoints of the steps that will be repeated."""
        with (self._output.path / METRICS).open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(file.readline()) for _ in range(step)))
        self._drop([save for save in _checkpoints(self._output.path) if save.name > _checkpoint_name(step)])

    def log(self, metrics: dict[str, Any]) -> None:
        with (self._output.path / METRICS).open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def save(self, write_model: Callable[[Path], None], state: dict[str, Any] | None) -> None:
        """Save the model and the training state. The final checkpoint has no state, and is --out itself."""
        with self._output.staged() as folder:
            save = folder / CHECKPOINTS / _checkpoint_name(state["steps"]) if state else folder
            save.mkdir(parents=True, exist_ok=True)
            write_model(save)
            if state:
                with (save / STATE).open("wb") as file:
                    torch.save({"format_version": FORMAT_VERSION, **state}, file)
        self._drop(_checkpoints(self._output.path)[: -self._keep])

    def delete_checkpoints(self) -> None:
        self._drop(_checkpoints(self._output.path))

    def _drop(self, saves: list[Path]) -> None:
        path = self._output.path
        self._output.remove(name for name in self._output.written if set((path / name).parents) & set(saves))


def _checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"
