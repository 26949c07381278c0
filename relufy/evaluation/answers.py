"""A seeded one-shot question answering test, graded on greedy generations."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean
from typing import Any

from relufy.data.questions import KINDS, Dialogue, make_questions
from relufy.engine.engine import Engine
from relufy.engine.sampling.params import SamplingParams
from relufy.progress import Progress

OF_A_KIND = 60  # The default number of questions of each kind.
SPARE_TOKENS = 8  # A reply may be this many tokens longer than the reference answer.
# Maps prompts and their token limits to completions.
Generate = Callable[[Sequence[list[int]], Sequence[int]], list[list[int]]]
Marks = dict[str, list[bool]]  # Whether each answer is correct, by kind of question.


class AnswerTest:
    def __init__(self, tokenizer: Any, of_a_kind: int, wording: int, seed: int) -> None:
        self._dialogue, self._kinds = Dialogue(tokenizer), {}
        encode = partial(tokenizer.encode, add_special_tokens=False)
        for kind in KINDS:
            example, questions = make_questions(kind, of_a_kind, wording, seed)
            prompts = [self._dialogue.prompt([example], each.text) for each in questions]
            self._kinds[kind] = questions, prompts, [len(encode(each.answer)) + SPARE_TOKENS for each in questions]
        # The context length that the test needs.
        self.context = max(max(map(len, prompts)) + max(limits) for _, prompts, limits in self._kinds.values())

    def marks(self, generate: Generate, progress: Progress) -> Marks:
        found = Marks()
        for kind, (questions, prompts, limits) in self._kinds.items():
            progress("Answering", len(found), len(KINDS))
            replies = map(self._dialogue.reply, generate(prompts, limits))
            found[kind] = [each.is_right(reply) for each, reply in zip(questions, replies, strict=True)]
        progress("Answering", len(KINDS), len(KINDS))
        return found


def through_engine(engine: Engine) -> Generate:
    def generate(prompts: Sequence[list[int]], limits: Sequence[int]) -> list[list[int]]:
        sequences = [engine.add_request(*each) for each in zip(prompts, map(SamplingParams, limits), strict=True)]
        engine.wait(sequences)
        return [each.ids[each.prompt_length :] for each in sequences]

    return generate


def in_order(marks: Marks) -> list[bool]:
    return [mark for each in marks.values() for mark in each]


def scores(marks: Marks) -> dict[str, float]:
    """Return the accuracy for each kind and for `all`."""
    return {kind: float(mean(each)) for kind, each in (marks | {"all": in_order(marks)}).items()}


def chance_of_losing(ours: Sequence[bool], theirs: Sequence[bool]) -> float:
    """Return the p-value of a one-sided sign test: the probability that an equal model falls this far behind."""
    won = [a for a, b in zip(ours, theirs, strict=True) if a != b]
    return sum(math.comb(len(won), count) for count in range(sum(won) + 1)) / 2 ** len(won)
