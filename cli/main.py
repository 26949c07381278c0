"""The `relufy` command."""

import gc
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

app = typer.Typer(
    help="Make most of a language model's activations zero, and run it on kernels that skip them.",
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
def _version(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"relufy {__version__}")
        raise typer.Exit


def main() -> None:
    gc.set_threshold(100_000)  # Importing torch and Numba makes so many objects that collecting would slow the start.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # models write what some locales cannot show
    app(prog_name="relufy")
