"""Run a command, and print its time and the peak of its anonymous memory. Linux only.

Anonymous memory is what the OS cannot page out without swap. Memory-mapped files do not count.
With --make-model, write a checkpoint with random weights instead, one layer at a time, so it may be larger than RAM.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

SAMPLE_SECONDS = 0.01


def peak_anonymous_bytes(command: list[str]) -> int:
    peak = 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, 1024 * sum(map(int, re.findall(r"(?:RssAnon|RssShmem|VmSwap):\s+(\d+)", status))))
            time.sleep(SAMPLE_SECONDS)
    if process.returncode:
        sys.exit(process.returncode)
    return peak


def make_model(folder: Path, model_type: str, settings: dict[str, object]) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.core_model_loading import revert_weight_conversion

    config = AutoConfig.for_model(model_type, dtype="bfloat16", **settings)
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    shards: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in revert_weight_conversion(model, dict(model.named_parameters())).items():
        layer = re.search(r"\.(\d+)\.", name)
        shards.setdefault(f"model-{layer[1] if layer else 'outer'}.safetensors", {})[name] = tensor
    for file, tensors in shards.items():
        weights = {name: torch.ones(each.shape, dtype=torch.bfloat16) for name, each in tensors.items()}
        save_file(
            {name: each.uniform_(-0.03, 0.03) if each.ndim > 1 else each for name, each in weights.items()},
            folder / file,
        )
    index = {"metadata": {}, "weight_map": {name: file for file, tensors in shards.items() for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--make-model", nargs=3, metavar=("FOLDER", "TYPE", "JSON"), help="JSON has config.json's values"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if args.make_model:
        folder, model_type, settings = args.make_model
        return make_model(Path(folder), model_type, json.loads(settings))
    if not args.command:
        parser.error("Give a command, or --make-model.")
    started = time.monotonic()
    peak = peak_anonymous_bytes(args.command)
    print(f"Peak anonymous memory: {peak / 1e9:.2f} GB, in {time.monotonic() - started:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
