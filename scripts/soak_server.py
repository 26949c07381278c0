"""Keep many clients on `relufy serve`, some disconnecting mid-stream and some sending bad requests. Linux only.

It fails if a reply differs from the one given alone, if the memory keeps growing, or if anything hangs.
"""

import argparse
import random
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import openai
from servers import APIS, TOPICS, relufy_server, stream, timed_reply

SCHEMA = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}
EXTRAS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 0, "stop": ["."], "frequency_penalty": 0.5},
    {"temperature": 1, "logprobs": True, "top_logprobs": 2},
    {"temperature": 0.5, "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
]
BAD: list[dict[str, Any]] = [
    {"temperature": -1},
    {"messages": []},
    {"audio": {"voice": "ash"}},
    {"logit_bias": {"99999999": 1}},
]
BAD += [{"messages": [{"role": "user", "content": "word " * 200_000}]}, {"model": "another"}]
MAX_GROWTH = 1.03  # The allowed growth of peak memory, from the middle third of the run to the last.


def request(number: int) -> dict[str, Any]:
    rng = random.Random(number)
    messages = [
        {"role": "user", "content": f"Idea {number}: " + f"Tell me about {rng.choice(TOPICS)}. " * rng.randint(1, 4)}
    ]
    return {"messages": messages, "seed": number, "max_tokens": rng.randint(8, 64)} | rng.choice(EXTRAS)


def keep_asking(client: openai.OpenAI, api: str, index: int, alone: list[str], until: float) -> Counter[str]:
    rng, counts = random.Random(index), Counter[str]()
    while monotonic() < until:
        number = rng.randrange(len(alone))
        if rng.random() < 0.1:
            try:
                timed_reply(client, api=api, **request(number) | rng.choice(BAD))
                counts["wrong"] += 1
            except (openai.BadRequestError, openai.NotFoundError):
                counts["refused"] += 1
        elif index % 4 == 3:
            with closing(stream(client, api, **request(number))) as events:
                begun = "".join(text for text, _ in islice(events, rng.randint(2, 9)))
            counts["dropped" if alone[number].startswith(begun) else "wrong"] += 1
        else:
            counts["equal" if timed_reply(client, api=api, **request(number)).text == alone[number] else "wrong"] += 1
    return counts


def resident_mb(process: int) -> int:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) * 1024 // 10**6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--api", choices=APIS, default=APIS[0], help="of the load; the lone replies are always chats")
    parser.add_argument("--clients", type=int, default=32, help="a quarter of them disconnect early")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--requests", type=int, default=160, help="distinct requests, each of which is first run alone")
    args = parser.parse_args()

    with relufy_server(args.model) as (client, _):  # Another process, so that no cache is shared with the load test.
        alone = [timed_reply(client, **request(number)).text for number in range(args.requests)]
    with relufy_server(args.model) as (client, process), ThreadPoolExecutor(args.clients) as pool:
        until, memory = monotonic() + 60 * args.minutes, []
        clients = [pool.submit(keep_asking, client, args.api, index, alone, until) for index in range(args.clients)]
        for _ in range(30):
            sleep(2 * args.minutes)
            memory.append(resident_mb(process))
        counts = sum((each.result() for each in clients), Counter[str]())
    print(f"Replies: {dict(counts)}\nResident MB, at even times: {memory}")
    if counts["wrong"] or max(memory[20:]) > MAX_GROWTH * max(memory[10:20]):
        sys.exit("A reply was wrong, or the memory grew.")


if __name__ == "__main__":
    main()
