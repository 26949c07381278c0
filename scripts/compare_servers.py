"""Benchmark `relufy serve`, interleaved with `relufy run` and llama.cpp's server on the original model. Linux only.

`compare_llama_cpp.py` gives the quality of the same files.
"""

import argparse
import json
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from os import environ
from pathlib import Path
from statistics import median
from typing import Any

import openai
from compare_llama_cpp import read_windows
from llama_cpp import HUGE_PAGES, TOOLS, Build, gguf_of
from servers import TOPICS, client_of, relufy_server, story, timed_reply, with_range

from relufy.formats.storage import metadata_of
from relufy.hardware import use_threads
from relufy.models.checkpoint.originals import find_original
from relufy.models.tokenizer.loading import load_tokenizer

CLIENTS, PASSAGE_TOKENS = len(TOPICS), 160
ONE, ALL = "One client, tokens/s", f"{CLIENTS} clients, total tokens/s"


@contextmanager
def llama_server(gguf: Path, threads: int) -> Iterator[openai.OpenAI]:
    subprocess.run(
        ["cmake", "--build", TOOLS.parent, "-j", str(threads), "-t", "llama-server"], stdout=sys.stderr, check=True
    )
    (build := Build(TOOLS, 8, 8)).tune(gguf, CLIENTS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -t {threads} -np {CLIENTS} -c {CLIENTS * 1024} {build.settings[0]}"
    command, client = (
        [str(TOOLS / "llama-server"), "-m", str(gguf), *options.split()],
        client_of(f"http://127.0.0.1:{port}/v1"),
    )
    with subprocess.Popen(command, env=environ | HUGE_PAGES, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(openai.APIError):
                    client.models.list()
                    break
                time.sleep(0.5)
            yield client
        finally:
            process.terminate()


def measure(client: openai.OpenAI, number: int, passage: str, new_tokens: int) -> dict[str, float]:
    """Every round has its own prompts, so the prefix cache holds only the start of the chat template."""
    fields: dict[str, Any] = {"temperature": 0, "max_tokens": new_tokens, "ignore_eos": True}
    found = {ONE: timed_reply(client, story(TOPICS[number % CLIENTS], number), **fields).tokens_per_s}
    with ThreadPoolExecutor(CLIENTS) as pool:
        replies = list(pool.map(lambda topic: timed_reply(client, story(topic, 100 + number), **fields), TOPICS))
    found[ALL] = sum(each.tokens for each in replies) / (max(r.last for r in replies) - min(r.asked for r in replies))
    messages = [{"role": "user", "content": f"{passage}\n\nExplain this at length."}]
    cold = timed_reply(client, messages, temperature=0, max_tokens=new_tokens)
    messages += [{"role": "assistant", "content": cold.text}, {"role": "user", "content": "Now in one sentence."}]
    again = timed_reply(client, messages, temperature=0, max_tokens=1)
    return found | {"First token, cold, s": cold.first - cold.asked, "On a second turn, s": again.first - again.asked}


def speed_of_run(export: str, number: int, new_tokens: int) -> float:
    prompt = story(TOPICS[number % CLIENTS], number)[0]["content"]
    command = [
        "run",
        export,
        "--chat",
        "--prompt",
        prompt,
        "--max-new-tokens",
        str(new_tokens),
        "--ignore-eos",
        "--json",
    ]
    shown = subprocess.check_output([sys.executable, "-m", "relufy.cli", *command], stderr=subprocess.DEVNULL)
    return json.loads(shown)["decode_tokens_per_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("--text", required=True, help="the source of the prompts for measuring TTFT")
    parser.add_argument("--peer", default="Q4_K_M", help="llama.cpp's format")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    threads, original = use_threads(), find_original(metadata_of(args.export).history, args.export)
    passages = map(load_tokenizer(original).decode, read_windows(original, args.text, PASSAGE_TOKENS, args.rounds))
    found: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    with llama_server(gguf_of(original, args.peer), threads) as peer, relufy_server(args.export) as (ours, _):
        for client in ours, peer:
            timed_reply(client, story("a cat", 0), max_tokens=8)
        runs = []
        for number, passage in enumerate(passages):
            runs.append(speed_of_run(args.export, number, args.new_tokens))
            for side, client in enumerate((ours, peer)):
                for name, value in (measured := measure(client, number, passage, args.new_tokens)).items():
                    found[name][side].append(value)
                print(measured, file=sys.stderr)
    print(f"| | relufy | llama.cpp {args.peer} | Ratio |\n|---|---|---|---|")
    for name, (own, theirs) in found.items():
        ratio, digits = median(a / b for a, b in zip(own, theirs, strict=True)), 1 if name in (ONE, ALL) else 2
        print(f"| {name} | {with_range(own, digits)} | {with_range(theirs, digits)} | {ratio:.2f}x |")
    shares = [served / run for served, run in zip(found[ONE][0], runs, strict=True)]
    print(
        f"\n`run` makes {with_range(runs)} tokens/s on {threads} threads, and one client {with_range(shares, 2)}x that."
    )


if __name__ == "__main__":
    main()
