"""Short questions with automatically checkable answers. They reveal quality loss that perplexity hides."""

import json
import random
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from relufy.models.tokenizer.chat_template import DATA_DATE, ChatTemplate

# `optimize` uses one wording of each question. `evaluate` uses the other wording, with different values.
CALIBRATION, TEST = range(2)
_NAMES = "Ana Ben Chloe David Elena Farid Grace Hiro Ivan Julia Kofi Lena Mateo Nina Omar Priya".split()  # noqa: SIM905
_THINGS = "apple bridge candle drum engine forest garden hammer island jacket kettle ladder mirror needle".split()  # noqa: SIM905
_QUALITIES = "blue broken heavy little narrow old quiet round shiny strange wooden yellow".split()  # noqa: SIM905
_VERBS = "bought carried drew found hid lost painted sold watched".split()  # noqa: SIM905


@dataclass(frozen=True)
class Question:
    text: str
    answer: str  # One correct reply.
    is_right: Callable[[str], bool]


def _sum(rng: random.Random, wording: int) -> Question:
    a, b = (rng.randint(2, rng.choice((9, 49))) for _ in range(2))
    text = (f"Add {a} and {b}.", f"What is {a} + {b}?")[wording]
    return Question(text, f"{a} + {b} = {a + b}.", lambda reply: _numbers(reply)[-1:] == [a + b])


def _copy(rng: random.Random, wording: int) -> Question:
    first, second = (f"{rng.choice(_QUALITIES)} {thing}" for thing in rng.sample(_THINGS, 2))
    sentence = f"{rng.choice(_NAMES)} {rng.choice(_VERBS)} the {first} near the {second}"
    text = ("Say this back to me, word for word", "Repeat this sentence exactly")[wording]
    return Question(f"{text}: {sentence}.", f"{sentence}.", lambda reply: sentence in reply)


def _look_up(rng: random.Random, wording: int) -> Question:
    numbers = dict(zip(rng.sample(_NAMES, 3), rng.sample(range(10, 100), 3), strict=True))
    fact, asked = (("{} lives at number {}.", "At which number does {} live?"), ("{} is {}.", "How old is {}?"))[
        wording
    ]
    name = rng.choice(list(numbers))
    text = " ".join([*(fact.format(*each) for each in numbers.items()), asked.format(name)])
    return Question(text, fact.format(name, numbers[name]), lambda reply: _numbers(reply)[:1] == [numbers[name]])


def _json(rng: random.Random, wording: int) -> Question:
    name = rng.choice(_NAMES)
    thing = rng.choice(_THINGS)
    count = rng.randint(2, 99)
    text, wanted = (
        (f"Give as a JSON object: the item is {thing}, and its price is {count}.", {"item": thing, "price": count}),
        (f"Write JSON with the keys name and age: {name}, aged {count}.", {"name": name, "age": count}),
    )[wording]

    def is_right(reply: str) -> bool:
        with suppress(ValueError):
            return json.loads(reply[reply.index("{") : reply.index("}") + 1]) == wanted
        return False

    return Question(text, json.dumps(wanted), is_right)


def _format(rng: random.Random, wording: int) -> Question:
    words = rng.sample(_THINGS, 4)
    text, mark = (("Put a slash between these words", " / "), ("Join these words with semicolons", "; "))[wording]
    answer = mark.join(words)
    return Question(f"{text}: {' '.join(words)}", answer, lambda reply: reply.partition("\n")[0].rstrip(". ") == answer)


def _numbers(reply: str) -> list[int]:
    return [int(each) for each in re.findall("[0-9]+", reply)]


KINDS = {"sums": _sum, "copying": _copy, "look-up": _look_up, "json": _json, "format": _format}


def make_questions(kind: str, count: int, wording: int, seed: int) -> tuple[Question, list[Question]]:
    """Return one solved example and `count` questions whose answers differ from it."""
    rng = random.Random(f"{kind} {wording} {seed}")
    example = KINDS[kind](rng, wording)
    questions = list[Question]()
    while len(questions) < count:
        if (question := KINDS[kind](rng, wording)).answer != example.answer:
            questions.append(question)
    return example, questions


class Dialogue:
    """Formats questions with the model's chat template, or as "Q:" and "A:" lines if it has none."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, DATA_DATE) if tokenizer.chat_template else None

    def prompt(self, solved: list[Question], asked: str) -> list[int]:
        if not self._template:
            return self.tokenizer.encode("".join(f"Q: {q.text}\nA: {q.answer}\n\n" for q in solved) + f"Q: {asked}\nA:")
        turns = [*(turn for q in solved for turn in (("user", q.text), ("assistant", q.answer))), ("user", asked)]
        return self._template.encode([{"role": role, "content": text} for role, text in turns], open_reply=True)

    def reply(self, ids: list[int]) -> str:
        """Decode a reply, truncating it where a model without a chat template starts a new question."""
        return self.tokenizer.decode(ids, skip_special_tokens=True).partition("\nQ:")[0].strip()
