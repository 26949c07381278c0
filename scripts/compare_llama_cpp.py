"""Time exports in turns with native llama.cpp on their original, and measure the perplexity of each. Linux only.

llama.cpp gets the original because it has neither thresholds nor ReLU for these models. The first run builds it.
"""

import argparse
import json
import math
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
from huggingface_hub import snapshot_download

from relufy import Engine, load_model
from relufy.data.corpus import Corpus
from relufy.evaluation.bytes_read import Bandwidth
from relufy.evaluation.compare import compare
from relufy.evaluation.scorers import through_runtime, through_transformers
from relufy.evaluation.speed import time_batch
from relufy.formats.storage import metadata_of
from relufy.hardware import Compute, use_threads
from relufy.models.fingerprint import fingerprint
from relufy.models.originals import find_original
from relufy.progress import silent

ROOT = Path(__file__).resolve().parent.parent
PEER = ROOT / ".peer"
TOOLS = PEER / "llama.cpp/build/bin"
NEW_TOKENS, PREFILL_TOKENS, WINDOW = 64, 256, 512
# relufy asks for huge pages and llama.cpp does not, so glibc is told to give them to it when it does not map its file.
HUGE_PAGES = ["env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"]
PEER_SETTINGS = ["", "-lm none -fa on", "-lm none -fa off"]
CPU = Compute(torch.device("cpu"), torch.float32)


class Relufy:
    def __init__(self, export: str, dense: bool) -> None:
        self.engine, self.size = Engine.load(export, "cpu", dense=dense), metadata_of(export).weight_bytes

    def warm_up(self, text: list[int], context: int) -> None:
        self.engine.generate(text[:PREFILL_TOKENS], 8, ignore_eos=True)

    def speeds(self, text: list[int], context: int) -> tuple[float, float]:
        """Return the tokens a second, in decoding and in prefill."""
        decoded = time_batch(self.engine, [text[:context]], NEW_TOKENS + 1)
        return decoded.tokens_per_s, PREFILL_TOKENS / time_batch(self.engine, [text[:PREFILL_TOKENS]], 1).ttft_s

    def perplexity(self, windows: Sequence[torch.Tensor]) -> float:
        return compare(through_runtime(self.engine), None, windows, silent)["perplexity"]


class LlamaCpp:
    def __init__(self, original: str, kind: str) -> None:
        self.gguf, self.threads = gguf_of(original, kind), torch.get_num_threads()
        self.size = self.gguf.stat().st_size

    def warm_up(self, text: list[int], context: int) -> None:
        """Find its fastest settings, for decoding and for prefill."""
        tests = f"-p 0 -n {NEW_TOKENS} -d {context}", f"-p {PREFILL_TOKENS} -n 0"
        self.tests = [max((f"{test} {setting}" for setting in PEER_SETTINGS), key=self._speed) for test in tests]

    def speeds(self, text: list[int], context: int) -> tuple[float, float]:
        return self._speed(self.tests[0]), self._speed(self.tests[1])

    def perplexity(self, windows: Sequence[torch.Tensor]) -> float:
        ids = " ".join(map(str, torch.cat(list(windows)).tolist()))
        loss = output_of([TOOLS / "peer_loss", self.gguf, self.threads, WINDOW], ids)
        return math.exp(float(loss) / len(windows) / (WINDOW - 1))

    def _speed(self, options: str) -> float:
        command = [TOOLS / "llama-bench", "-m", self.gguf, *f"-t {self.threads} -r 1 -o json {options}".split()]
        speed = json.loads(output_of([*HUGE_PAGES, *command] if "-lm none" in options else command))[0]["avg_ts"]
        print(f"{self.gguf.name} {options}: {speed:.1f}", file=sys.stderr)
        return speed


