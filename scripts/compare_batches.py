"""Benchmark an export's batched decoding, interleaved with llama.cpp's on its original model. Linux only.

`compare_llama_cpp.py` gives the quality of the same files.
"""

import argparse
import sys
from pathlib import Path
from statistics import median

from compare_llama_cpp import CPU, read_windows
from llama_cpp import TOOLS, Build, gguf_of

from relufy import Engine
from relufy.evaluation.bytes_read import Bandwidth
from relufy.evaluation.speed import time_batch
from relufy.formats.storage import metadata_of
from relufy.hardware import use_threads
from relufy.models.checkpoint.originals import find_original


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("--text", required=True, help="each sequence continues a different passage of it")
    parser.add_argument("--peer", default="Q4_K_M", help="llama.cpp's format")
    parser.add_argument("--build", type=Path, default=TOOLS, metavar="BIN", help="such as that of ik_llama.cpp")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--context", type=int, default=32, help="the prompt length of each sequence")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    threads, original = use_threads(args.threads), find_original(metadata_of(args.export).history, args.export)
    prompts = [each.tolist() for each in read_windows(original, args.text, args.context, max(args.sizes))]
    gguf, peer = gguf_of(original, args.peer), Build(args.build, args.context, args.new_tokens)
    engine, bandwidth, rates = Engine.load(args.export, "cpu", max_sequences=max(args.sizes)), Bandwidth(CPU.device), []
    peer.tune(gguf, sorted(args.sizes)[len(args.sizes) // 2])
    speeds: dict[int, list[tuple[float, float]]] = {size: [] for size in args.sizes}
    for _ in range(args.rounds):
        for size, found in speeds.items():
            ours = time_batch(engine, prompts[:size], args.new_tokens + 1).tokens_per_s
            found.append((ours, peer.speeds(gguf, size, prefill=False).decode))
            print(f"relufy, {size} sequences: {found[-1][0]:.1f}", file=sys.stderr)
        rates.append(bandwidth.gb_per_s())
    print(f"| Sequences | relufy, tokens/s | The peer's {args.peer}, tokens/s | Ratio |\n|---|---|---|---|")
    for size, found in speeds.items():
        cells = [f"{median(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in zip(*found, strict=True)]
        print(f"| {size} | {' | '.join(cells)} | {median(ours / theirs for ours, theirs in found):.2f}x |")
    print(f"\n{threads} threads, with a measured memory bandwidth of {median(rates):.1f} GB/s.")
    print(f"The peer's setting is '{peer.settings[0]}'.")


if __name__ == "__main__":
    main()
