"""Benchmark greedy decoding with and without speculation, interleaved, and check that the tokens are the same."""

import argparse
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from time import perf_counter

from servers import with_range

from relufy import Engine
from relufy.engine.sampling.params import LOOKUP, OFF, SamplingParams
from relufy.engine.sequence import Generation
from relufy.engine.speculation.speculator import StepCosts

CODE = """```python
def summarise(path, limit=10):
    counts = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            for word in line.lower().split():
                counts[word] = counts.get(word, 0) + 1
    ranked = sorted(counts.items(), key=lambda pair: -pair[1])
    for position, (word, number) in enumerate(ranked[:limit], start=1):
        print(f"{position:>3}. {word:<20} {number}")
    total = sum(number for word, number in ranked)
    print(f"{total} words in all, of which {len(ranked)} are different")
    return ranked
```"""
PROSE = "Write a story about a lighthouse keeper.", "Explain why the sky is blue, and why sunsets are red."


class FixedLength(StepCosts):
    """Every draft has the same length, as in the papers."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def best_length(self, chances: Iterable[float], most: int, drafting_seconds: float = 0.0) -> int:
        return min(self._length, most)


def tasks(text: str) -> dict[str, list[str]]:
    """The passages are the text's first paragraphs of 100 to 140 words, without WikiText's spaces around marks."""
    lines = (re.sub(r" @(.)@ | ([,.;:)]|'s)|(\() ", r"\1\2\3", line.strip()) for line in text.splitlines())
    first, second, *_ = (line for line in lines if 100 <= len(line.split()) <= 140)
    misspelt = second.replace(" the ", " teh ", 1).replace(" and ", " adn ", 1)
    return {
        "Quoting": [f"Repeat this text exactly:\n\n{first}", f"Repeat this code exactly:\n\n{CODE}"],
        "Editing": [
            f"Correct the spelling mistakes in this text, and change nothing else:\n\n{misspelt}",
            f"Give this code again, with the variable `counts` renamed to `tally`:\n\n{CODE}",
        ],
        "Free prose": list(PROSE),
    }


def decode(engine: Engine, prompt: str, params: SamplingParams) -> tuple[Generation, float]:
    """Return the sequence, and the seconds from its first token to its last."""
    sequence = engine.add_request(engine.encode(prompt, params), params)
    engine.run_until(lambda: sequence.output_ids)
    started = perf_counter()
    engine.wait([sequence])
    return sequence, perf_counter() - started


def compare(engine: Engine, name: str, prompts: list[str], speculate: str, new_tokens: int, rounds: int) -> None:
    speeds, counts = defaultdict[str, list[float]](list), Counter[str]()
    for _ in range(rounds):
        seconds, tokens = defaultdict[str, float](float), 0
        for prompt in prompts:
            (plain, plain_s), (drafting, drafting_s) = (
                decode(engine, prompt, SamplingParams(new_tokens, chat=True, speculate=each))
                for each in (OFF, speculate)
            )
            if plain.ids != drafting.ids:
                sys.exit(f"The tokens differ for: {prompt}")
            seconds[OFF] += plain_s
            seconds[speculate] += drafting_s
            tokens += len(plain.output_ids) - 1
            counts.update(drafted=drafting.drafted, accepted=drafting.accepted)
        for way, spent in seconds.items():
            speeds[way].append(tokens / spent)
    gains = [fast / slow for slow, fast in zip(*speeds.values(), strict=True)]
    cells = [
        name,
        *map(with_range, speeds.values()),
        with_range(gains, 2),
        f"{counts['accepted']} of {counts['drafted']}",
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a chat model")
    parser.add_argument("--text", type=Path, help="benchmark prompt lookup on tasks with passages from this file")
    parser.add_argument("--draft", help="benchmark this draft model on free prose, with sparse and dense decoding")
    parser.add_argument("--length", type=int, default=3, help="the draft length in the fixed-length runs")
    parser.add_argument("--new-tokens", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    engine = Engine.load(args.model)
    print("| | Without drafts, tokens/s | With them | Gain | Accepted |\n|---|---|---|---|---|")
    for name, prompts in tasks(args.text.read_text("utf-8")).items() if args.text else ():
        compare(engine, name, prompts, LOOKUP, args.new_tokens, args.rounds)
    if args.draft:
        compare(engine, "Sparse", [PROSE[0]], args.draft, args.new_tokens, args.rounds)
        dense = Engine(engine.name, engine.model, replace(engine.options, dense=True))
        for name, each in ("Sparse", engine), ("Dense", dense):
            each.step_costs = FixedLength(args.length)
            compare(each, f"{name}, {args.length} at a time", [PROSE[0]], args.draft, args.new_tokens, args.rounds)


if __name__ == "__main__":
    main()
