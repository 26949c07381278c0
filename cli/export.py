"""relufy export"""

from typing import Annotated, Any, Literal

from typer import Option

from relufy.cli import options
from relufy.cli.console import print_next_for_export, print_result, showing_progress
from relufy.counts import size_text


def export(
    model: options.Model,
    out: options.Out,
    weights: Annotated[
        options.WeightFormat,
        Option(help="The weight format. int4 quantization is calibrated on --data."),
    ] = "bf16",
    format: Annotated[
        Literal["relufy", "powerinfer"],
        Option(help="The file format. powerinfer is fp16, with predictors fitted to --data."),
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
    revision: options.Revision = None,
    json: options.Json = False,
) -> None:
    """Write a model in the runtime's memory-mapped format.

    After an interruption, rerun the same command to resume.
    """
    text = options.text_options(data, text_column, tokens, seq_len, seed)
    if format == "powerinfer":
        from relufy.recipes.export_powerinfer import export_powerinfer as export
    else:
        from relufy.recipes.export import export

    with showing_progress() as progress:
        result = export(
            options.located(model, revision, exports=False),
            out,
            weights=weights,
            text=text,
            compute=options.compute_for(device, dtype, threads),
            overwrite=overwrite,
            progress=progress,
        )
    print_result(result, json, _describe_powerinfer if format == "powerinfer" else _describe)


def _describe(result: dict[str, Any]) -> None:
    print(f"Wrote {result['out']}: {size_text(result['bytes'])} in {result['weights']}.")
    if result["weights"] != "int4":
        print("`--weights int4` decodes faster, and `relufy optimize` makes the fastest export.")
    print_next_for_export(result)


def _describe_powerinfer(result: dict[str, Any]) -> None:
    share = sum(layer["predicted_active"] for layer in result["layers"]) / len(result["layers"])
    print(f"Wrote {result['file']}: {size_text(result['bytes'])}. Its predictors select {share:.1%} of the neurons.")
