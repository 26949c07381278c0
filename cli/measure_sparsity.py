"""relufy measure-sparsity"""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from relufy.cli import options
from relufy.cli.console import print_result, print_table, showing_progress
from relufy.counts import parse_count


def measure_sparsity(
    model: options.Model,
    data: options.Data = None,
    text_column: options.TextColumn = None,
    tokens: options.Tokens = "4096",
    seq_len: options.SeqLen = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page with charts.")] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Measure activation sparsity and the reads it saves."""
    count = parse_count(tokens)
    from relufy.recipes.measure import measure_sparsity

    with showing_progress() as progress:
        result = measure_sparsity(
            model,
            data=data or ["self"],
            text_column=text_column,
            tokens=count,
            seq_len=seq_len,
            seed=seed or 0,
            compute=options.compute_for(device, dtype, threads),
            report=report,
            progress=progress,
        )
    print_result(result, json, _describe)


def _describe(result: dict[str, Any]) -> None:
    rows = [*enumerate(result["layers"]), ("all", result["sparsity"])]
    print_table(
        ("zeros in layer", *result["sparsity"]),
        ((str(layer), *(f"{share:.1%}" for share in map(sites.get, result["sparsity"]))) for layer, sites in rows),
    )
    unused = ", ".join(f"{span}: {share:.1%}" for span, share in result["aggregated_sparsity"].items())
    print(f"Neurons unused over a window of tokens: {unused}")
    print(
        f"Weights read: {result['weights_read']:.1%} of dense ({result['blocks_skipped']:.1%} of the blocks' skipped)"
    )
    print(f"Multiply-adds per token: {result['multiply_adds']:,} (dense: {result['dense_multiply_adds']:,})")
    print(f"Perplexity: {result['perplexity']:,.2f} on {result['tokens']:,} tokens")
    if result["report"]:
        print(f"Wrote {result['report']}")
