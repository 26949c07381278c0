"""Calibration text that needs no data set: what the model writes in each domain, and solved questions."""

import json
import math
import random
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

from relufy.cache import read_entry, write_entry
from relufy.data.domains import ByDomain, by_domain, calibration_prompts, held_out_prompts
from relufy.data.openings import CHAT
from relufy.data.questions import CALIBRATION, KINDS, Dialogue
from relufy.data.sampler import Request, open_sampler
from relufy.formats.translate import stop_ids_of
from relufy.hardware import Compute
from relufy.models.checkpoint.fingerprint import digest, fingerprint
from relufy.models.checkpoint.loading import open_blocks
from relufy.progress import Progress, Stages

METHOD_VERSION = 3  # Raise it when the same requests would give other text.
WINDOW = 256
QUESTIONS_EVERY = 8  # One window in this many holds solved questions.


def tokens_of_text(tokens: int) -> int:
    """Return how many of the calibration tokens are not solved questions."""
    return tokens - tokens // QUESTIONS_EVERY


def sample_by_domain(
    name: str,
    tokenizer: Any,
    length: int,
    tokens: int,
    seed: int,
    compute: Compute,
    scratch: Path | None,
    progress: Progress,
) -> tuple[list[torch.Tensor], ByDomain]:
    """Return calibration windows and held-out windows of a model's text, from the user's cache if it has them."""
    source, count = open_blocks(name), math.ceil(tokens / length)
    prompts = [*islice(cycle(calibration_prompts(tokenizer, length)), count), *held_out_prompts(tokenizer, length)]
    vocab, requests = source.config.vocab, []
    # After the end of a document, the model would start another in whichever domain it likes best.
    ends = [each for each in stop_ids_of(source.model, tokenizer) if each < vocab]
    for index, (domain, ids) in enumerate(prompts):
        known = [each for each in ids if each < vocab] or [0]  # A tokenizer may have ids that its model lacks.
        requests.append(Request(known, length, f"{seed} {index}", banned_ids=() if domain == CHAT else ends))
    key = digest(METHOD_VERSION, fingerprint(name), str(compute), tokenizer and len(tokenizer), repr(requests))
    if (entry := read_entry("optimize", key)) is None:
        stages = Stages("Sampling text", {"loading": 1, "sampling": 9}, progress)
        with open_sampler(name, tokenizer, compute, scratch, stages.of("loading")) as sample:
            rows = sample(requests, lambda done: stages.of("sampling")("", done, length * len(requests)))
        write_entry("optimize", key, entry := json.dumps(rows).encode())
    windows = list(map(torch.tensor, json.loads(entry)))
    return windows[:count], by_domain(prompts[count:], windows[count:])


def with_questions(windows: list[torch.Tensor], tokenizer: Any, length: int, seed: int) -> list[torch.Tensor]:
    """Mix in windows of solved questions, so that calibration sees the weights that arithmetic and copying use."""
    if tokenizer is None:
        return windows
    rng, dialogue, mixed = random.Random(seed), Dialogue(tokenizer), list(windows)
    for index in range(len(windows) // (QUESTIONS_EVERY - 1)):
        solved = [make(rng, CALIBRATION) for make in islice(cycle(KINDS.values()), index, index + length // 8)]
        mixed.insert(index * QUESTIONS_EVERY + 1, torch.tensor(dialogue.prompt(solved, "")[:length]))
    return mixed
