"""relufy train-predictors"""

from functools import partial
from typing import Annotated, Any

from typer import Option

from relufy.cli import options
from relufy.cli.console import as_flags, beside, print_next, print_result, print_table, showing_progress
from relufy.counts import size_text
from relufy.errors import UserError

RECALL = 0.9995  # docs/benchmarks.md shows the cost of other values.


def train_predictors(
    model: options.Model,
    out: options.Out,
    recall: Annotated[
        float, Option(help="The fraction of the neurons' squared output to keep in each layer.")
    ] = RECALL,
    weights: Annotated[
        options.WeightFormat,
        Option(help="The weight format of the later export, which decides where predictors pay off."),
    ] = "bf16",
    heads: Annotated[bool, Option("--heads", help="Predict attention heads too.")] = False,
    look_ahead: Annotated[
        bool, Option("--look-ahead", help="Predict neurons before attention, so that a GPU overlaps the two.")
    ] = False,
    data: options.Data = None,
    text_column: options.TextColumn = None,
    tokens: options.Tokens = "32k",
    seq_len: options.SeqLen = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    revision: options.Revision = None,
    json: options.Json = False,
) -> None:
    """Train predictors of a ReLU model's active neurons.

    After an interruption, rerun the same command to resume.
    """
    if not 0 < recall < 1:
        raise UserError(f"--recall is {recall}. Give a fraction between 0 and 1, such as {RECALL}.")
    text = options.text_options(data, text_column, tokens, seq_len, seed)
    from relufy.recipes.train_predictors import train_predictors

    with showing_progress() as progress:
        result = train_predictors(
            options.located(model, revision, exports=False),
            out,
            recall=recall,
            weights=weights,
            heads=heads,
            look_ahead=look_ahead,
            text=text,
            compute=options.compute_for(device, dtype, threads),
            overwrite=overwrite,
            progress=progress,
        )
    flags = as_flags(data=data, text_column=text_column, seq_len=seq_len, device=device, threads=threads)
    print_result(result, json, partial(_describe, heads, weights, flags))


def _describe(heads: bool, weights: str, flags: list[str], result: dict[str, Any]) -> None:
    out = result["out"]
    header = "layer", "predictor", "size", "recall", "predicted"
    rows = [(str(index), *_cells(each), f"{each['active']:.1%}") for index, each in enumerate(result["layers"])]
    print_table((*header, "neurons that fire"), rows)
    if heads:
        rows = [(str(index), *_cells(each["heads"])) for index, each in enumerate(result["layers"])]
        print_table(("layer's heads", *header[1:]), rows)
    print(f"Wrote {out}, with {size_text(result['size'])} of predictors. A layer has none if it would not pay off.")
    print_next("export", out, "--out", beside(out, "-export"), "--weights", weights, *flags * (weights == "int4"))


def _cells(found: dict[str, Any]) -> tuple[str, ...]:
    form = {None: "none", 0: "full rank"}.get(found["rank"], f"rank {found['rank']}")
    return form, size_text(found["size"]), f"{found['recall']:.2%}", f"{found['predicted_active']:.1%}"
