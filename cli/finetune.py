"""relufy finetune"""

from functools import partial
from typing import Annotated, Any

from typer import Option

from relufy.cli import options
from relufy.cli.console import flags_of_run, print_next_for_checkpoint, print_result, showing_progress
from relufy.counts import size_text


def finetune(
    model: options.Model,
    out: options.Out,
    revision: options.Revision = None,
    data: options.Data = None,
    text_column: options.TextColumn = None,
    tokens: Annotated[
        str | None,
        Option(help="The number of training tokens, such as 500k or 30B. Default: 1M, unless epochs is set."),
    ] = None,
    config: Annotated[str | None, Option(help="A YAML file, or quick, paper-stage1 or paper-stage2.")] = None,
    assignments: options.Assignments = None,
    lr: Annotated[
        float | None, Option(help="The peak learning rate. Default: derived from the weights' magnitude.")
    ] = None,
    batch_tokens: options.BatchTokens = None,
    seq_len: options.SeqLen = None,
    lora: Annotated[bool | None, Option(help="Train LoRA adapters, and merge them when saving.")] = None,
    save_every: options.SaveEvery = None,
    keep: options.Keep = None,
    resume: options.Resume = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate the time, memory and disk space needed.")] = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    seed: options.Seed = None,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Recover quality by fine-tuning on text."""
    from relufy.training.config import load_settings

    given = {
        "data": data or None,
        "text_column": text_column,
        "tokens": tokens,
        "lr": lr,
        "batch_tokens": batch_tokens,
        "seq_len": seq_len,
        "lora": lora,
        "save_every": save_every,
        "keep": keep,
        "seed": seed,
    }
    settings = load_settings(config, assignments or [], given)
    from relufy.recipes import finetune as recipe

    compute = options.compute_for(device, dtype, threads)
    result: dict[str, Any] | None
    model = options.located(model, revision, exports=False, weights=not dry_run)
    with showing_progress() as progress:
        if dry_run:
            result = recipe.dry_run(model, out, settings, compute, progress)
        else:
            result = recipe.finetune(
                model, out, settings, compute=compute, resume=resume, overwrite=overwrite, progress=progress
            )
    if result is not None:
        flags = flags_of_run(settings, device, threads)
        print_result(result, json, _describe_estimate if dry_run else partial(_describe, flags))


def _describe_estimate(result: dict[str, Any]) -> None:
    print(f"{result['steps']:,} steps of {result['batch_tokens']:,} tokens.")
    print(f"Micro-batch: up to {result['micro_batch_tokens']:,} tokens.")
    print(f"Training {result['trainable_parameters']:,} of {result['parameters']:,} parameters.")
    print(f"Estimated time: roughly {_duration_text(result['seconds'])}, plus loading, validation and saving.")
    print(f"Estimated memory: {size_text(result['memory_bytes'])} per process, plus library overhead.")
    print(f"Estimated disk space: {size_text(result['disk_bytes'])}.")
    print("To reduce memory: --lora, --set gradient_checkpointing=true, --set micro_batch_tokens=512.")


def _duration_text(seconds: float) -> str:
    for unit, length in ("days", 86_400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.1f} seconds"


def _describe(flags: list[str], result: dict[str, Any]) -> None:
    out = result["out"]
    opening = f"{out} is already done" if result["already_done"] else f"Wrote {out}"
    print(f"{opening}: {result['tokens']:,} tokens in {result['steps']:,} steps, final loss {result['loss']:.3f}.")
    if result["tokens_per_s"]:
        from relufy.training.loop import describe_speed

        print(f"Median speed: {describe_speed(result)}.")
    if result["held_out"]:
        from relufy.models.checkpoint.card import describe_held_out

        print(describe_held_out(result["held_out"]))
    print_next_for_checkpoint(result, flags)
