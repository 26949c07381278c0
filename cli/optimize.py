"""relufy optimize"""

from typing import Annotated, Any

from typer import Option

from relufy.cli import options
from relufy.cli.console import kl_rows, print_next_for_export, print_result, print_table, showing_progress
from relufy.counts import parse_size, size_text
from relufy.errors import UserError

DEFAULT_TOKENS = "3k"


def optimize(
    model: options.Model,
    out: options.Out,
    max_kl: Annotated[
        float | None,
        Option(help=f"{options.MAX_KL_HELP} Default: just under llama.cpp's Q4_K_M in each domain, up to 0.1."),
    ] = None,
    max_size: Annotated[
        str | None,
        Option(
            help="The export's maximum size, such as 900MB. Default: about 1.25 times Q4_K_M's, or none with --max-kl."
        ),
    ] = None,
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
    revision: options.Revision = None,
    json: options.Json = False,
) -> None:
    """Make the fastest export within a KL budget.

    MODEL may be converted or fine-tuned. After an interruption, rerun the same command to resume.
    """
    options.check_targets(sparsity, max_kl)
    text = options.text_options(data, text_column, tokens, None, seed)
    if (size := None if max_size is None else parse_size(max_size)) == 0:
        raise UserError(f"--max-size is {max_size}. Give a positive size, such as 900MB.")
    from relufy.recipes.optimize import optimize

    with showing_progress() as progress:
        result = optimize(
            options.located(model, revision, exports=False),
            out,
            max_kl=max_kl,
            sparsity=sparsity,
            max_size=size,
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
    if loops := result["loops"]:
        rows.append(
            (f"repetition loops, of {loops['prompts']}", f"{loops['count']}, and {loops['int8_count']} in int8")
        )
    rows.append(("block weights skipped", f"{result['blocks_skipped']:.1%}"))
    rows.append(("weights read per token", size_text(round(result["bytes_per_token"]))))
    print_table((f"{result['held_out_tokens']:,} held-out tokens", ""), rows)
    levels = [
        (f"{each['kl']:.4f}", size_text(round(each["bytes_per_token"])), "default" * (each["kl"] == result["kl"]))
        for each in result["levels"]
    ]
    print_table(("KL of each level", "read per token", ""), levels)
    print("`--max-kl` on run, serve, bench and evaluate picks a level.")
    print_next_for_export(result)
