"""finetune: train a converted model on text, optionally with distillation from the original."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from relufy.data.corpus import Corpus, window_length
from relufy.data.windows import Windows
from relufy.errors import UserError
from relufy.formats.storage import metadata_of
from relufy.hardware import Compute
from relufy.models.checkpoint.loading import load_config, load_without_plan
from relufy.models.checkpoint.writer import file_tensors, save_checkpoint
from relufy.models.families.table import family_of
from relufy.models.fused import fused_again
from relufy.models.history import History, history_of
from relufy.progress import Progress, silent
from relufy.text_options import SELF
from relufy.training.budget import check_countable, split_budget
from relufy.training.duration import step_seconds
from relufy.training.estimate import Footprint
from relufy.training.run import Run, warn_of_other_stage
from relufy.training.settings import Settings
from relufy.training.student import Student

log = logging.getLogger(__name__)


def dry_run(name: str, out: Path, settings: Settings, compute: Compute, progress: Progress = silent) -> dict[str, Any]:
    """Estimate a run without reading weights, or writing. torchrun's WORLD_SIZE gives the process count.

    The data is read only with `epochs`, to count its tokens.
    """
    config, processes = load_config(name), os.environ.get("WORLD_SIZE", "1")
    if not processes.isdecimal() or not int(processes):
        raise UserError(f"WORLD_SIZE is '{processes}'. Set it to the number of processes.")
    warn_of_other_stage(config, settings)
    fsdp = settings.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    seq_len = window_length(family_of(config).config.context, settings.seq_len)
    fitted = replace(settings, tokens=_tokens_in_epochs(name, settings, progress)) if settings.epochs else settings
    footprint = Footprint(config, fitted, seq_len, compute, int(processes), fsdp)
    micro_batch_tokens = footprint.choose_micro_batch()
    return {
        "out": str(out),
        "tokens": fitted.tokens,
        "loss": None,
        "parameters": footprint.parameters,
        "trainable_parameters": footprint.trainable,
        "steps": footprint.steps,
        "batch_tokens": footprint.batch_tokens,
        "micro_batch_tokens": micro_batch_tokens,
        "memory_bytes": footprint.memory_bytes(micro_batch_tokens),
        "disk_bytes": footprint.disk_bytes(),
        "seconds": footprint.steps * step_seconds(footprint, micro_batch_tokens),
        "settings": settings.to_json(),
    }


def _tokens_in_epochs(name: str, settings: Settings, progress: Progress) -> int:
    corpus = Corpus(metadata_of(name), settings.data, settings.text_column, settings.seq_len)
    check_countable(corpus, settings)
    if SELF in corpus.names:  # As much is sampled as the run needs.
        return settings.tokens
    streams = corpus.streams([corpus.sources[each].shards for each in corpus.names])
    tokens, _ = split_budget(Windows(streams, corpus.seq_len), settings, progress)
    corpus.check_enough(tokens, tokens)
    return tokens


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
    """With several processes, only the main one writes files and returns the result."""
    if settings.blocks_skipped and not (settings.move_thresholds and history_of(load_config(name)).plan.has_thresholds):
        raise UserError(
            "The setting blocks_skipped moves thresholds, so it needs move_thresholds, and a model from "
            "`relufy convert --activation threshold`. For a ReLU model, set sparsity."
        )
    return _FineTuning(name, out, settings, compute, progress).finish(resume, overwrite)


class _FineTuning(Run):
    command, title, marker, keeps_checkpoints = "finetune", "Fine-tuning", "config.json", True

    def _history(self) -> History:
        return history_of(load_config(str(self._out)))

    def _student(self, corpus: Corpus) -> Student:
        if not history_of(self._config).plan.kind:
            log.warning(f"{self._name} has no ReLU, so fine-tuning will add no sparsity. Run `relufy convert` first.")
        return Student(load_without_plan(self._name), self._settings, self._compute.dtype)

    def _gathered(self, student: Any, history: History, tokenizer: Any, final: bool) -> Callable[[Path], None]:
        model, weights = student.model, student.merged_weights(self._processes.keep)

        def write(folder: Path) -> None:  # Only the main process calls this. The others hold no weights.
            save_checkpoint(folder, model, history, tokenizer, file_tensors(model, fused_again(model, weights)))

        return write
