"""Text for `optimize` that needs no data set: the model's own prose, chat and code, and solved questions."""

import random
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice
from typing import Any
from uuid import uuid4

import numpy as np
import torch

from relufy.cache import cache_folder
from relufy.data.questions import CALIBRATION, KINDS, Dialogue
from relufy.engine.engine import Engine
from relufy.engine.sampling_params import SamplingParams
from relufy.models.fingerprint import digest, fingerprint
from relufy.progress import Progress

CACHE_VERSION = 1
WINDOW = 256
HELD_OUT_WINDOWS = 8
QUESTIONS_EVERY = 8  # One window in this many holds solved questions.
# A topic is the start of a page of prose, or a request. The held-out text has those at the end of each list.
_PROSE = [
    "The history of the town begins in",
    "She had not expected the letter, and",
    "In a study published last month, researchers",
    "The album was released in",
    "After the match, the coach said that",
    "The species was first described by",
    "I have been using this for about a year, and",
    "During the war, the regiment",
    "Shares fell on Tuesday after",
    "Die Stadt liegt am",
    "The court held that",
    "Born in 1921, he",
    "The second season of the series",
    "Construction of the line started in",
    "It was nearly midnight when",
    "The minister told reporters that",
]
_REQUESTS = [
    "Explain how vaccines work.",
    "Write an email that asks my landlord to mend the heating.",
    "A train goes 180 km in 2.5 hours. What is its speed? Show your steps.",
    "Plan three days in Lisbon for me.",
    "Translate into French: I would like a table for two.",
    "Tell me a story about a lighthouse.",
    "What are the pros and cons of renting a home?",
    "Why did the Roman Empire fall?",
]
_CODE = [
    "import os\nimport sys\n\n\ndef",
    "#include <stdio.h>\n\n",
    "export function",
    "from dataclasses import dataclass\n\n\nclass",
    "public class",
]
_MIX = "prose", "request", "prose", "code"


def tokens_of_text(tokens: int) -> int:
    """Return how many of the tokens to calibrate on are not solved questions."""
    return tokens - tokens // QUESTIONS_EVERY


def own_text(
    name: str, tokenizer: Any, length: int, tokens: int, seed: int, load: Callable[[], Engine], progress: Progress
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return windows to calibrate on, and held-out ones. They are kept in the user's cache."""
    windows = -(-tokens_of_text(tokens) // length)
    file = cache_folder() / "optimize" / f"{digest(CACHE_VERSION, fingerprint(name), length, windows, seed)}.npy"
    rows = None
    with suppress(OSError, ValueError, EOFError):
        rows = np.load(file)
    if rows is None:
        engine = load()
        openings = _openings(tokenizer, windows, False) + _openings(tokenizer, HELD_OUT_WINDOWS, True)
        rows = np.array(_sample(engine, openings, length, seed, progress), np.int64)
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(draft := file.with_suffix(f".{uuid4().hex}.npy"), rows)
        draft.replace(file)
    return list(torch.from_numpy(rows[:windows])), list(torch.from_numpy(rows[windows:]))


def with_questions(windows: list[torch.Tensor], tokenizer: Any, length: int, seed: int) -> list[torch.Tensor]:
    """Put windows of solved questions among the others, so that what sums and copying need is seen in use."""
    if tokenizer is None:
        return windows
    rng, dialogue, mixed = random.Random(seed), Dialogue(tokenizer), list(windows)
    for index in range(len(windows) // (QUESTIONS_EVERY - 1)):
        solved = [make(rng, CALIBRATION) for make in islice(cycle(KINDS.values()), index, index + length // 8)]
        mixed.insert(index * QUESTIONS_EVERY + 1, torch.tensor(dialogue.prompt(solved, "")[:length]))
    return mixed


def _openings(tokenizer: Any, count: int, held_out: bool) -> list[list[int]]:
    if tokenizer is None:
        return [[] for _ in range(count)]
    dialogue, topics = Dialogue(tokenizer), {}
    for kind, texts in ("prose", _PROSE), ("request", _REQUESTS), ("code", _CODE):
        cut = len(texts) - HELD_OUT_WINDOWS * _MIX.count(kind) // len(_MIX)
        topics[kind] = cycle(texts[cut:] if held_out else texts[:cut])
    chosen = ((kind, next(topics[kind])) for kind in islice(cycle(_MIX), count))
    return [dialogue.prompt([], text) if kind == "request" else tokenizer.encode(text) for kind, text in chosen]


def _sample(engine: Engine, openings: list[list[int]], length: int, seed: int, progress: Progress) -> list[list[int]]:
    sequences = []
    for index, opening in enumerate(openings):
        ids, own_seed = opening[: length // 2] or [0], zlib.crc32(f"{seed} {index}".encode())
        params = SamplingParams(length - len(ids), temperature=1.0, seed=own_seed, ignore_eos=True)
        sequences.append(engine.add_request(ids, params))
    while engine.step():
        progress("Sampling text", sum(len(each.ids) for each in sequences), length * len(sequences))
    engine.wait(sequences)
    return [each.ids for each in sequences]
