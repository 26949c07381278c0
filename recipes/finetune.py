"""finetune: train a converted model on text, alone or against the original."""

import hashlib
import logging
import math
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from relufy.data.corpus import Corpus, window_length
from relufy.data.windows import Windows
from relufy.errors import UserError
from relufy.hardware import Compute, check_room
from relufy.models.checkpoint import load_config, load_model, load_without_plan, save_checkpoint
from relufy.models.families import family_of
from relufy.models.history import history_of
from relufy.models.location import fingerprint
from relufy.models.predictors import warn_of_leaving
from relufy.output import Output, check_output, open_output
from relufy.progress import Progress, silent
from relufy.training.estimate import estimate
from relufy.training.loop import Loop
from relufy.training.processes import Processes
from relufy.training.run_folder import RunWriter, check_same_run, has_run, newest_state, read_run
from relufy.training.settings import Settings
from relufy.training.student import Student
from relufy.training.tracking import check_trackers, start_trackers, track
from relufy.training.trainer import Trainer

# The data is dealt into at least this many lanes, so that 1, 2, 4 and 8 processes see the very same batches.
LANES = 8
HINT = "--resume to continue its run, or --overwrite to replace it"
log = logging.getLogger(__name__)


def dry_run(name: str, out: Path, settings: Settings, compute: Compute) -> dict[str, Any]:
    """Reads no weights and no data, and writes nothing."""
    config = load_config(name)
    needs = estimate(config, settings, window_length(family_of(config).shape.context, settings.seq_len), compute.dtype)
    return {"out": str(out), "tokens": settings.tokens, "loss": None, **needs, "settings": settings.model_dump()}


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
    config = load_config(name)
    check_trackers(settings.trackers)
    processes = Processes(compute, settings.fsdp)
    resuming = resume and has_run(out)
    check_output(out, name, overwrite=overwrite or resuming, hint=HINT)
    if resuming:
        check_same_run(out, settings.identity())
    done = resuming and (out / "config.json").exists()
    processes.accelerator.wait_for_everyone()
    if not done:
        with open_output(out, name, overwrite=True) if processes.main else nullcontext() as output:
            shown = progress if processes.main else silent
            _train(config, out, output, settings, compute, processes, resuming, shown)
    processes.finish()
    return _result(out, already_done=done) if processes.main else None


def _train(
    config: Any,
    out: Path,
    output: Output | None,
    settings: Settings,
    compute: Compute,
    processes: Processes,
    resuming: bool,
    progress: Progress,
) -> None:
    name, history, accelerator = config.name_or_path, history_of(config), processes.accelerator
    corpus, teacher = Corpus(name, settings.data, settings.text_column, settings.seq_len), _teacher(config, settings)
    lanes = read_run(out)["lanes"] if resuming else processes.count * math.ceil(LANES / processes.count)
    identity = settings.identity() | {
        "model_files": fingerprint(name),
        "teacher_files": teacher and fingerprint(teacher),
        "data_files": _data_fingerprint(corpus),
        "lanes": lanes,
    }
    if resuming:
        check_same_run(out, identity)
    if processes.device.type == "cuda":
        needs = estimate(config, settings, corpus.seq_len, compute.dtype, processes.count if processes.sharded else 1)
        advice = "Use --lora, --set gradient_checkpointing=true, or several GPUs with --set fsdp=true."
        check_room(processes.device, {"training": needs["memory_bytes"]}, advice)
    warn_of_leaving(name, history)
    if not history.plan.kind:
        log.warning(f"{name} has no ReLU, so fine-tuning will make no zeros. Run `relufy convert` first.")
    if not history.plan.stage:  # the penalty works on a ReLU's output
        settings = settings.model_copy(update={"sparsity": None})
    with accelerator.main_process_first():
        sources = corpus.shards("train", settings.tokens, settings.seed, compute, progress, shuffle=True)
    windows = Windows(corpus.streams(sources, lanes), corpus.seq_len, processes)

    torch.manual_seed(settings.seed)
    student = Student(load_without_plan(name), settings, compute.dtype)
    frozen = load_model(teacher, dtype=compute.dtype).requires_grad_(False) if teacher else None
    loop = Loop(Trainer(student, frozen, settings, processes), windows, settings, processes)
    if resuming and (state := newest_state(out)):
        loop.restore(state)
        del state
    accelerator.wait_for_everyone()
    writer = RunWriter(output, settings.keep) if output else None
    if writer and resuming:
        writer.rewind(loop.step)
    elif writer:
        writer.start(identity)
    start_trackers(accelerator, settings, out)

    def record(metrics: dict[str, Any]) -> None:
        if writer:
            writer.log(metrics)
            track(accelerator, metrics)

    def save(final: bool = False) -> None:
        """Every process takes part, since each holds a share of the state."""
        weights, state = student.merged_weights(processes.keep), None if final else loop.state()
        if writer:
            tuned = history.then({"step": "finetune", **loop.summary(), "lora": settings.lora, "teacher": teacher})
            write = partial(save_checkpoint, model=student.model, history=tuned, tokenizer=corpus.tokenizer)
            writer.save(partial(write, weights=weights), state)

    loop.run(record, save, progress)
    corpus.check_enough(loop.tokens, settings.tokens)
    save(final=True)


def _teacher(config: Any, settings: Settings) -> str | None:
    if not settings.taught:
        return None
    name = settings.teacher or history_of(config).original
    try:
        ours, theirs = family_of(config).shape, family_of(load_config(name)).shape
    except UserError as error:
        raise UserError(f"Distillation needs its teacher. {error} Name it with --set teacher=MODEL.") from error
    for size in ("vocab", "width", "layers") if settings.match else ("vocab",):
        if getattr(ours, size) != getattr(theirs, size):
            raise UserError(
                f"The teacher {name} does not fit the model: its {size} is {getattr(theirs, size)}, not "
                f"{getattr(ours, size)}. `distill` needs the same vocabulary, and `match` the same shape too."
            )
    return name


def _data_fingerprint(corpus: Corpus) -> str:
    """A hub address names its revision; a local file is known by its name and size."""
    files = [
        shard.address if shard.remote else (Path(shard.address).name, Path(shard.address).stat().st_size)
        for shards in corpus.files.values()
        for shard in shards
    ]
    return hashlib.sha256(repr(files).encode()).hexdigest()[:15]


def _result(out: Path, already_done: bool) -> dict[str, Any]:
    step = history_of(load_config(str(out))).steps[-1]
    return {
        "out": str(out),
        **{key: step[key] for key in ("tokens", "steps", "loss", "lr")},
        "already_done": already_done,
    }
