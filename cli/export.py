"""relufy export"""

import shlex
from typing import Annotated, Literal

from typer import Option

from relufy.cli import options
from relufy.cli.console import print_json, showing_progress
from relufy.counts import parse_count, size_text


def export(
    model: options.Model,
    out: options.Out,
    weights: Annotated[
        Literal["bf16", "fp16", "int8", "int4"],
        Option(help="How the matrices are stored. int4 is rounded to suit --data."),
    ] = "bf16",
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
    """Lay a model out for the runtime, which then maps it without copying."""
    count = parse_count(tokens)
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
    if json:
        print_json(result)
    else:
        print(f"Wrote {out}: {size_text(result['bytes'])} in {weights}.")
        print("Next:", shlex.join(["relufy", "run", str(out), "--prompt", "Once upon a time"]))
