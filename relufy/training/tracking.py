"""Sending a run's metrics to accelerate's trackers: TensorBoard, Weights & Biases, MLflow and the rest."""

from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from relufy.errors import UserError
from relufy.training.settings import Settings

FOLDER = "trackers"
GROUPS = "sparsity", "held_out"


def check_trackers(names: list[str]) -> None:
    """accelerate would silently skip a tracker that is not installed."""
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise UserError(f"There is no tracker '{name}'. Known: {', '.join(LOGGER_TYPE_TO_CLASS)}.")
        if name not in map(str, get_available_trackers()):
            raise UserError(f"The tracker '{name}' is not installed. Install it, or remove it from `trackers`.")


def start_trackers(accelerator: Accelerator, settings: Settings, out: Path) -> None:
    if settings.trackers:
        accelerator.log_with, accelerator.project_configuration.logging_dir = settings.trackers, str(out / FOLDER)
        accelerator.init_trackers("relufy", {key: str(value) for key, value in settings.identity().items()})


def track(accelerator: Accelerator, metrics: dict[str, Any]) -> None:
    flat = metrics | {f"{key}/{name}": each for key in GROUPS for name, each in metrics.get(key, {}).items()}
    accelerator.log({key: value for key, value in flat.items() if isinstance(value, (int, float))}, metrics["step"])
