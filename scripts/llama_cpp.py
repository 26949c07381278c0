"""llama.cpp as the peer: its files, its logits and its speed. The first use builds it in .peer. Linux only."""

import os
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download

from relufy.cli.optimize import DEFAULT_TOKENS
from relufy.counts import parse_count
from relufy.data.domain_text import WINDOW, sample_by_domain, tokens_of_text, with_questions
from relufy.evaluation.loss import CHUNK_TOKENS
from relufy.hardware import Compute
from relufy.models.checkpoint.fingerprint import fingerprint
from relufy.models.tokenizer.loading import load_tokenizer
from relufy.progress import silent

ROOT = Path(__file__).resolve().parent.parent
PEER = ROOT / ".peer"
TOOLS = PEER / "llama.cpp/build/bin"
# relufy asks for huge pages and llama.cpp does not, so glibc is told to give them to it.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
SETTINGS = "", "-lm none -fa on", "-lm none -fa off"
IK_SETTINGS = tuple(f"--no-mmap {repack}-fa {flash}" for repack in ("-rtr ", "") for flash in ("on", "off"))
INT8_CACHE = "-ctk q8_0 -ctv q8_0"
TUNING_TOKENS = 48


def run(*command: Any) -> str:
    """Return all that the command prints."""
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=PEER, env=os.environ | HUGE_PAGES
    )
    if done.returncode:
        sys.exit(f"{command[0]} failed: {done.stdout[-2000:].decode(errors='replace')}")
    return done.stdout.decode(errors="replace")


def gguf_of(original: str, kind: str, tools: Path = TOOLS) -> Path:
    """Return the model in that format, made with an importance matrix from the text that `optimize` calibrates on."""
    if not (TOOLS / "peer_logits").exists():
        subprocess.run([ROOT / "scripts/build_llama_cpp.sh"], stdout=sys.stderr, check=True)
    file = PEER / f"{fingerprint(original)}-{kind}.{'dat' if kind == 'imatrix' else 'gguf'}"
    if file.exists():
        return file
    draft, threads = file.with_stem("partial"), torch.get_num_threads()
    if kind == "F16":
        wanted = ["*.json", "*.safetensors", "*.txt", "*.model"]
        folder = (
            Path(original).resolve() if Path(original).is_dir() else snapshot_download(original, allow_patterns=wanted)
        )
        run(sys.executable, PEER / "llama.cpp/convert_hf_to_gguf.py", folder, "--outtype", "f16", "--outfile", draft)
    elif kind == "imatrix":
        (text := file.with_suffix(".txt")).write_text(_calibration_text(original), "utf-8")
        options = f"-t {threads} -c {WINDOW} --no-ppl --no-escape --parse-special --output-format dat".split()
        run(TOOLS / "llama-imatrix", "-m", gguf_of(original, "F16"), "-f", text, "-o", draft, *options)
    else:
        imatrix = gguf_of(original, "imatrix")
        run(tools / "llama-quantize", "--imatrix", imatrix, gguf_of(original, "F16"), draft, kind, threads)
    return draft.rename(file)


def _calibration_text(original: str) -> str:
    tokenizer, tokens = load_tokenizer(original), tokens_of_text(parse_count(DEFAULT_TOKENS))
    text, _ = sample_by_domain(original, tokenizer, WINDOW, tokens, 0, Compute.choose("cpu"), None, silent)
    return "".join(map(tokenizer.decode, with_questions(text, tokenizer, WINDOW, 0)))


class Speeds(NamedTuple):
    """Tokens a second, of all sequences together."""

    decode: float
    prefill: float

    def seconds(self, prompt_tokens: int, new_tokens: int) -> float:
        return prompt_tokens / self.prefill + new_tokens / self.decode


