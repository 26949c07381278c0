"""The whole pipeline on a small model, through the commands that a user would type. It needs no dataset."""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

from relufy.cli.console import print_table

PROMPT = "The best way to learn a new language is"


def relufy(*words: object) -> dict[str, Any]:
    command = [str(word) for word in words]
    print(f"\n$ relufy {shlex.join(command)}", file=sys.stderr)
    done = subprocess.run([sys.executable, "-m", "relufy.cli", *command, "--json"], stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--out", type=Path, default=Path("out/demo"))
    parser.add_argument(
        "--activation", help="run convert with this method, such as relu, and export, instead of optimize"
    )
    parser.add_argument("--tokens", "--repair-tokens", default="6k", help="calibration tokens; repair needs far more")
    parser.add_argument("--tune-tokens", help="convert, and fine-tune on this many tokens")
    parser.add_argument("--runs", type=int, default=3, help="timed generations of each model")
    args = parser.parse_args()
    model, export, common = args.out / "converted", args.out / "export", ["--tokens", args.tokens, "--overwrite"]

    if args.activation or args.tune_tokens:
        relufy("convert", args.model, "--out", model, "--activation", args.activation or "threshold", *common)
        if args.tune_tokens:
            tuning = ["--config", "quick", "--data", "self", "--tokens", args.tune_tokens, "--overwrite"]
            relufy("finetune", model, "--out", model := args.out / "tuned", *tuning)
        relufy("export", model, "--out", export, "--overwrite")
        skipped = relufy("measure-sparsity", model, "--tokens", 1024)["blocks_skipped"]
        quality = relufy("evaluate", export, "--baseline", args.model)
    else:
        quality = relufy("optimize", args.model, "--out", export, *common)
        skipped = quality["blocks_skipped"]
    generate = ["--prompt", PROMPT, "--max-new-tokens", 64, "--temperature", 0.7, "--seed", 0, "--ignore-eos"]
    turns = [[relufy("run", each, *generate) for each in (args.model, export)] for _ in range(args.runs)]

    for label, run in zip(("Before", "After"), turns[0], strict=True):
        print(f"\n{label}: {PROMPT}{run['text']}")
    speeds = (median(run["decode_tokens_per_s"] for run in runs) for runs in zip(*turns, strict=True))
    print_table(
        ("", "before", "after"),
        [
            ("blocks' weights read", "100%", f"{1 - skipped:.0%}"),
            ("perplexity", f"{quality['baseline_perplexity']:.1f}", f"{quality['perplexity']:.1f}"),
            ("tokens/s", *(f"{speed:.1f}" for speed in speeds)),
        ],
    )
    print("Perplexity is on held-out samples of the original. For other routes, see docs/how-to/choose-a-route.md.")


if __name__ == "__main__":
    main()
