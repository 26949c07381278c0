"""relufy bench"""

from pathlib import Path
from typing import Annotated

from typer import Option

from relufy.cli import options
from relufy.cli.console import print_json, print_table, showing_progress
from relufy.cli.run import read_prompt
from relufy.counts import size_text
from relufy.engine.options import RuntimeOptions


@options.with_runtime_options
def bench(
    model: options.Runnable,
    baseline: Annotated[
        str | None, Option(metavar="MODEL", help="Another model to benchmark, such as the original.")
    ] = None,
    prompt: Annotated[str | None, Option(help="The text to continue. Default: the start of a story.")] = None,
    prompt_file: Annotated[Path | None, Option(help="A text file with the prompt.")] = None,
    prompt_tokens: Annotated[
        int | None, Option(min=1, help="Truncate or repeat the prompt to this many tokens.")
    ] = None,
    max_new_tokens: Annotated[int, Option(min=2, help="The number of tokens to generate.")] = 64,
    batch: Annotated[int, Option(min=1, max=1024, help="The batch size. Throughput is summed over the batch.")] = 1,
    rounds: Annotated[int, Option(min=1, help="Timed runs of each variant, after one warm-up run.")] = 5,
    *,
    runtime: RuntimeOptions,
    revision: options.Revision = None,
    json: options.Json = False,
) -> None:
    """Time a request, with sparse and with dense decoding."""
    text = None if prompt is None and prompt_file is None else read_prompt(prompt, prompt_file)
    from relufy.recipes.bench import bench

    with showing_progress() as progress:
        result = bench(
            options.located(model, revision),
            baseline=baseline,
            prompt=text,
            prompt_tokens=prompt_tokens,
            new_tokens=max_new_tokens,
            rounds=rounds,
            batch=batch,
            options=runtime,
            progress=progress,
        )
    if json:
        print_json(result)
        return
    rows = [
        (
            name,
            "{:.1f} ({:.1f} to {:.1f})".format(found["decode_tokens_per_s"], *found["decode_range"]),
            "{:.2f}x ({:.2f} to {:.2f})".format(found["sparse_speedup"], *found["sparse_speedup_range"]),
            f"{found['gb_per_s']:.1f}",
            f"{found['ttft_s']:.2f} s",
            f"{found['request_s']:.2f} s",
            size_text(found["peak_memory_bytes"]),
        )
        for name, found in result["variants"].items()
    ]
    columns = "tokens/s", "sparse speedup", "GB/s", "TTFT", "request", "peak memory"
    print_table((f"{result['backend']} backend", *columns), rows)
    print(f"Measured memory bandwidth: {result['bandwidth_gb_per_s']:.1f} GB/s. `relufy evaluate` measures quality.")
