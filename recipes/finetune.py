"""finetune: train a converted model on text, alone or against the original."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from relufy.data.corpus import Corpus, window_length
from relufy.errors import UserError
from relufy.hardware import Compute
from relufy.models.checkpoint.loading import load_config, load_without_plan, save_checkpoint
from relufy.models.families.table import family_of
from relufy.models.history import History, history_of
from relufy.models.plan import THRESHOLD
from relufy.progress import Progress, silent
from relufy.recipes.training_run import Run, warn_of_other_stage
from relufy.training.estimate import estimate
from relufy.training.settings import Settings
from relufy.training.student import Student

log = logging.getLogger(__name__)


def dry_run(name: str, out: Path, settings: Settings, compute: Compute) -> dict[str, Any]:
    """Reads no weights and no data, and writes nothing. WORLD_SIZE, which torchrun sets, counts the processes."""
    config, processes = load_config(name), os.environ.get("WORLD_SIZE", "1")
    if not processes.isdecimal() or not int(processes):
        raise UserError(f"WORLD_SIZE is '{processes}'. Set it to the number of processes.")
    warn_of_other_stage(config, settings)
    fsdp = settings.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    seq_len = window_length(family_of(config).config.context, settings.seq_len)
    needs = estimate(config, settings, seq_len, compute.dtype, int(processes) if fsdp else 1)
    return {"out": str(out), "tokens": settings.tokens, "loss": None, **needs, "settings": settings.to_json()}


def finetune(
    name: str,
    out: Path,
    settings: Settings,
    *,
    compute: Compute,
    resume: bool,
    overwrite: bool,
    progress: Progress = silent,
) -> dict[str, Any] | None:
    """Of several processes, the main one alone writes, and returns the result."""
    if settings.blocks_skipped and not (
        settings.move_thresholds and history_of(load_config(name)).plan.kind == THRESHOLD
    ):
        raise UserError(
            "The setting blocks_skipped moves thresholds, so it needs move_thresholds, and a model from "
            "`relufy convert --activation threshold`. For a ReLU's zeros, set sparsity."
        )
    return _FineTuning(name, out, settings, compute, progress).finish(resume, overwrite)


class _FineTuning(Run):
    command, title, marker, keeps_saves = "finetune", "Fine-tuning", "config.json", True

    def _history(self) -> History:
        return history_of(load_config(str(self._out)))

    def _student(self, corpus: Corpus) -> Student:
        if not history_of(self._config).plan.kind:
            log.warning(f"{self._name} has no ReLU, so fine-tuning will make no zeros. Run `relufy convert` first.")
        return Student(load_without_plan(self._name), self._settings, self._compute.dtype)

    def _gathered(self, student: Any, history: History, tokenizer: Any, final: bool) -> Callable[[Path], None]:
        weights = student.merged_weights(self._processes.keep)
        return partial(save_checkpoint, model=student.model, history=history, tokenizer=tokenizer, weights=weights)
