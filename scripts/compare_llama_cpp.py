"""Time exports in turns with native llama.cpp on a whole request, and measure the quality of the same files.

llama.cpp gets the original, since it has no thresholds, and an importance matrix. Qualities are kept in .peer.
"""

import argparse
import csv
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import llama_cpp
import torch
from gguf import GGUFReader
from llama_cpp import PEER, TOOLS, Build, Speeds, gguf_of
from servers import with_range

from relufy import Engine
from relufy.calibration.pipeline.step_cache import StepCache
from relufy.calibration.pipeline.sweeps import Pipeline, text_key
from relufy.data.corpus import Corpus
from relufy.data.questions import TEST
from relufy.evaluation.answers import OF_A_KIND, AnswerTest, Generate, chance_of_losing, in_order, through_engine
from relufy.evaluation.bytes_read import Bandwidth, bytes_per_token
from relufy.evaluation.compare import compare
from relufy.evaluation.scorers import Scorer, through_runtime
from relufy.evaluation.speed import time_batch
from relufy.formats.manifest import Manifest
from relufy.formats.storage import metadata_of
from relufy.hardware import Compute, use_threads
from relufy.kernels.cpu import isa
from relufy.models.checkpoint.fingerprint import digest, fingerprint
from relufy.models.checkpoint.loading import open_blocks
from relufy.models.checkpoint.location import MANIFEST
from relufy.models.checkpoint.originals import find_original
from relufy.models.cost import cache_bytes
from relufy.models.tokenizer.loading import load_tokenizer
from relufy.progress import silent

WINDOW, KEPT_WINDOWS, COUNTED_TOKENS = 512, 8, 32
CPU = Compute(torch.device("cpu"), torch.float32)


@dataclass
class Row:
    runtime: str
    name: str
    file: Path  # an export's folder, or a GGUF
    time: Callable[[list[int]], Speeds]
    bytes_per_token: float  # of weights and the KV cache
    options: dict[str, Any] = field(default_factory=dict)  # For `Engine.load`.
    rounds: list[Speeds] = field(default_factory=list)
    quality: list[dict[str, float]] = field(default_factory=list)  # for each text
    marks: list[bool] = field(default_factory=list)

    @property
    def kl(self) -> float:
        return self.quality[0]["kl"]

    @property
    def decode(self) -> float:
        return median(each.decode for each in self.rounds)


class Judge:
    """Measures a file's quality, once."""

    def __init__(self, original: str, manifest: Manifest, readers: dict[Path, Path]) -> None:
        """`readers` has the build for each file that llama.cpp cannot read."""
        self._original, self._manifest, self._readers = original, manifest, readers
        (folder := PEER / f"{fingerprint(original)}-quality").mkdir(exist_ok=True)
        self._pipeline = Pipeline(open_blocks(original), CPU, StepCache(folder), silent)

    def quality(self, row: Row, windows: list[torch.Tensor]) -> dict[str, float]:
        """Return the KL and the ratio of perplexities. They are kept in parts, so a longer run adds to them."""
        parts = [windows[first : first + KEPT_WINDOWS] for first in range(0, len(windows), KEPT_WINDOWS)]
        found, sizes = [self._quality(row, part) for part in parts], [len(part) for part in parts]
        ratio = math.exp(fmean([math.log(each["ratio"]) for each in found], sizes))
        return {"kl": fmean([each["kl"] for each in found], sizes), "ratio": ratio}

    def _quality(self, row: Row, windows: list[torch.Tensor]) -> dict[str, float]:
        def compute() -> dict[str, float]:
            original = self._pipeline.head().scorer(windows, self._pipeline.forward("original", windows).outputs())
            with self._opened(row) as (scorer, _):
                return compare(scorer, original, windows, silent)

        return dict(self._pipeline.cache.get(f"quality-{text_key(windows)}-{self._name(row)}", compute))

    def marks(self, row: Row, of_a_kind: int) -> list[bool]:
        def compute() -> dict[str, list[bool]]:
            test = AnswerTest(load_tokenizer(self._original), of_a_kind, TEST, 0)
            with self._opened(row) as (_, generate):
                return {"right": in_order(test.marks(generate, silent))}

        return self._pipeline.cache.get(f"right-{of_a_kind}-{self._name(row)}", compute)["right"]

    def _name(self, row: Row) -> str:
        return digest(Manifest.read(row.file / MANIFEST).checksums, row.options) if row.file.is_dir() else row.file.stem

    @contextmanager
    def _opened(self, row: Row) -> Iterator[tuple[Scorer, Generate]]:
        if (file := row.file).is_dir():
            engine = Engine.load(file, "cpu", **row.options)
            yield through_runtime(engine), through_engine(engine)
        else:
            manifest, tools = self._manifest, self._readers.get(file, TOOLS)
            with closing(llama_cpp.Model(file, manifest.config.vocab, manifest.stop_ids, tools)) as model:
                yield model, model.generate


