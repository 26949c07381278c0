"""The `relufy` command."""

import gc
import os
import sys
from typing import Annotated

import typer

from relufy import __version__
from relufy.cli import (
    bench,
    compress,
    convert,
    evaluate,
    export,
    finetune,
    measure_sparsity,
    optimize,
    run,
    serve,
    train_predictors,
)
from relufy.cli.console import reporting_errors

HUGE_PAGE_COMMANDS = "convert", "finetune", "optimize", "export", "train-predictors"

app = typer.Typer(
    help="Add activation sparsity to a language model, and run it on kernels that exploit it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    optimize.optimize,
    convert.convert,
    finetune.finetune,
    measure_sparsity.measure_sparsity,
    evaluate.evaluate,
    train_predictors.train_predictors,
    export.export,
    compress.compress,
    run.run,
    serve.serve,
    bench.bench,
):
    app.command()(reporting_errors(command))


@app.callback(invoke_without_command=True)
def _before_command(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    if version:
        print(f"relufy {__version__}")
        raise typer.Exit
    if context.invoked_subcommand in HUGE_PAGE_COMMANDS:
        # If this is set before torch is imported, torch asks Linux for huge pages. Without them, faulting in large
        # tensors takes a third of the time.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def main() -> None:
    gc.set_threshold(100_000)  # Importing torch and Numba makes so many objects that GC would slow the startup.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # Some locales cannot encode all output.
    app(prog_name="relufy")
