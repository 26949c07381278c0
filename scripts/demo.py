"""ReLU-fy, fine-tune, measure and run a small model, with the commands that a user would type. It needs no dataset."""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

PROMPT = "The best way to learn a new language is"


def show(*words: object, stdout: int | None = None) -> bytes:
    """Print a command, and run it. Its output is returned only if `stdout` is a pipe."""
    command = [str(word) for word in words]
    print(f"\n$ relufy {shlex.join(command)}", file=sys.stderr)
    done = subprocess.run([sys.executable, "-m", "relufy.cli", *command], stdout=stdout)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def relufy(*words: object) -> dict[str, Any]:
    return json.loads(show(*words, "--json", stdout=subprocess.PIPE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--out", type=Path, default=Path("out/demo"))
    parser.add_argument("--activation", default="relu", help="as for `relufy convert`")
    parser.add_argument("--tokens", "--repair-tokens", default="8k", help="calibration tokens")
    parser.add_argument("--tune-tokens", default="8k", help="fine-tuning tokens")
    parser.add_argument("--optimize", action="store_true", help="run optimize in place of convert and finetune")
    args = parser.parse_args()
    converted, result = args.out / "converted", args.out / ("export" if args.optimize else "tuned")

    calibration = ["--tokens", args.tokens, "--overwrite"]
    if args.optimize:
        show("optimize", args.model, "--out", result, *calibration)
    else:
        show("convert", args.model, "--out", converted, "--activation", args.activation, *calibration)
        tuning = ["--config", "quick", "--data", "self", "--tokens", args.tune_tokens, "--overwrite"]
        show("finetune", converted, "--out", result, *tuning)
    show("measure-sparsity", result, "--tokens", "2k")
    show("run", result, "--prompt", PROMPT, "--max-new-tokens", 48, "--temperature", 0.7, "--seed", 0)


if __name__ == "__main__":
    main()
