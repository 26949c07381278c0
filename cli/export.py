"""relufy export"""

from typing import Annotated, Any, Literal

from typer import Option

from relufy.cli import options
from relufy.cli.console import print_next_for_export, print_result, showing_progress
from relufy.counts import parse_count, size_text


def export(
    model: options.Model,
    out: options.Out,
    weights: Annotated[
        options.WeightFormat,
        Option(help="How the matrices are stored. int4 is rounded to suit --data."),
    ] = "bf16",
    format: Annotated[
        Literal["relufy", "powerinfer"], Option(help="powerinfer is fp16, with predictors fitted to --data.")
    ] = "relufy",
    data: options.Data = None,
    text_column: options.TextColumn = None,
    tokens: options.Tokens = "16k",
    seq_len: options.SeqLen = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Write a model in the runtime's memory-mapped format."""
    count = parse_count(tokens)
    if format == "powerinfer":
        from relufy.recipes.export_powerinfer import export_powerinfer as export
    else:
        from relufy.recipes.export import export

    with showing_progress() as progress:
        result = export(
            model,
            out,
            weights=weights,
            data=data or ["self"],
            text_column=text_column,
            tokens=count,
            seq_len=seq_len,
            seed=seed or 0,
            compute=options.compute_for(device, dtype, threads),
            overwrite=overwrite,
            progress=progress,
        )
    print_result(result, json, _describe_powerinfer if format == "powerinfer" else _describe)


def _describe(result: dict[str, Any]) -> None:
    print(f"Wrote {result['out']}: {size_text(result['bytes'])} in {result['weights']}.")
    if result["weights"] != "int4":
        print("`--weights int4` decodes faster, and `relufy optimize` of the original fastest.")
    print_next_for_export(result)


def _describe_powerinfer(result: dict[str, Any]) -> None:
    share = sum(layer["predicted_active"] for layer in result["layers"]) / len(result["layers"])
    print(f"Wrote {result['file']}: {size_text(result['bytes'])}. Its predictors choose {share:.1%} of the neurons.")
