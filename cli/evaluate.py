"""relufy evaluate"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from relufy.cli import options
from relufy.cli.console import print_result, print_table, showing_progress
from relufy.engine.options import RuntimeOptions


@options.with_runtime_options
def evaluate(
    model: options.Runnable,
    baseline: Annotated[
        str | None, Option(metavar="MODEL", help="A model to compare with, such as the original.")
    ] = None,
    data: options.Data = None,
    text_column: options.TextColumn = None,
    tokens: options.Tokens = "4096",
    seq_len: options.SeqLen = None,
    tasks: Annotated[
        list[str] | None, Option(help="Comma-separated lm-eval tasks, task files or 'paper'. Can be repeated.")
    ] = None,
    answers: Annotated[bool, Option("--answers", help="Also grade generated answers to short questions.")] = False,
    limit: Annotated[
        int | None, Option(min=1, help="Examples per task, and questions per kind. Default: all, and 60.")
    ] = None,
    seed: options.Seed = 0,
    *,
    runtime: RuntimeOptions,
    revision: options.Revision = None,
    json: options.Json = False,
) -> None:
    """Measure quality. An export, or a checkpoint with --backend, runs in the runtime."""
    text = options.text_options(data, text_column, tokens, seq_len, seed)
    names = [name.strip() for each in tasks or () for name in ([each] if Path(each).is_file() else each.split(","))]
    from relufy.recipes.evaluate import evaluate

    with showing_progress() as progress:
        result = evaluate(
            options.located(model, revision),
            baseline=baseline and options.located(baseline),
            tasks=[name for name in names if name],
            answers=answers,
            limit=limit,
            text=text,
            compute=options.compute_for(runtime.device, runtime.dtype, runtime.threads),
            options=runtime,
            progress=progress,
        )
    print_result(result, json, _describe)


def _describe(result: dict[str, Any]) -> None:
    columns = {"model": ""} | ({"baseline": "baseline_"} if "ratio" in result else {})
    rows = [("perplexity", *(f"{result[f'{key}perplexity']:,.2f}" for key in columns.values()))]
    rows += [
        (f"{task} {metric}", *(f"{result[f'{key}tasks'][task][metric]:.4f}" for key in columns.values()))
        for task, metrics in result.get("tasks", {}).items()
        for metric in metrics
    ]
    rows += [
        (f"correct answers: {kind}", *(f"{result[f'{key}answers'][kind]:.1%}" for key in columns.values()))
        for kind in result.get("answers", ())
    ]
    print_table((f"{result['tokens']:,} tokens, through {result['backend']}", *columns), rows)
    if "ratio" in result:
        print(f"Perplexity ratio to the baseline: {result['ratio']:.3f}x")
        print(f"KL from the baseline: {result['kl']:.4f} nats per token")
        print(f"Top-1 agreement: {result['top1_agreement']:.1%}")
