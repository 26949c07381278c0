"""Time /v1/responses in turns with /v1/chat/completions, streamed through the openai client."""

import argparse
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import openai
from servers import APIS, TOPICS, relufy_server, story, timed_reply, with_range


def tokens_per_s(client: openai.OpenAI, api: str, clients: int, label: str, new_tokens: int) -> float:
    """`label` keeps the prompts out of each other's prefix cache."""

    def ask(topic: str) -> int:
        messages = story(topic, label)
        return timed_reply(client, messages, api, temperature=0, max_tokens=new_tokens, ignore_eos=True).tokens

    with ThreadPoolExecutor(clients) as pool:
        started = perf_counter()
        return sum(pool.map(ask, TOPICS[:clients])) / (perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    # Prompt lookup would make the time depend on the text.
    with relufy_server(args.model, options=["--speculate", "off"]) as (client, _):
        for clients in 1, len(TOPICS):
            found = defaultdict(list)
            for number in range(args.rounds + 1):  # The first is a warm-up.
                for turn, api in enumerate(APIS[:: (-1) ** number]):
                    label = f"{clients}{number:02}{turn}"
                    found[api].append(tokens_per_s(client, api, clients, label, args.new_tokens))
            chat, responses = (found[api][1:] for api in APIS)
            ratio = with_range([new / old for old, new in zip(chat, responses, strict=True)], 2)
            print(f"{clients} clients, tokens/s: chat {with_range(chat)}, responses {with_range(responses)}, {ratio}x.")


if __name__ == "__main__":
    main()