def read_windows(original: str, text: str, length: int, count: int) -> list[torch.Tensor]:
    return Corpus(metadata_of(original), [text], None, length).read("held-out", count * length, 0, CPU, silent)


def variants(folder: Path, args: argparse.Namespace) -> list[dict[str, Any]]:
    """Return the options of each of an export's rows. The first are the defaults."""
    levels = Manifest.read(folder / MANIFEST).levels[1:] if args.levels else []
    return [{}, *({"max_kl": each.kl} for each in levels), *[{"kv_cache": args.kv_cache}] * bool(args.kv_cache)]


def row_of_export(folder: Path, prompt: list[int], new_tokens: int, options: dict[str, Any]) -> Row:
    engine = Engine.load(folder, "cpu", **options)

    def time(prompt: list[int]) -> Speeds:
        timing = time_batch(engine, [prompt], new_tokens + 1)
        return Speeds(timing.tokens_per_s, len(prompt) / timing.ttft_s)

    decoded = min(new_tokens, COUNTED_TOKENS)  # Generating them is the warm-up too.
    read = bytes_per_token(engine.model, engine.options, time_batch(engine, [prompt], decoded + 1).texts, decoded)
    flags = (f" --max-kl {value:.3f}" if key == "max_kl" else f" --kv-cache {value}" for key, value in options.items())
    return Row("relufy", folder.name + "".join(flags), folder, time, read, options)


def equal_peers(row: Row, peers: list[Row]) -> list[Row]:
    """Return those whose KL is no higher than the row's, or if there is none, every build's row of the best file."""
    limit = max(row.kl, min(each.kl for each in peers))
    return [each for each in peers if each.kl <= limit]


def equal_peer(row: Row, peers: list[Row]) -> Row:
    return max(equal_peers(row, peers), key=lambda each: each.decode)


