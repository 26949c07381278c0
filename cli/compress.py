"""relufy compress"""

from functools import partial
from typing import Annotated, Any

from typer import Option

from relufy.cli import options
from relufy.cli.console import flags_of_run, print_next, print_result, showing_progress
from relufy.counts import size_text

DEFAULTS = {"data": "self", "tokens": "128k", "distill": 1, "match": 10, "train": "blocks"}


def compress(
    model: options.Model,
    out: options.Out,
    bits: Annotated[int, Option(min=2, max=4, help="Bits per weight in the blocks. Embeddings use 8.")] = 3,
    data: options.Data = None,
    text_column: options.TextColumn = None,
    tokens: Annotated[
        str | None, Option(help="The number of training tokens, such as 500k or 30M. Default: 128k.")
    ] = None,
    config: Annotated[str | None, Option(help="A YAML file of finetune's settings.")] = None,
    assignments: options.Assignments = None,
    lr: Annotated[float | None, Option(help="The peak learning rate, relative to a typical weight.")] = None,
    batch_tokens: options.BatchTokens = None,
    seq_len: options.SeqLen = None,
    save_every: options.SaveEvery = None,
    keep: options.Keep = None,
    resume: options.Resume = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    seed: options.Seed = None,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    revision: options.Revision = None,
    json: options.Json = False,
) -> None:
    """Make a 2- to 4-bit export by weight clustering (DKM)."""
    from relufy.training.config import load_settings

    text = {"data": data or None, "text_column": text_column, "tokens": tokens, "seq_len": seq_len, "seed": seed}
    steps = {"lr": lr, "batch_tokens": batch_tokens, "save_every": save_every, "keep": keep}
    settings = load_settings(config, assignments or [], text | steps, DEFAULTS)
    from relufy.recipes.compress import compress

    compute = options.compute_for(device, dtype, threads)
    model = options.located(model, revision, exports=False)
    with showing_progress() as progress:
        result = compress(
            model, out, bits, settings, compute=compute, resume=resume, overwrite=overwrite, progress=progress
        )
    if result:
        flags = flags_of_run(settings, device, threads)
        print_result(result, json, partial(_describe, model, flags))


def _describe(model: str, flags: list[str], result: dict[str, Any]) -> None:
    out = result["out"]
    opening = f"{out} is already done" if result["already_done"] else f"Wrote {out}"
    print(f"{opening}: {size_text(result['bytes'])} at {result['bits']} bits, after {result['tokens']:,} tokens.")
    print_next("evaluate", out, "--baseline", model, *flags)
