"""Time a converted checkpoint's bf16 export in turns with native llama.cpp on its original at F16.

llama.cpp gets the original because it would run SiLU on the converted weights; the shapes, and so its speed, are the
same. The first run builds llama.cpp. Prints JSON. Linux only.
"""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from huggingface_hub import snapshot_download

from relufy import Engine, load_model
from relufy.data.corpus import Corpus
from relufy.hardware import Compute, use_threads
from relufy.measuring.compare import compare
from relufy.measuring.cost import dense_multiply_adds, multiply_adds
from relufy.measuring.scorers import through_runtime
from relufy.measuring.survey import survey
from relufy.models.checkpoint import load_config
from relufy.models.families import family_of
from relufy.models.history import history_of
from relufy.models.location import fingerprint
from relufy.models.tokenizer import load_tokenizer
from relufy.progress import silent
from relufy.recipes.export import export
from relufy.recipes.run import TimedTokens

ROOT = Path(__file__).resolve().parent.parent
PEER = ROOT / ".peer"
LLAMA_BENCH = PEER / "llama.cpp/build/bin/llama-bench"
PROMPT_TOKENS, NEW_TOKENS, PREFILL_TOKENS, WINDOW = 32, 64, 256, 512
# The peer's best counts. relufy asks for huge pages and llama.cpp does not, so glibc is told to give them to it.
HUGE_PAGES = ["env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"]
PEER_SETTINGS = {
    "defaults": {},
    "huge_pages_flash": {"lm": "none", "fa": "on"},
    "huge_pages_no_flash": {"lm": "none", "fa": "off"},
}
CPU = Compute(torch.device("cpu"), torch.float32)


def gguf_of(original: str) -> Path:
    if not LLAMA_BENCH.exists():
        subprocess.run([ROOT / "scripts/build_llama_cpp.sh"], stdout=sys.stderr, check=True)
    gguf = PEER / f"{fingerprint(original)}-f16.gguf"
    if not gguf.exists():
        wanted = ["*.json", "*.safetensors", "*.txt", "*.model"]
        folder = original if Path(original).is_dir() else snapshot_download(original, allow_patterns=wanted)
        converter, draft = PEER / "llama.cpp/convert_hf_to_gguf.py", gguf.with_suffix(".partial")
        command = [sys.executable, str(converter), str(folder), "--outtype", "f16", "--outfile", str(draft)]
        subprocess.run(command, stdout=sys.stderr, check=True)
        draft.rename(gguf)
    return gguf


def bench_command(gguf: Path, threads: int, **options: object) -> list[str]:
    words = [word for flag, value in options.items() for word in (f"-{flag}", str(value))]
    launcher = HUGE_PAGES if options.get("lm") == "none" else []  # a mapped file does not go through malloc
    return [*launcher, str(LLAMA_BENCH), "-m", str(gguf), "-t", str(threads), "-r", "1", "-o", "json", *words]


def llama_cpp_speed(command: list[str]) -> float:
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]["avg_ts"]


def timed(engine: Engine, prompt: list[int], count: int) -> Any:
    tokens = TimedTokens(engine.stream(prompt, count, ignore_eos=True))
    list(tokens)
    return tokens


def read_bandwidth(block: torch.Tensor) -> float:
    """GB/s of torch's sum over memory far larger than the caches."""
    started = perf_counter()
    block.sum()
    return block.nbytes / (perf_counter() - started) / 1e9


def peak_megabytes(command: list[str]) -> float:
    # A child's peak starts from its parent's size, so a small process stands in between.
    probe = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], capture_output=True, check=True); "
    probe += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    return int(subprocess.check_output([sys.executable, "-c", probe, *command])) * 1024 / 1e6


