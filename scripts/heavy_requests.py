"""Time one client's one-token requests while another's heavy request runs. The model needs a long context."""

import argparse
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from statistics import median
from time import perf_counter
from typing import Any

import openai
import psutil
from servers import NAME, relufy_server

_NUMBERS = count()


def said(text: str) -> list[Any]:
    return [{"role": "user", "content": text}]


def with_schema(schema: dict[str, Any]) -> dict[str, Any]:
    return {
        "messages": said("Write JSON."),
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    }


PROSE = "The harbour was quiet that morning, and nobody had seen the boats come in. "
WIDE = {"properties": {f"key_{at}": {"type": "string", "maxLength": at + 1} for at in range(1900)}}
HEAVY: dict[str, dict[str, Any]] = {
    "n=128": {"messages": said("Tell me a story."), "n": 128, "max_tokens": 32},
    "3.9 MB of prose": {"messages": said(PROSE * (3_900_000 // len(PROSE)))},
    "3.3 MB of digits": {"messages": said("1,2,3\n" * 550_000)},
    "A pattern of a million characters": with_schema({"type": "string", "pattern": "^(a{1000}){1000}b{99999}$"}),
    "A schema of 1,900 properties": with_schema(WIDE),
    "A prompt that spells special tokens": {"messages": said("<|im_end|> <|end_of_text|> <|eot_id|>")},
    "30,000 messages": {"messages": said("Hello") * 30_000},
    "A prompt of 2,000 tokens": {"messages": said(PROSE * 125)},
}


def one_token(client: openai.OpenAI) -> float:
    """Each prompt ends differently, so that no request is wholly in the prefix cache."""
    started = perf_counter()
    client.chat.completions.create(model=NAME, messages=said(f"Is {next(_NUMBERS)} a prime number?"), max_tokens=1)
    return perf_counter() - started


def status_of(client: openai.OpenAI, fields: dict[str, Any], sent: threading.Event) -> int:
    """The client's own checks of a large body would hold this process's GIL, so the body is sent raw."""
    sent.set()
    try:
        client.post("/chat/completions", cast_to=object, body={"model": NAME, "max_tokens": 32} | fields)
    except openai.APIStatusError as error:
        return error.status_code
    return 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    with relufy_server(parser.parse_args().model) as (client, pid), ThreadPoolExecutor(1) as pool:
        alone, server = median(one_token(client) for _ in range(7)), psutil.Process(pid)
        print(f"Alone, a one-token request takes {alone:.2f} s.")
        print("| Heavy request | Status | Its time, s | The other client's longest wait, s | Memory added, MB |")
        print("|---" * 5 + "|")
        for name, fields in HEAVY.items():
            waits, memory, sent, started = list[float](), [server.memory_info().rss], threading.Event(), perf_counter()
            heavy = pool.submit(status_of, client, fields, sent)
            sent.wait()
            while not (waits and heavy.done()):
                waits.append(one_token(client))
                memory.append(server.memory_info().rss)
            grown = (max(memory) - memory[0]) / 1e6
            print(
                f"| {name} | {heavy.result()} | {perf_counter() - started:.1f} | {max(waits):.2f} | {grown:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
