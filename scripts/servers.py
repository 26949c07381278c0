"""Starting a server for a benchmark, and timing its replies through the openai client."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import openai

NAME = "model"
TOPICS = "a lighthouse", "a clockmaker", "a flood", "a chess game", "an orchard", "a night train", "a fox", "a library"


class Reply(NamedTuple):
    text: str
    tokens: int
    asked: float
    first: float
    last: float

    @property
    def tokens_per_s(self) -> float:
        return (self.tokens - 1) / (self.last - self.first)


def client_of(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=300)


@contextmanager
def relufy_server(model: str) -> Iterator[tuple[openai.OpenAI, int]]:
    """Yield a client and the server's process id."""
    command = [sys.executable, "-m", "relufy.cli", "serve", model, "--port", "0", "--name", NAME, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        try:
            yield client_of(json.loads(process.stdout.readline())["url"]), process.pid
        finally:
            process.terminate()


def timed_reply(client: openai.OpenAI, messages: list[Any], **fields: Any) -> Reply:
    text, tokens, times = "", 0, [perf_counter()]
    streaming: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in client.chat.completions.create(model=NAME, messages=messages, **streaming, **fields):
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
        if chunk.choices and chunk.choices[0].delta.content:
            text += chunk.choices[0].delta.content
            times.append(perf_counter())
    return Reply(text, tokens, times[0], times[min(1, len(times) - 1)], times[-1])


def with_range(values: list[float], digits: int = 1) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