def race(folder: Path, gguf: Path, threads: int, prompts: torch.Tensor) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """Each contender's speeds, one a round, and the texts that relufy decoded."""
    sparse, dense = (Engine.load(folder, "cpu", threads=threads, dense=dense) for dense in (False, True))
    block, rounds, texts = torch.ones(1 << 28), defaultdict(list), []
    for engine in (sparse, dense):  # llama-bench warms itself up
        timed(engine, prompts[0, :PROMPT_TOKENS].tolist(), 8)
    for number, prompt in enumerate(prompts.tolist(), 1):
        start = prompt[:PROMPT_TOKENS]
        decoded = timed(sparse, start, NEW_TOKENS + 1)
        figures = {"decode_relufy": decoded.decode_tokens_per_s}
        for name, settings in PEER_SETTINGS.items():
            command = bench_command(gguf, threads, p=0, n=NEW_TOKENS, d=PROMPT_TOKENS, **settings)
            figures[f"decode_llama_cpp_{name}"] = llama_cpp_speed(command)
        figures["decode_relufy_dense"] = timed(dense, start, NEW_TOKENS + 1).decode_tokens_per_s
        figures["prefill_relufy"] = PREFILL_TOKENS / timed(sparse, prompt, 1).ttft_s
        figures["prefill_llama_cpp"] = llama_cpp_speed(bench_command(gguf, threads, p=PREFILL_TOKENS, n=0, lm="none"))
        figures["read_gb_per_s"] = read_bandwidth(block)
        print(f"Round {number} of {len(prompts)}: {figures}", file=sys.stderr)
        texts.append(torch.tensor(start + decoded.ids))
        for name, figure in figures.items():
            rounds[name].append(figure)
    return rounds, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--text", required=True, help="held-out text, for the prompts and the perplexity")
    parser.add_argument("--windows", type=int, default=32, help="of 512 tokens, for the perplexity")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    threads, config = use_threads(args.threads), load_config(args.checkpoint)
    family, history = family_of(config), history_of(config)
    corpus = Corpus(args.checkpoint, [args.text], None, WINDOW)
    windows = corpus.read("held-out", max(args.windows, args.rounds) * WINDOW, 0, CPU, silent)
    prompts = torch.stack([window[:PREFILL_TOKENS] for window in windows[: args.rounds]])
    windows, gguf = windows[: args.windows], gguf_of(history.original)

    with TemporaryDirectory(dir=PEER) as scratch:
        folder = Path(scratch)
        size = export(args.checkpoint, folder, weights="bf16", overwrite=False)["bytes"]
        rounds, texts = race(folder, gguf, threads, prompts)
        run = [
            sys.executable,
            "-m",
            "relufy.cli",
            "run",
            scratch,
            "--device",
            "cpu",
            "--threads",
            str(threads),
            "--ignore-eos",
        ]
        libraries = "import torch, numba, transformers; transformers.AutoTokenizer"
        memory = {
            "export": size / 1e6,
            "relufy_run": peak_megabytes([*run, "--prompt", load_tokenizer(scratch).decode(prompts[0])]),
            "relufy_libraries": peak_megabytes([sys.executable, "-c", libraries]),
            "llama_cpp": peak_megabytes(bench_command(gguf, threads, p=PREFILL_TOKENS, n=NEW_TOKENS)),
        }
        print("Measuring perplexity", file=sys.stderr)
        kernels = through_runtime(Engine.load(folder, "cpu", threads=threads))
        perplexity = {"export_through_kernels": compare(kernels, None, windows, silent)["perplexity"]}

    model = load_model(args.checkpoint)
    quality = survey(model, windows, CPU, silent)
    perplexity["checkpoint_in_transformers"] = quality.perplexity
    perplexity["original_in_transformers"] = survey(load_model(history.original), windows, CPU, silent).perplexity
    decoding = survey(model, texts, CPU, silent).zeros
    speed = {name: median(figures) for name, figures in rounds.items()}
    peer = max(speed[f"decode_llama_cpp_{name}"] for name in PEER_SETTINGS)
    result = {
        "threads": threads,
        "decode_ratio": speed["decode_relufy"] / peer,
        "medians": speed,
        "ranges": {name: [min(figures), max(figures)] for name, figures in rounds.items()},
        "weight_gb_per_s": {
            "relufy": 2e-9 * multiply_adds(family, history.plan, decoding.layers()) * speed["decode_relufy"],
            "llama_cpp": 2e-9 * dense_multiply_adds(family) * peer,
        },
        "zeros": {"text": quality.zeros.sites(), "timed_generations": decoding.sites()},
        "perplexity": perplexity,
        "peak_megabytes": memory,
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
