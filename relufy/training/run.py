"""What finetune and compress share: a run that starts or resumes in its --out, on any number of processes."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from relufy.data.corpus import Corpus
from relufy.data.replies import is_target
from relufy.data.windows import Windows
from relufy.errors import UserError
from relufy.formats.storage import metadata_of
from relufy.hardware import Compute, check_room
from relufy.models.checkpoint.card import describe_held_out
from relufy.models.checkpoint.inputs import inputs_of
from relufy.models.checkpoint.loading import load_config, load_model
from relufy.models.checkpoint.originals import find_original, public_sources
from relufy.models.families.table import family_of
from relufy.models.history import History, history_of
from relufy.models.predictors import warn_of_dropping
from relufy.models.tokenizer.loading import same_tokens
from relufy.output import Output, check_output, open_output
from relufy.progress import Progress, silent
from relufy.training.budget import check_countable, split_budget
from relufy.training.estimate import Footprint
from relufy.training.held_out import HeldOut, is_worse
from relufy.training.identity import changes, files_before_version_3, identity_before_version_3, identity_of
from relufy.training.loop import Loop
from relufy.training.processes import Processes
from relufy.training.run_folder import (
    METRICS,
    RUN,
    RunWriter,
    first_loss,
    has_run,
    median_speed,
    newest_state,
    original_settings,
    read_run,
)
from relufy.training.settings import Settings
from relufy.training.student import Student
from relufy.training.tracking import check_trackers, start_trackers, track
from relufy.training.trainer import Trainer

# The data is split into at least this many shards, so that 1, 2, 4 and 8 processes see identical batches.
DATA_SHARDS = 8
HINT = "--resume to continue its run, or --overwrite to replace it"
# A model is unusable above MAX_LOSS (a perplexity of 1,000), or if training raised its loss by more than MAX_RISE.
MAX_LOSS, MAX_RISE = math.log(1000), 2
log = logging.getLogger(__name__)


class Run(ABC):
    command: str
    title: str  # The progress label.
    marker: str  # The file whose presence means that the run is done.
    keeps_checkpoints: bool  # Whether the periodic checkpoints are kept once the run is done.

    def __init__(
        self, name: str, out: Path, settings: Settings, compute: Compute, progress: Progress, bits: int | None = None
    ) -> None:
        self._name, self._config, self._out, self._compute, self._bits = name, load_config(name), out, compute, bits
        self._settings = settings
        check_trackers(settings.trackers)
        self._processes = Processes(compute, settings.fsdp)
        self._progress = progress if self._processes.main else silent
        if self._processes.main:
            warn_of_other_stage(self._config, settings)

    @abstractmethod
    def _student(self, corpus: Corpus) -> Student: ...

    @abstractmethod
    def _gathered(self, student: Any, history: History, tokenizer: Any, final: bool) -> Callable[[Path], None]:
        """Gather the model from all processes, and return the function with which the main process writes it."""

    @abstractmethod
    def _history(self) -> History:
        """Return the history of the run's output in --out."""

    def finish(self, resume: bool, overwrite: bool) -> dict[str, Any] | None:
        out, settings, processes = self._out, self._settings, self._processes
        aside, inputs = Output(out).replacement.path, inputs_of(self._name, settings.data, out, settings.teacher)
        runs = [folder for folder in (out, aside) if resume and has_run(folder)][::-1]
        check_output(out, inputs, overwrite=overwrite or bool(runs), hint=HINT)
        corpus = Corpus(metadata_of(self._name), settings.data, settings.text_column, settings.seq_len)
        check_replies(corpus, settings)
        teacher = _teacher(self._config, settings)
        if runs:
            folder, stored = self._run_to_resume(runs, corpus, teacher)
        else:  # Earlier output stays intact until this run completes, so the run then uses a separate folder.
            folder, stored = aside if Output(out).written - {RUN, METRICS} else out, None
        done = bool(runs) and (folder / self.marker).exists()
        processes.wait()
        if not done or folder != out:
            with open_output(out, inputs, overwrite=True) if processes.main else nullcontext() as output:
                if not done:
                    self._train(folder, stored, corpus, teacher)
                if output and folder != out:
                    output.promote()
        processes.finish()
        return self._result(done) if processes.main else None

    def _identity(self, settings: Settings, files: dict[str, Any]) -> dict[str, Any]:
        return {"bits": self._bits} | settings.identity() | files

    def _run_to_resume(self, runs: list[Path], corpus: Corpus, teacher: str | None) -> tuple[Path, dict[str, Any]]:
        """Return the first of the folders that holds this same run, and its run.json."""
        refusals = []
        for folder in runs:
            if earlier := (stored := read_run(folder))["format_version"] < 3:
                files = identity_before_version_3(self._name, teacher, corpus, self._settings.data)
            else:
                files = identity_of(self._name, teacher, corpus, self._compute)
            settings = original_settings(self._settings, stored)
            if changed := changes(stored, self._identity(settings, files)):
                refusals.append("; ".join(changed))
                continue
            for name, source in corpus.sources.items() if earlier else ():
                if (shards := files_before_version_3(name, source)) != source.shards:
                    log.warning(
                        f"An earlier relufy started this run, so it keeps the {len(shards)} files of {name} it had."
                    )
                    source.shards = shards
            self._settings = settings
            return folder, stored
        raise UserError(f"Cannot resume {self._out}: {refusals[0]}. Undo the change, or choose another --out.")

    def _train(self, folder: Path, stored: dict[str, Any] | None, corpus: Corpus, teacher: str | None) -> None:
        """`stored` is the run.json of the run in `folder`, if that resumes."""
        settings, processes, history = self._settings, self._processes, history_of(self._config)
        warn_of_dropping(self._name, history)
        micro_batch_tokens = self._fit_in_memory(corpus.seq_len)
        check_countable(corpus, settings)
        wanted = math.ceil(settings.tokens / (settings.epochs or 1)) + settings.held_out_tokens
        with processes.main_first():
            sources = corpus.shards("train", wanted, settings.seed, self._compute, self._progress, shuffle=True)
        run: dict[str, Any] = stored or self._identity(
            settings, identity_of(self._name, teacher, corpus, self._compute)
        )
        data_shards = run.setdefault("lanes", processes.count * math.ceil(DATA_SHARDS / processes.count))
        seed = settings.seed if settings.shuffle else None
        streams = corpus.streams(sources, data_shards, seed, mark_replies=settings.loss_on == "assistant")
        windows = Windows(streams, corpus.seq_len, processes)
        processes.wait()
        if not stored:
            counted = Windows(corpus.streams(sources, data_shards), corpus.seq_len, processes)
            run["tokens_found"], run["tokens_held_out"] = split_budget(counted, settings, self._progress)
        found = run.get("tokens_found", settings.tokens)
        corpus.check_enough(found, found if settings.epochs else settings.tokens)
        sparsity = settings.sparsity if history.plan.stage else None  # The penalty applies to a ReLU's output.
        fitted = replace(settings, tokens=found, held_out_tokens=run.get("tokens_held_out", 0), sparsity=sparsity)
        loop, student = self._loop(corpus, windows, teacher, fitted, micro_batch_tokens)
        if stored and (state := newest_state(folder)):
            loop.restore(state)
            del state
        processes.wait()
        writer = RunWriter(Output(folder), settings.keep) if processes.main else None
        if writer and stored:
            writer.rewind(loop.step)
        elif writer:
            writer.start(run)
        start_trackers(processes.accelerator, settings, self._out)

        def record(metrics: dict[str, Any]) -> None:
            if writer:
                writer.log(metrics)
                track(processes.accelerator, metrics)

        def save(final: bool) -> None:
            if final and loop.tokens < 0.99 * found:  # Data that was too large to count can still end early.
                corpus.check_enough(loop.tokens, found)
            step = {"step": self.command, **loop.summary(), "teacher": teacher, "data": corpus.report(windows)}
            step |= {"sources": public_sources(settings.data), "distill": settings.distill, "seed": settings.seed}
            step |= {"bits": self._bits} if self._bits else {"lora": settings.lora}
            if final and (held_out := loop.held_out()):
                step["held_out"] = held_out | {"worse": is_worse(held_out, settings.distill)}
            write = self._gathered(student, history.then(step, student.plan()), corpus.tokenizer, final)
            state = None if final else loop.state()
            if writer:
                writer.save(write, state)
            processes.wait()

        loop.run(self.title, record, save, self._progress)
        if writer and not self.keeps_checkpoints:
            writer.delete_checkpoints()

    def _fit_in_memory(self, seq_len: int) -> int:
        """Return the tokens of a micro-batch. On a GPU that cannot hold the run, stop before anything is loaded."""
        processes = self._processes
        footprint = Footprint(
            self._config,
            self._settings,
            seq_len,
            processes.compute,
            processes.count,
            processes.sharded,
            bool(self._bits),
        )
        micro_batch_tokens = footprint.choose_micro_batch()
        advice = "--set gradient_checkpointing=true, or several GPUs with --set fsdp=true."
        needs = {"training": footprint.memory_bytes(micro_batch_tokens)}
        check_room(processes.device, needs, f"Use {'' if self._bits else '--lora, '}{advice}")
        return micro_batch_tokens

    def _loop(
        self, corpus: Corpus, windows: Windows, teacher: str | None, settings: Settings, micro_batch_tokens: int
    ) -> tuple[Loop, Student]:
        torch.manual_seed(settings.seed)
        student, processes = self._student(corpus), self._processes
        frozen = load_model(teacher, dtype=self._compute.dtype).requires_grad_(False) if teacher else None
        held = windows.take(settings.held_out_tokens)
        windows.repeat(settings.epochs or 1)
        (scored,) = processes.total([sum(int(is_target(window).sum()) for window in held)])
        if settings.held_out_tokens and not scored:
            log.warning(
                "The held-out text has no assistant's turn, so the run is not validated. Raise held_out_tokens."
            )
        held_out = self._held_out(held, teacher, micro_batch_tokens) if scored else None
        processes.wait()  # Some processes load much faster, and wrapping the model is a collective.
        trainer = Trainer(student, frozen, settings, processes, micro_batch_tokens)
        return Loop(trainer, windows, held_out, settings, processes), student

    def _held_out(self, windows: list[torch.Tensor], teacher: str | None, batch: int) -> HeldOut:
        compute = self._processes.compute
        try:
            return HeldOut.of(windows, batch, teacher or find_original(history_of(self._config), self._name), compute)
        except UserError as error:  # A run with no teacher can do without the original.
            log.warning(f"The held-out text gives a loss, but no KL. {error}")
            return HeldOut.of(windows, batch, None, compute)

    def _result(self, already_done: bool) -> dict[str, Any]:
        step = self._history().steps[-1]
        first, last = first_loss(self._out) or step["loss"], step["loss"]
        if not (usable := last <= min(MAX_LOSS, first + MAX_RISE)):
            advice = "Lower --lr." if last > first else "It needs far more --tokens, or a better starting checkpoint."
            log.warning(f"The loss went from {first:.2f} to {last:.2f}, so this model's text will be poor. {advice}")
        found = {key: step.get(key) for key in ("tokens", "steps", "loss", "lr", "data", "held_out")}
        if (held_out := step.get("held_out")) and held_out["worse"]:
            log.warning(f"{self._out} is worse than the model that it began from. {describe_held_out(held_out)}")
        return {
            "out": str(self._out),
            **found,
            **median_speed(self._out),
            "usable": usable,
            "already_done": already_done,
        }