class Build:
    """A folder of llama.cpp's programs, or of ik_llama.cpp's. It is timed by its batched benchmark."""

    def __init__(self, tools: Path, context: int, new_tokens: int) -> None:
        self._bench, self._context, self._new_tokens = tools.resolve() / "llama-batched-bench", context, new_tokens
        self.settings: Sequence[str] = ()  # the fastest for decoding, and for prefill

    def tune(self, gguf: Path, sequences: int = 1, whole_request: bool = False) -> None:
        """A `whole_request` gets the one setting that finishes it first. An 8-bit KV cache counts as lossless."""
        settings = list(IK_SETTINGS if b"--run-time-repack" in self._bench.read_bytes() else SETTINGS)
        settings += [f"{each} {INT8_CACHE}" for each in settings if "-fa on" in each]
        found = {}
        for each in settings:
            try:
                found[each] = self._time(gguf, sequences, each, min(self._new_tokens, TUNING_TOKENS))
            except SystemExit:  # llama.cpp aborts on some models with an 8-bit KV cache.
                if INT8_CACHE not in each:
                    raise
                print(f"{gguf.name} does not run with '{each}'.", file=sys.stderr)
        if whole_request:
            self.settings = 2 * [min(found, key=lambda each: found[each].seconds(self._context, self._new_tokens))]
            return
        decoding, prefill = (max(found, key=lambda each: found[each][kind]) for kind in range(2))
        # One run times both, unless another setting is clearly the faster for prefill.
        self.settings = decoding, prefill if found[prefill].prefill > 1.05 * found[decoding].prefill else decoding

    def speeds(self, gguf: Path, sequences: int = 1, prefill: bool = True) -> Speeds:
        found = [
            self._time(gguf, sequences, each, self._new_tokens) for each in dict.fromkeys(self.settings[: 1 + prefill])
        ]
        return Speeds(found[0].decode, found[-1].prefill)

    def _time(self, gguf: Path, sequences: int, setting: str, new_tokens: int) -> Speeds:
        length = self._context + new_tokens
        options = f"-c {sequences * (length + -length % 256)} -npp {self._context} -ntg {new_tokens} -npl {sequences}"
        shown = run(self._bench, "-m", gguf, "-t", torch.get_num_threads(), *options.split(), *setting.split())
        header, *_, row = (
            [cell.strip() for cell in line.split("|")] for line in shown.splitlines() if line[:2] == "| "
        )
        found = Speeds(*(float(row[header.index(column)]) for column in ("S_TG t/s", "S_PP t/s")))
        print(f"{gguf.name}, {sequences} at once, {setting}: {found}", file=sys.stderr)
        return found


class Model:
    """A file's logits, through llama.cpp's library. It is a `Scorer`, and has a `Generate`."""

    SEQUENCES, TOKENS = 16, 2048

    def __init__(self, gguf: Path, vocab: int, stop_ids: Collection[int], tools: Path = TOOLS) -> None:
        command = map(str, (tools / "peer_logits", gguf, torch.get_num_threads(), self.SEQUENCES, self.TOKENS))
        pipe, self._vocab, self._stop_ids = subprocess.PIPE, vocab, stop_ids
        self._process: Any = subprocess.Popen(list(command), stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)

    def close(self) -> None:
        self._process.communicate()

    def __call__(self, ids: torch.Tensor, first: int) -> Iterator[torch.Tensor]:
        self._send("clear")
        logits = self._decode([(token, at, 0, at >= first - 1) for at, token in enumerate(ids[:-1].tolist())])
        return (chunk.log_softmax(-1) for chunk in logits.split(CHUNK_TOKENS))

    def generate(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> list[list[int]]:
        parts = (slice(first, first + self.SEQUENCES) for first in range(0, len(prompts), self.SEQUENCES))
        return [reply for part in parts for reply in self._generate(prompts[part], limits[part])]

    def _generate(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> list[list[int]]:
        texts, columns = [list(ids) for ids in prompts], zip(*(ids[:-1] for ids in prompts), strict=False)
        shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
        self._send("clear")
        if shared:
            self._decode([(token, at, 0, False) for at, token in enumerate(texts[0][:shared])])
        for sequence in range(1, len(texts)):
            self._send("share", 0, sequence)
        computed = dict.fromkeys(range(len(texts)), shared)  # of the sequences that go on
        while computed:
            places = [(index, at) for index, start in computed.items() for at in range(start, len(texts[index]))]
            logits = self._decode([(texts[index][at], at, index, at == len(texts[index]) - 1) for index, at in places])
            for index, token in zip(list(computed), logits.argmax(1).tolist(), strict=True):
                computed[index] = len(texts[index])
                texts[index] += [token] * (token not in self._stop_ids)
                if token in self._stop_ids or len(texts[index]) == len(prompts[index]) + limits[index]:
                    del computed[index]
        return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]

    def _decode(self, rows: list[tuple[int, int, int, bool]]) -> torch.Tensor:
        self._send("decode", len(rows), *(int(value) for row in rows for value in row))
        logits = torch.empty(sum(row[3] for row in rows), self._vocab)
        if len(logits) and self._process.stdout.readinto(logits.numpy()) < logits.nbytes:
            sys.exit("peer_logits failed.")
        return logits

    def _send(self, *words: object) -> None:
        self._process.stdin.write(f"{' '.join(map(str, words))}\n".encode())
        self._process.stdin.flush()
