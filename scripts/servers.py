"""Starting a server for a benchmark, and timing its replies through the openai client."""

import json
import subprocess
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import openai

NAME = "model"
APIS = "chat", "responses"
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


def story(topic: str, label: int | str) -> list[Any]:
    return [{"role": "user", "content": f"Story {label}: write a long story about {topic}."}]


def client_of(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=300)


@contextmanager
def relufy_server(model: str, name: str = NAME, options: Sequence[str] = ()) -> Iterator[tuple[openai.OpenAI, int]]:
    """Yield a client and the server's process id."""
    command = [sys.executable, "-m", "relufy.cli", "serve", model, "--port", "0", "--name", name, "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        try:
            yield client_of(json.loads(process.stdout.readline())["url"]), process.pid
        finally:
            process.terminate()


def stream(
    client: openai.OpenAI, api: str, messages: list[Any], **fields: Any
) -> Generator[tuple[str, int], None, None]:
    """Yield each event's text, and the number of output tokens if it has that. `fields` are those of a chat."""
    if api == "chat":
        options: Any = {"include_usage": True}
        with client.chat.completions.create(
            model=NAME, messages=messages, stream=True, stream_options=options, extra_body=fields
        ) as chunks:
            for chunk in chunks:
                text = "".join(each.delta.content or "" for each in chunk.choices)
                yield text, chunk.usage.completion_tokens if chunk.usage else 0
        return
    fields["max_output_tokens"] = fields.pop("max_tokens", None)
    if wanted := fields.pop("response_format", None):
        fields["text"] = {"format": {"type": "json_schema"} | wanted["json_schema"]}
    with client.responses.create(model=NAME, input=messages, stream=True, extra_body=fields) as events:
        for event in events:
            usage = event.response.usage if hasattr(event, "response") else None
            yield event.delta if event.type == "response.output_text.delta" else "", usage.output_tokens if usage else 0


def timed_reply(client: openai.OpenAI, messages: list[Any], api: str = "chat", **fields: Any) -> Reply:
    text, tokens, times = "", 0, [perf_counter()]
    for piece, count in stream(client, api, messages, **fields):
        text, tokens = text + piece, count or tokens
        if piece:
            times.append(perf_counter())
    return Reply(text, tokens, times[0], times[min(1, len(times) - 1)], times[-1])


def with_range(values: list[float], digits: int = 1) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
