"""relufy optimize"""

import os
from typing import Annotated, Any

from typer import Option

from relufy.cli import options
from relufy.cli.console import kl_rows, print_next_for_export, print_result, print_table, showing_progress
from relufy.counts import parse_count, size_text


def optimize(
    model: options.Model,
    out: options.Out,
    max_kl: options.MaxKl = None,
    sparsity: Annotated[
        float | None, Option(help="The share of the blocks' weights to skip, in place of a budget. Like 0.4.")
    ] = None,
    data: options.Data = None,
    text_column: options.TextColumn = None,
    tokens: options.Tokens = "6k",
    device: options.Device = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Make the fastest export within a quality budget. Run it again to go on after a kill."""
    options.check_targets(sparsity, max_kl)
    count = parse_count(tokens)
    # torch then asks Linux for huge pages. Without them, faulting in large tensors takes a third of the time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from relufy.recipes.optimize import optimize

    with showing_progress() as progress:
        result = optimize(
            model,
            out,
            max_kl=max_kl,
            sparsity=sparsity,
            data=data or ["self"],
            text_column=text_column,
            tokens=count,
            seed=seed or 0,
            compute=options.compute_for(device, dtype, threads),
            overwrite=overwrite,
            progress=progress,
        )
    print_result(result, json, _describe)


def _describe(result: dict[str, Any]) -> None:
    print(f"Wrote {result['out']}: {size_text(result['bytes'])}.")
    rows = kl_rows(result)
    rows += [("its budget", f"{result['max_kl']:.4f}")] if result["max_kl"] else []
    rows.append(("perplexity over the original's", f"{result['ratio']:.3f}x"))
    if answers := result["answers"]:
        shown = f"{answers['right']:.0%}, and {answers['int8_right']:.0%} at 8 bits"
        rows.append((f"right answers, of {answers['questions']}", shown))
    rows.append(("blocks' weights skipped", f"{result['blocks_skipped']:.1%}"))
    rows.append(("weights read for a token", size_text(round(result["bytes_per_token"]))))
    print_table((f"{result['held_out_tokens']:,} held-out tokens", ""), rows)
    print_next_for_export(result)
