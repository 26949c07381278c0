"""TTFT and needle-in-a-haystack retrieval with and without `--lazy`, and with two simpler token pruning baselines.

A fact is planted in a long stretch of --text, at depths from its start to its end, and the model is asked for it.
"""

import argparse
import json
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any
from unittest.mock import patch

from relufy import Engine
from relufy.engine.extras import lazy_prefill
from relufy.engine.extras.lazy_prefill import LATEST, LazyRunner
from relufy.engine.extras.lazy_schedule import Schedule
from relufy.engine.sampling.params import SamplingParams

THINGS = "lighthouse", "orchard", "library", "harbour", "observatory", "bakery", "museum", "vineyard"
NAMES = "Zorvath", "Quillon", "Bexmoor", "Tarnwick", "Velmira", "Ondrask", "Pellucia", "Grimsholt"


@dataclass(frozen=True)
class Trial:
    ids: list[int]
    answer: str
    depth: float


def trials(tokenizer: Any, text: str, count: int, length: int, seed: int) -> Iterator[Trial]:
    """Alternate between numbers and names, each planted in a different passage of the text."""
    chance = random.Random(seed)
    for index in range(count):
        thing, depth = chance.choice(THINGS), index / max(1, count - 1)
        kind, answer = (
            ("keeper's name", chance.choice(NAMES)) if index % 2 else ("door code", str(chance.randrange(1000, 10**4)))
        )
        start = text.index("\n", index * len(text) // count)
        stretch = tokenizer.decode(tokenizer.encode(text[start : start + 8 * length], verbose=False)[: length - 70])
        sentences = stretch.split(". ")
        sentences.insert(round(depth * (len(sentences) - 1)), f"The {kind} of the old {thing} is {answer} ")
        question = f"{'. '.join(sentences)}\n\nAccording to the text above, what is the {kind} of the old {thing}?"
        turn = [{"role": "user", "content": question}]
        yield Trial(tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False), answer, depth)


def one_cut(schedule: Schedule, budget: float) -> Schedule:
    """Return a schedule that prunes only at the first pruning layer, and computes `budget` of the token-layers."""
    first, layers = schedule.stages[0].stop, schedule.stages[-1].stop
    return Schedule.parse(f"{first}:{(budget * layers - first) / (layers - first):.6f}", layers)


def dropped_at_random(ids: list[int], share: float, seed: int) -> list[int]:
    """The chat template's opening and the question stay."""
    middle = range(LATEST, len(ids) - LATEST)
    kept = random.Random(seed).sample(middle, max(0, round(share * len(ids)) - 2 * LATEST))
    return [*ids[:LATEST], *(ids[position] for position in sorted(kept)), *ids[-LATEST:]]


def answer(base: Engine, schedule: str | bool, ids: Sequence[int], most: int) -> dict[str, Any]:
    """Continue greedily, to a stop token or the end of the first sentence."""
    engine = Engine(base.name, base.model, replace(base.options, lazy=schedule))
    stops, found, started = base.tokenizer.encode(".", add_special_tokens=False), dict[str, Any](), perf_counter()
    sequence = engine.add_request(ids, SamplingParams(most))
    for token in engine.tokens(sequence):
        found["share"] = engine.runner.share_computed(sequence) if isinstance(engine.runner, LazyRunner) else 1.0
        found = {"ttft_s": perf_counter() - started, "first_token_share": found["share"]} | found
        if token in stops:
            break
    found |= {"answer_s": perf_counter() - started, "tokens": len(sequence.output_ids)}
    return found | {"text": base.tokenizer.decode(sequence.output_ids)}


def compete(engine: Engine, trial: Trial, most: int, ways: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The baselines get as many token-layers as lazy prefill spent on its first token."""
    assert isinstance(engine.runner, LazyRunner)
    schedule, ids = engine.runner.schedule, trial.ids
    found = {"lazy": answer(engine, str(schedule), ids, most)}
    budget = found["lazy"]["first_token_share"]
    if "full" in ways:
        found["full"] = answer(engine, False, ids, most)
    if "once" in ways:
        with patch.object(lazy_prefill, "RETURNING", 0):  # A token that the first step drops then never returns.
            found["once"] = answer(engine, str(one_cut(schedule, budget)), ids, most)
    if "random" in ways:
        fewer = dropped_at_random(ids, budget, seed=len(ids))
        shares = dict.fromkeys(("first_token_share", "share"), len(fewer) / len(ids))
        found["random"] = answer(engine, False, fewer, most) | shares
    return {way: each | {"found": trial.answer in each["text"], "depth": trial.depth} for way, each in found.items()}


def table(results: list[dict[str, dict[str, Any]]]) -> str:
    def spread(way: str, key: str) -> str:
        values = [each[way][key] for each in results]
        return f"{median(values):.1f} ({min(values):.1f} to {max(values):.1f})"

    lines = [
        "| | First token, s | Whole answer, s | Token-layers: first token | In all | Facts found |",
        "|---" * 6 + "|",
    ]
    for way in results[0]:
        shares = [f"{median(each[way][key] for each in results):.0%}" for key in ("first_token_share", "share")]
        found = f"{sum(each[way]['found'] for each in results)} of {len(results)}"
        lines.append(f"| {' | '.join([way, spread(way, 'ttft_s'), spread(way, 'answer_s'), *shares, found])} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model with a chat template")
    parser.add_argument("--text", type=Path, required=True, help="UTF-8, and several times --prompt-tokens long")
    parser.add_argument("--prompt-tokens", type=int, default=2800)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--rivals", nargs="*", choices=["full", "once", "random"], default=["full", "once", "random"])
    parser.add_argument("--lazy-schedule")
    parser.add_argument("--dtype")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    engine = Engine.load(args.model, dtype=args.dtype, lazy=args.lazy_schedule or True)
    text, results = args.text.read_text("utf-8-sig"), []
    planted = list(trials(engine.tokenizer, text, args.trials, args.prompt_tokens, args.seed))
    engine.generate(planted[0].ids[:300], 2)  # Warm up.
    for trial in planted:
        results.append(compete(engine, trial, args.max_new_tokens, args.rivals))
        print(json.dumps({"wanted": trial.answer, **results[-1]}), file=sys.stderr, flush=True)
    print(table(results))


if __name__ == "__main__":
    main()
