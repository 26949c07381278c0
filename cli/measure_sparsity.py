"""relufy measure-sparsity"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from relufy.cli import options
from relufy.cli.console import print_result, print_table, showing_progress
from relufy.engine.options import RuntimeOptions


def measure_sparsity(
    model: options.Runnable,
    data: options.Data = None,
    text_column: options.TextColumn = None,
    tokens: options.Tokens = "4096",
    seq_len: options.SeqLen = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write an HTML report with charts.")] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    revision: options.Revision = None,
    json: options.Json = False,
) -> None:
    """Measure activation sparsity and the reads it saves.

    An export runs through the runtime without its predictors, and every token is treated as decoded.
    """
    text = options.text_options(data, text_column, tokens, seq_len, seed)
    from relufy.recipes.measure import measure_sparsity

    with showing_progress() as progress:
        result = measure_sparsity(
            options.located(model, revision),
            text=text,
            compute=options.compute_for(device, dtype, threads),
            options=RuntimeOptions(device, dtype, threads=threads),
            report=report,
            progress=progress,
        )
    print_result(result, json, _describe)


def _describe(result: dict[str, Any]) -> None:
    rows = [*enumerate(result["layers"]), ("all", result["sparsity"])]
    print_table(
        ("sparsity in layer", *result["sparsity"]),
        ((str(layer), *(f"{share:.1%}" for share in map(sites.get, result["sparsity"]))) for layer, sites in rows),
    )
    unused = ", ".join(f"{span}: {share:.1%}" for span, share in result["aggregated_sparsity"].items())
    print(f"Aggregated sparsity (neurons unused over N tokens): {unused}")
    print(
        f"Weights read: {result['weights_read']:.1%} of dense ({result['blocks_skipped']:.1%} of block weights skipped)"
    )
    print(f"Multiply-adds per token: {result['multiply_adds']:,} (dense: {result['dense_multiply_adds']:,})")
    print(f"Perplexity: {result['perplexity']:,.2f} on {result['tokens']:,} tokens")
    if result["report"]:
        print(f"Wrote {result['report']}")