def gguf_of(original: str, kind: str) -> Path:
    if not all((TOOLS / tool).exists() for tool in ("peer_loss", "llama-batched-bench")):
        subprocess.run([ROOT / "scripts/build_llama_cpp.sh"], stdout=sys.stderr, check=True)
    gguf = PEER / f"{fingerprint(original)}-{kind}.gguf"
    if not gguf.exists():
        draft = gguf.with_suffix(".partial")
        if kind == "F16":
            wanted = ["*.json", "*.safetensors", "*.txt", "*.model"]
            folder = original if Path(original).is_dir() else snapshot_download(original, allow_patterns=wanted)
            converter = PEER / "llama.cpp/convert_hf_to_gguf.py"
            output_of([sys.executable, converter, folder, "--outtype", "f16", "--outfile", draft])
        else:
            output_of([TOOLS / "llama-quantize", gguf_of(original, "F16"), draft, kind])
        draft.rename(gguf)
    return gguf


def output_of(command: list[Any], stdin: str = "") -> str:
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed: {done.stderr[-2000:]}")
    return done.stdout


@dataclass
class Row:
    name: str
    size: int
    decode: Sequence[float]
    prefill: Sequence[float]
    perplexity: float  # NaN if it was not measured


def table(rows: list[Row], original: float) -> str:
    lines = ["| | MB | Decode, tokens/s | Prefill, tokens/s | Perplexity | Over the original |", "|---" * 6 + "|"]
    for row in rows:
        speeds = (f"{median(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in (row.decode, row.prefill))
        quality = (
            ["", ""] if math.isnan(row.perplexity) else [f"{row.perplexity:.2f}", f"{row.perplexity / original:.3f}x"]
        )
        lines.append("| " + " | ".join([row.name, f"{row.size / 1e6:,.0f}", *speeds, *quality]) + " |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exports", nargs="+", help="of one original")
    parser.add_argument("--dense", nargs="*", default=[], help="exports to time with --dense too")
    parser.add_argument("--peers", nargs="+", default=["F16", "Q8_0", "Q4_0", "Q4_K_M"], help="llama.cpp's formats")
    parser.add_argument("--text", required=True, help="held-out text, for the prompts and the perplexity")
    parser.add_argument("--windows", type=int, default=32, help="of 512 tokens, for the perplexity; 0 leaves it out")
    parser.add_argument("--context", type=int, default=200, help="tokens before those that are timed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    threads, original = use_threads(args.threads), find_original(metadata_of(args.exports[0]).history, args.exports[0])
    length = max(args.context, PREFILL_TOKENS)
    texts = Corpus(metadata_of(original), [args.text], None, length).read(
        "held-out", args.rounds * length, 0, CPU, silent
    )
    contenders: dict[str, Relufy | LlamaCpp] = {
        f"relufy {Path(name).name}": Relufy(name, False) for name in args.exports
    }
    contenders |= {f"relufy {Path(name).name} --dense": Relufy(name, True) for name in args.dense}
    contenders |= {f"llama.cpp {kind}": LlamaCpp(original, kind) for kind in args.peers}
    for contender in contenders.values():
        contender.warm_up(texts[0].tolist(), args.context)
    bandwidth, rates, rounds = Bandwidth(CPU.device), [], []
    for text in texts:
        rounds.append({name: each.speeds(text.tolist(), args.context) for name, each in contenders.items()})
        rates.append(bandwidth.gb_per_s())
        print(f"Round {len(rounds)} of {len(texts)}: {rounds[-1]}", file=sys.stderr)

    windows, reference, rows = [], math.nan, []
    if args.windows:
        windows = Corpus(metadata_of(original), [args.text], None, WINDOW).read(
            "held-out", args.windows * WINDOW, 0, CPU, silent
        )
        reference = compare(through_transformers(load_model(original), CPU), None, windows, silent)["perplexity"]
    for name, contender in contenders.items():
        decode, prefill = zip(*(each[name] for each in rounds), strict=True)
        scored = windows and not name.endswith("--dense")  # that gives the same logits
        rows.append(Row(name, contender.size, decode, prefill, contender.perplexity(windows) if scored else math.nan))
        print(rows[-1], file=sys.stderr)
    print(table(rows, reference))
    print(f"\n{threads} threads, on which a plain sum over memory reads {median(rates):.1f} GB/s.")
    if windows:
        print(f"The original's perplexity in transformers is {reference:.2f}.")


if __name__ == "__main__":
    main()
