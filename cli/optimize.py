"""relufy optimize"""

from typing import Annotated, Any

from typer import Option

from relufy.cli import options
from relufy.cli.console import kl_rows, print_next_for_export, print_result, print_table, showing_progress
from relufy.counts import size_text

DEFAULT_TOKENS = "6k"


def optimize(
    model: options.Model,
    out: options.Out,
    max_kl: options.MaxKl = None,
    sparsity: Annotated[
        float | None, Option(help="The share of the blocks' weights to skip, such as 0.4, in place of a KL budget.")
    ] = None,
    data: options.Data = None,
    text_column: options.TextColumn = None,
    tokens: options.Tokens = DEFAULT_TOKENS,
    device: options.Device = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Make the fastest export within a KL budget.

    MODEL may be converted or fine-tuned. After an interruption, rerun the same command to resume.
    """
    options.check_targets(sparsity, max_kl)
    text = options.text_options(data, text_column, tokens, None, seed)
    from relufy.recipes.optimize import optimize

    with showing_progress() as progress:
        result = optimize(
            model,
            out,
            max_kl=max_kl,
            sparsity=sparsity,
            text=text,
            compute=options.compute_for(device, dtype, threads),
            overwrite=overwrite,
            progress=progress,
        )
    print_result(result, json, _describe)


def _describe(result: dict[str, Any]) -> None:
    print(f"Wrote {result['out']}: {size_text(result['bytes'])}. Quality is measured against {result['baseline']}.")
    rows = kl_rows(result)
    rows += [("of the checkpoint alone", f"{result['checkpoint_kl']:.4f}")] if result["checkpoint_kl"] else []
    rows += [("KL budget", f"{result['max_kl']:.4f}")] if result["max_kl"] else []
    rows.append(("perplexity ratio", f"{result['ratio']:.3f}x"))
    if answers := result["answers"]:
        shown = f"{answers['right']:.0%}, and {answers['int8_right']:.0%} in int8"
        rows.append((f"right answers, of {answers['questions']}", shown))
    rows.append(("block weights skipped", f"{result['blocks_skipped']:.1%}"))
    rows.append(("weights read per token", size_text(round(result["bytes_per_token"]))))
    print_table((f"{result['held_out_tokens']:,} held-out tokens", ""), rows)
    print_next_for_export(result)
