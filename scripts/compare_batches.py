"""Time an export's batches in turns with llama.cpp's batched benchmark on its original. Linux only.

`compare_llama_cpp.py` gives the quality of the same files.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from statistics import median

from compare_llama_cpp import CPU, HUGE_PAGES, PEER_SETTINGS, TOOLS, gguf_of, output_of

from relufy import Engine
from relufy.data.corpus import Corpus
from relufy.evaluation.bytes_read import Bandwidth
from relufy.evaluation.speed import time_batch
from relufy.formats.storage import metadata_of
from relufy.hardware import use_threads
from relufy.models.originals import find_original
from relufy.progress import silent


def peer_speed(gguf: Path, threads: int, context: int, new_tokens: int, size: int, setting: str) -> float:
    room = size * (context + new_tokens + -(context + new_tokens) % 256)
    options = f"-t {threads} -c {room} -npp {context} -ntg {new_tokens} -npl {size} --output-format jsonl {setting}"
    command = [TOOLS / "llama-batched-bench", "-m", gguf, *options.split()]
    shown = output_of([*HUGE_PAGES, *command] if "-lm none" in setting else command)
    speed = json.loads(next(line for line in shown.splitlines() if line.startswith("{")))["speed_tg"]
    print(f"{gguf.name}, {size} sequences, {setting}: {speed:.1f}", file=sys.stderr)
    return speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("--text", required=True, help="each sequence continues another stretch of it")
    parser.add_argument("--peer", default="Q4_0", help="llama.cpp's format")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--context", type=int, default=32, help="each sequence's tokens before those that are timed")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    threads, original = use_threads(args.threads), find_original(metadata_of(args.export).history, args.export)
    corpus = Corpus(metadata_of(original), [args.text], None, args.context)
    prompts = [each.tolist() for each in corpus.read("held-out", max(args.sizes) * args.context, 0, CPU, silent)]
    peer = partial(peer_speed, gguf_of(original, args.peer), threads, args.context, args.new_tokens)
    engine, bandwidth, rates = Engine.load(args.export, "cpu", max_sequences=max(args.sizes)), Bandwidth(CPU.device), []
    setting = max(PEER_SETTINGS, key=partial(peer, sorted(args.sizes)[len(args.sizes) // 2]))
    speeds: dict[int, list[tuple[float, float]]] = {size: [] for size in args.sizes}
    for _ in range(args.rounds):
        for size, found in speeds.items():
            found.append((time_batch(engine, prompts[:size], args.new_tokens + 1).tokens_per_s, peer(size, setting)))
            print(f"relufy, {size} sequences: {found[-1][0]:.1f}", file=sys.stderr)
        rates.append(bandwidth.gb_per_s())
    print(f"| Sequences | relufy, tokens/s | llama.cpp {args.peer}, tokens/s | Ratio |\n|---|---|---|---|")
    for size, found in speeds.items():
        cells = [f"{median(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in zip(*found, strict=True)]
        print(f"| {size} | {' | '.join(cells)} | {median(ours / theirs for ours, theirs in found):.2f}x |")
    print(f"\n{threads} threads, on which a plain sum over memory reads {median(rates):.1f} GB/s. Peer: {setting}")


if __name__ == "__main__":
    main()