def check_replies(corpus: Corpus, settings: Settings) -> None:
    if settings.loss_on == "assistant" and not corpus.has_replies:
        raise UserError(
            f"loss_on=assistant needs chats, but no file of {', '.join(corpus.names)} starts with one that has an "
            "assistant's turn. Give rows with a `messages` column, or leave the setting out."
        )


def warn_of_other_stage(config: Any, settings: Settings) -> None:
    plan, name = history_of(config).plan, config.name_or_path
    if not settings.stage or settings.stage == plan.stage:
        return
    found = f"is at stage {plan.stage}" if plan.stage else "has thresholds" if plan.kind else "has no ReLU"
    advice = f"Run `relufy convert --stage {settings.stage}` first, or choose"
    log.warning(
        f"The config is for stage {settings.stage}, but {name} {found}, which training does not change. "
        f"{advice if plan.stage < settings.stage else 'Choose'} another --config."
    )


def _teacher(config: Any, settings: Settings) -> str | None:
    if not settings.has_teacher:
        if settings.teacher:
            log.warning(f"The teacher {settings.teacher} is not used, since the settings `distill` and `match` are 0.")
        return None
    try:
        name = settings.teacher or find_original(history_of(config), config.name_or_path)
        ours, theirs = family_of(config).config, family_of(load_config(name)).config
    except UserError as error:
        raise UserError(f"Distillation needs its teacher. {error} Or name it with --set teacher=MODEL.") from error
    for size in ("vocab", "hidden_size", "layers") if settings.match else ("vocab",):
        if getattr(ours, size) != getattr(theirs, size):
            raise UserError(
                f"The teacher {name} does not fit the model: its {size} is {getattr(theirs, size)}, not "
                f"{getattr(ours, size)}. `distill` needs the same vocabulary, and `match` the same shape too."
            )
    if not same_tokens(config.name_or_path, name):
        raise UserError(f"The teacher {name} has another tokenizer than the model, so their logits do not align.")
    return name
