"""What commands print: results on stdout; progress, warnings and errors on stderr."""

import itertools
import json
import logging
import math
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import wraps
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress as Bars
from rich.table import Table

from relufy.errors import JobStopped, NotFinite, UserError, first_line
from relufy.progress import Progress

if TYPE_CHECKING:
    from relufy.training.settings import Settings

# torch, safetensors and tokenizers report these with their own exception types, so they are matched by message.
_SHORTAGES = {
    "The disk is full": ("no space left on device", "disk quota exceeded", "file too large"),
    "There is not enough memory": ("memoryerror", "out of memory", "allocate memory"),
}


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Report an error as one message, with exit code 2 for invalid input and 1 for a job that could not continue."""

    @wraps(command)
    def guarded(**options: Any) -> None:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        logging.getLogger("relufy").handlers = [_Warnings()]
        try:
            command(**options)
        except BrokenPipeError:
            raise
        except Exception as error:
            message = _shortage(error)
            if not message and not isinstance(error, (UserError, JobStopped, PermissionError)):
                raise
            print_error(message or error)
            raise typer.Exit(1 if message or isinstance(error, JobStopped) else 2) from None

    return guarded


def _shortage(error: BaseException | None) -> str | None:
    while error is not None:
        for message, signs in _SHORTAGES.items():
            if not isinstance(error, UserError) and any(sign in f"{error!r} {error}".lower() for sign in signs):
                return f"{message}: {first_line(error)}"
        error = error.__context__
    return None


def printable(text: str) -> str:
    """Escape the control characters, so that a terminal displays them instead of interpreting them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def print_error(error: object) -> None:
    print(f"Error: {printable(str(error))}", file=sys.stderr)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        lead = "" if hasattr(record, "notice") else "Warning: "
        print(lead + printable(record.getMessage()), file=sys.stderr)


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """Show progress bars on a terminal, and periodic progress lines otherwise."""
    if not sys.stderr.isatty():
        yield _ProgressLines()
        return
    bars = Bars(
        *Bars.get_default_columns(), "{task.fields[note]}", console=Console(stderr=True), speed_estimate_period=600
    )
    tasks = {}

    def update(task: str, done: int, total: int, note: str = "") -> None:
        if task not in tasks:
            bars.start()
            tasks[task] = bars.add_task(task, completed=done, note=note)
        bars.update(tasks[task], completed=done, total=total, note=note)
        if done >= total:  # Leave the terminal to download progress bars until the next task.
            bars.stop()
            bars.remove_task(tasks.pop(task))

    try:
        yield update
    finally:
        if tasks:
            bars.stop()


class _ProgressLines:
    SECONDS_APART = 15

    def __init__(self) -> None:
        self._task, self._first_done, self._started, self._printed = "", 0, 0.0, 0.0

    def __call__(self, task: str, done: int, total: int, note: str = "") -> None:
        now = monotonic()
        if task != self._task:
            self._task, self._first_done, self._started = task, done, now
        elif done < total and now - self._printed < self.SECONDS_APART:
            return
        self._printed, parts = -math.inf, [f"{task}: {done / total:.0%}", note]
        if done > self._first_done:  # The first line with an ETA is never throttled.
            self._printed = now
        if self._first_done < done < total:
            left = (now - self._started) * (total - done) / (done - self._first_done)
            parts.append(f"ETA {timedelta(seconds=round(left))}")
        print(", ".join(filter(None, parts)), file=sys.stderr)


def print_json(result: dict[str, Any]) -> None:
    try:
        text = json.dumps(result, allow_nan=False)
    except ValueError as error:
        raise NotFinite(f"A value in the result, {result},") from error
    print(text)


def print_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False).print(table)


def kl_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    """Return table rows for the KL from the original. With several domains, list each one and then the worst."""
    if len(domains := result["kl_by_domain"]) == 1:
        return [("KL from the original", f"{result['kl']:.4f}")]
    rows = [(f"KL on {domain}", f"{kl:.4f}") for domain, kl in domains.items()]
    return [*rows, (f"worst KL from the original ({result['worst_domain']})", f"{result['kl']:.4f}")]


def print_result(result: dict[str, Any], json: bool, describe: Callable[[dict[str, Any]], None]) -> None:
    """Report the data that was read, if any, and then print the result as JSON or as text."""
    if data := result.get("data"):
        sources = [f"{data['files']:,} of {_counted(data['files_found'], 'file')}"] * bool(data["files_found"])
        sources += ["text sampled from the original model"] * data["sampled"]
        skipped = f", and skipped {_counted(data['blank_rows'], 'row')} with no text" * bool(data["blank_rows"])
        print(f"Read {_counted(data['documents'], 'document')} from {' and '.join(sources)}{skipped}.", file=sys.stderr)
    (print_json if json else describe)(result)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def print_next(*words: str) -> None:
    print("Next:", shlex.join(["relufy", *words]))


def as_flags(**options: object) -> list[str]:
    """Format the user's options as flags, so that the next command uses the same data and device."""
    pairs = ((name, each) for name, value in options.items() for each in (value if type(value) is list else [value]))
    return [word for name, value in pairs if value is not None for word in (f"--{name.replace('_', '-')}", str(value))]


def flags_of_run(settings: "Settings", device: str | None, threads: int | None) -> list[str]:
    """Return the flags of a training run, whose data may have come from its config or from --set."""
    text = {"data": settings.data, "text_column": settings.text_column, "seq_len": settings.seq_len}
    return as_flags(**text, device=device, threads=threads)


def beside(out: str, suffix: str) -> str:
    """Return an unused name for the next command's --out, which refuses a folder that is in use."""
    stem = (os.path.abspath(out) if Path(out).name in ("", "..") else out) + suffix
    names = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def print_next_for_checkpoint(result: dict[str, Any], flags: list[str]) -> None:
    """Suggest the fastest export, or an evaluation if the model is unusable."""
    out = result["out"]
    export = "export", out, "--out", beside(out, "-export"), "--weights", "int4"
    print_next(*(export if result["usable"] else ("evaluate", out)), *flags)


def print_next_for_export(result: dict[str, Any]) -> None:
    from relufy.models.tokenizer.loading import has_tokenizer

    if has_tokenizer(out := result["out"]):
        print_next("run", out, *(("--chat",) if result["chat"] else ("--prompt", "Once upon a time")))
    else:
        print_next("bench", out)
