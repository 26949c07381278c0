"""Seeded multi-turn tool tasks, through `relufy serve` and the openai client, and through transformers with no grammar.

Both decode greedily from the same messages. A task is solved if every turn has the right calls and the right answer.
"""

import argparse
import json
import random
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

import openai
import torch
from servers import NAME, relufy_server
from transformers import AutoModelForCausalLM, AutoTokenizer

from relufy.server.messages import with_schema

Json = dict[str, Any]
Ask = Callable[[list[Json], list[Json], Json | None], Json]  # from messages, tools and a schema to the reply
MAX_ROUNDS, MAX_TOKENS = 4, 160
CITIES = "Kraków", "Zürich", "São Paulo", "Malmö", "Oslo", "Reykjavík", "Łódź", "Córdoba", "Leeds", "Besançon"
PEOPLE = "José Núñez", "Zoë Adams", "Søren Holm", "Ann Lee", "François Côté", "Jürgen Weiß", "Tom Reed", "Inês Sá"
DISHES = "crème brûlée", "pizza", "jalapeño soup", "smørrebrød", "pancakes", "açaí bowl"
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


def record(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def tool(name: str, description: str, /, **properties: Json) -> Json:
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": record(**properties)},
    }


TOOLS = [
    tool("get_weather", "Get the current temperature in a city", city=TEXT),
    tool("find_phone", "Look up a person's phone number", name=TEXT),
    tool("order_food", "Order a dish", quantity=INTEGER, dish=TEXT, city=TEXT),
]


@dataclass
class Turn:
    question: str
    calls: list[tuple[str, Json, Json]]  # a function, its right arguments, and its result
    answer: list[str] | Json  # what a text must mention, or the right JSON
    schema: Json | None = None


def weather(rng: random.Random, city: str, question: str, structured: bool = False) -> Turn:
    degrees = rng.randint(11, 34)
    calls = [("get_weather", {"city": city}, {"celsius": degrees})]
    if structured:
        return Turn(
            question.format(city), calls, {"city": city, "celsius": degrees}, record(city=TEXT, celsius=INTEGER)
        )
    return Turn(question.format(city), calls, [str(degrees)])


def phone(rng: random.Random, name: str, question: str, structured: bool = False) -> Turn:
    number = f"555-{rng.randint(1000, 9999)}"
    calls = [("find_phone", {"name": name}, {"phone": number})]
    if structured:
        return Turn(question.format(name), calls, {"name": name, "phone": number}, record(name=TEXT, phone=TEXT))
    return Turn(question.format(name), calls, [number])


def tasks_of_each_kind(rng: random.Random) -> Iterator[tuple[str, list[Turn]]]:
    first, second = rng.sample(CITIES, 2)
    yield "follow-up", [weather(rng, first, "What is the weather in {}?"), weather(rng, second, "And in {}?")]
    turns = [weather(rng, city, "{}") for city in rng.sample(CITIES, 2)]
    question = f"What is the weather in {turns[0].question} and in {turns[1].question}?"
    yield "two calls", [Turn(question, turns[0].calls + turns[1].calls, [*turns[0].answer, *turns[1].answer])]
    name, city = rng.choice(PEOPLE), rng.choice(CITIES)
    yield (
        "two tools",
        [phone(rng, name, "What is the phone number of {}?"), weather(rng, city, "How warm is it in {}?")],
    )
    order, code = (
        {"dish": rng.choice(DISHES), "city": rng.choice(CITIES), "quantity": rng.randint(2, 9)},
        rng.randint(1000, 9999),
    )
    question = "Order {dish} for delivery in {city}, {quantity} of them, and tell me the order number.".format(**order)
    yield "three arguments", [Turn(question, [("order_food", order, {"order_number": code})], [str(code)])]
    yield "structured weather", [weather(rng, rng.choice(CITIES), "Weather in {}?", structured=True)]
    yield "structured phone", [phone(rng, rng.choice(PEOPLE), "Find the phone number of {}.", structured=True)]


def solves(ask: Ask, turns: list[Turn], verbose: bool) -> bool:
    messages: list[Json] = []
    for turn in turns:
        messages.append({"role": "user", "content": turn.question})
        missing = list(turn.calls)
        for _ in range(MAX_ROUNDS):
            messages.append(reply := ask(messages, TOOLS, turn.schema))
            if verbose:
                print("   ", reply)
            if not reply.get("tool_calls"):
                break
            for call in reply["tool_calls"]:
                made = call["function"]["name"], _parsed(call["function"]["arguments"])
                right = next((each for each in turn.calls if _folded(each[:2]) == _folded(made)), None)
                missing = [each for each in missing if each != right]
                result = right[2] if right else {"error": "not found"}
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
        text = "" if reply.get("tool_calls") else reply["content"]
        answered = _parsed(text) == turn.answer if turn.schema else all(each in text for each in turn.answer)
        if missing or not answered:
            return False
    return True


def _parsed(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)


def _folded(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False).casefold()


def ask_server(client: openai.OpenAI, messages: list[Any], tools: list[Any], schema: Json | None) -> Json:
    fields: Json = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}
    reply = client.chat.completions.create(
        model=NAME, messages=messages, tools=tools, temperature=0, max_tokens=MAX_TOKENS, **fields if schema else {}
    )
    return reply.choices[0].message.to_dict()


def ask_transformers(model: Any, tokenizer: Any, messages: list[Json], tools: list[Json], schema: Json | None) -> Json:
    """The model is shown the schema in the words that the server uses."""
    shown = with_schema(messages, schema) if schema else messages
    inputs = tokenizer.apply_chat_template(shown, tools=tools, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[0, inputs["input_ids"].shape[1] :]
    text, calls = tokenizer.decode(ids, skip_special_tokens=True), []
    for call in map(_parsed, re.findall("<tool_call>(.*?)(?:</tool_call>|$)", text, re.DOTALL)):
        if isinstance(call, dict) and "name" in call:
            arguments = call.get("arguments", {})
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            calls.append({"id": "call", "type": "function", "function": {"name": call["name"], "arguments": arguments}})
    return {"role": "assistant", "content": text.partition("<tool_call>")[0] if calls else text, "tool_calls": calls}


def run(label: str, ask: Ask, tasks: list[tuple[str, list[Turn]]], verbose: bool) -> None:
    marks = []
    for kind, turns in tasks:
        marks.append(solves(ask, turns, verbose))
        print(f"{label}, {kind}: {'solved' if marks[-1] else 'failed'}: {turns[0].question}", flush=True)
    print(f"{label} solved {sum(marks)} of {len(marks)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="for transformers, it must write calls in <tool_call> tags")
    parser.add_argument("--tasks", type=int, default=36)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["relufy", "transformers"])
    parser.add_argument("--verbose", action="store_true", help="print every reply")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    tasks = list(islice((task for _ in count() for task in tasks_of_each_kind(rng)), args.tasks))
    if args.only != "transformers":
        with relufy_server(args.model) as (client, _):
            run("relufy", partial(ask_server, client), tasks, args.verbose)
    if args.only != "relufy":
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        run(
            "transformers",
            partial(ask_transformers, model, AutoTokenizer.from_pretrained(args.model)),
            tasks,
            args.verbose,
        )


if __name__ == "__main__":
    main()