def print_table(rows: list[Row], texts: list[str]) -> None:
    header = ["", *(f"KL, {Path(text).stem}" for text in texts), "Perplexity", "Right answers", "Decode, tokens/s"]
    print(
        "|", " | ".join([*header, "Prefill, tokens/s", "MB a token", "GB/s"]), "|\n" + "|---" * (len(header) + 3) + "|"
    )
    for row in rows:
        cells = [f"{row.runtime} {row.name}", *(f"{each['kl']:.3f}" for each in row.quality)]
        cells += [f"{row.quality[0]['ratio']:.3f}x", f"{sum(row.marks)} of {len(row.marks)}" if row.marks else ""]
        cells += [f"{median(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in zip(*row.rounds, strict=True)]
        print(
            "|",
            " | ".join([*cells, f"{row.bytes_per_token / 1e6:,.0f}", f"{row.bytes_per_token * row.decode / 1e9:.1f}"]),
            "|",
        )


def print_gain(row: Row, peer: Row) -> None:
    gain = median(ours.decode / theirs.decode for ours, theirs in zip(row.rounds, peer.rounds, strict=True))
    prefill = median(ours.prefill / theirs.prefill for ours, theirs in zip(row.rounds, peer.rounds, strict=True))
    print(
        f"{row.name} decodes {gain:.2f}x and prefills {prefill:.2f}x as fast as {peer.runtime} {peer.name}, "
        f"at KL {row.kl:.3f} and {peer.kl:.3f}."
    )
    if row.marks and peer.marks:
        print(f"The sign test's p-value for the answers is {chance_of_losing(row.marks, peer.marks):.2f}.")


def print_whole_requests(ours: list[Row], peers: list[Row], prompt_tokens: int, new_tokens: int) -> None:
    def seconds(row: Row) -> list[float]:
        return [each.seconds(prompt_tokens, new_tokens) for each in row.rounds]

    for row in (*ours, *peers):
        print(f"{row.runtime} {row.name} finishes a request in {with_range(seconds(row))} s.")
    for row in ours:
        peer = min(equal_peers(row, peers), key=lambda each: median(seconds(each)))
        gain = with_range([theirs / own for own, theirs in zip(seconds(row), seconds(peer), strict=True)], 2)
        print(f"{row.name} is {gain} times as fast as {peer.runtime} {peer.name}, the first to finish at its quality.")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exports", nargs="+", type=Path, help="of one original")
    parser.add_argument(
        "--peers", nargs="*", default=["Q4_0", "Q4_K_M", "IQ4_XS", "Q3_K_M"], help="llama.cpp's formats"
    )
    parser.add_argument("--build", nargs=2, action="append", default=[], metavar=("NAME", "BIN"), help="to time too")
    parser.add_argument(
        "--own-formats", nargs="+", default=[], help="formats of the last --build alone, whose BIN needs peer_logits"
    )
    parser.add_argument(
        "--separately", action="store_true", help="peers get their best setting for each of prefill and decode"
    )
    parser.add_argument("--levels", action="store_true", help="also time each export's other quality levels")
    parser.add_argument("--text", nargs="+", required=True, help="held-out; the first gives the prompts and the gains")
    parser.add_argument("--windows", type=int, nargs="+", default=[32], help="of 512 tokens, for each text's KL")
    parser.add_argument(
        "--answers", type=int, default=OF_A_KIND, help="of each kind, for the first export and its peer"
    )
    parser.add_argument("--context", type=int, default=1000, help="tokens of the prompt")
    parser.add_argument("--new-tokens", type=int, default=200)
    parser.add_argument("--kv-cache", choices=["int8"], help="also time each export with this")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--csv", type=Path, help="add the rows to this file, for plot_speed.py")
    return parser.parse_args()


def bytes_of(file: Path, active_share: float) -> int:
    """Return the file's size, without the experts that a token is not routed to."""
    experts = sum(each.n_bytes for each in GGUFReader(file).tensors if "_exps" in each.name) if active_share < 1 else 0
    return file.stat().st_size - round(experts * (1 - active_share))


def rows_of_build(
    runtime: str, tools: Path, ggufs: dict[str, Path], manifest: Manifest, args: argparse.Namespace
) -> list[Row]:
    """The best setting depends on the format, so each file is tuned."""
    rows = []
    for kind, file in ggufs.items():
        (build := Build(tools, args.context, args.new_tokens)).tune(file, 1, not args.separately)
        print(f"{runtime} {kind} decodes with '{build.settings[0]}', and prefills with '{build.settings[1]}'.")
        dtype = torch.int8 if "q8_0" in build.settings[0] else torch.float16
        cached = cache_bytes(manifest.config, dtype, args.context + args.new_tokens // 2, True)
        size = bytes_of(file, min(mlp.active_share("down") for mlp in manifest.config.mlps))
        rows.append(Row(runtime, kind, file, partial(lambda b, f, _: b.speeds(f), build, file), size + cached))
    return rows


def main() -> None:
    args = parse()
    threads, manifest = use_threads(args.threads), Manifest.read(args.exports[0] / MANIFEST)
    original = find_original(manifest.history, str(args.exports[0]))
    builds = {runtime: Path(tools).resolve() for runtime, tools in (("llama.cpp", TOOLS), *args.build)}
    ggufs, last = {kind: gguf_of(original, kind) for kind in args.peers}, list(builds.values())[-1]
    own = {kind: gguf_of(original, kind, last) for kind in args.own_formats}
    judge = Judge(original, manifest, dict.fromkeys(own.values(), last))
    prompts = [each.tolist() for each in read_windows(original, args.text[0], args.context, args.rounds)]
    ours = [
        row_of_export(each, prompts[0], args.new_tokens, options)
        for each in args.exports
        for options in variants(each, args)
    ]
    peers = {
        runtime: rows_of_build(runtime, tools, ggufs | (own if tools == last else {}), manifest, args)
        for runtime, tools in builds.items()
        if ggufs or tools == last
    }
    rows, bandwidth, rates = [*ours, *(row for each in peers.values() for row in each)], Bandwidth(CPU.device), []
    for prompt in prompts:
        for row in rows:
            row.rounds.append(row.time(prompt))
        rates.append(bandwidth.gb_per_s())
        print(f"Round {len(rates)}:", *(f"{row.rounds[-1].decode:.1f}" for row in rows), file=sys.stderr)
    for text, count in zip(args.text, args.windows + args.windows[-1:] * len(args.text), strict=False):
        windows = read_windows(original, text, WINDOW, count)
        for row in rows:
            row.quality.append(judge.quality(row, windows))
            print(f"{row.runtime} {row.name}, {text}: {row.quality[-1]}", file=sys.stderr)
    for row in (ours[0], equal_peer(ours[0], next(iter(peers.values())))) if args.answers else ():
        row.marks = judge.marks(row, args.answers)

    print_table(rows, args.text)
    print(f"{threads} threads with {isa.available()[0].name}, on which a plain sum reads {median(rates):.1f} GB/s.")
    for row in ours:
        for each in peers.values():
            print_gain(row, equal_peer(row, each))
    if not args.separately:
        print_whole_requests(ours, rows[len(ours) :], args.context, args.new_tokens)
    if args.csv:
        with args.csv.open("a", newline="") as file:
            for row in rows:
                seconds = [each.seconds(args.context, args.new_tokens) for each in row.rounds]
                values = (
                    Path(original).name,
                    row.runtime,
                    row.name,
                    f"{row.kl:.4f}",
                    *(f"{pick(seconds):.2f}" for pick in (median, min, max)),
                )
                csv.writer(file, lineterminator="\n").writerow(values)


if __name__ == "__main__":
    main()
