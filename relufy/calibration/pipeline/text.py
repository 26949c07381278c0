"""Text for `optimize` that needs no data set: what the model writes in each domain, and solved questions."""

import json
import math
import random
import zlib
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import torch

from relufy.cache import read_entry, write_entry
from relufy.data.domains import ByDomain, Prompt, by_domain, calibration_prompts, held_out_prompts
from relufy.data.openings import CHAT
from relufy.data.questions import CALIBRATION, KINDS, Dialogue
from relufy.engine.engine import Engine
from relufy.engine.sampling.params import OFF, SamplingParams
from relufy.models.checkpoint.fingerprint import digest
from relufy.progress import Progress

METHOD_VERSION = 2  # Raise it when the same prompts would give other text, or the same text other work files.
WINDOW = 256
QUESTIONS_EVERY = 8  # One window in this many holds solved questions.
Rows = list[list[int]]


def tokens_of_text(tokens: int) -> int:
    """Return how many of the tokens to calibrate on are not solved questions."""
    return tokens - tokens // QUESTIONS_EVERY


class TextSampler:
    """Samples the calibration windows and the held-out windows together, as rows of token ids."""

    def __init__(self, tokenizer: Any, length: int, tokens: int, seed: int) -> None:
        self._length, self._seed, self._windows = length, seed, math.ceil(tokens / length)
        self._prompts = [*islice(cycle(calibration_prompts(tokenizer, length)), self._windows)]
        self._prompts += held_out_prompts(tokenizer, length)

    def cached(self, engine_key: str, load_engine: Callable[[], Engine], progress: Progress) -> Rows:
        """Return the rows, from the user's cache if it has them. `engine_key` covers all that decides the engine."""
        key = digest(engine_key, self._prompts, self._length, self._seed)
        if (entry := read_entry("optimize", key)) is None:
            write_entry("optimize", key, entry := json.dumps(self.sample(load_engine(), progress)).encode())
        return json.loads(entry)

    def sample(self, engine: Engine, progress: Progress) -> Rows:
        sequences = [self._request(engine, index, prompt) for index, prompt in enumerate(self._prompts)]
        while engine.step():
            progress("Sampling text", sum(len(each.ids) for each in sequences), self._length * len(sequences))
        engine.wait(sequences)
        return [each.ids for each in sequences]

    def split(self, rows: Rows) -> tuple[list[torch.Tensor], ByDomain]:
        """Return the calibration windows and the held-out ones."""
        windows, count = list(map(torch.tensor, rows)), self._windows
        return windows[:count], by_domain(self._prompts[count:], windows[count:])

    def _request(self, engine: Engine, index: int, prompt: Prompt) -> Any:
        manifest = engine.model.weights.manifest
        # A tokenizer may have ids that its model lacks.
        ids = [each for each in prompt.ids if each < manifest.usable_ids] or [0]
        # After the end of a document, the model would start another in whichever domain it likes best.
        ends = [] if prompt.domain == CHAT else manifest.stop_ids
        no_end = {each: -100.0 for each in ends if each < manifest.usable_ids} or None
        seed = zlib.crc32(f"{self._seed} {index}".encode())
        params = SamplingParams(
            self._length - len(ids), temperature=1.0, seed=seed, ignore_eos=True, logit_bias=no_end, speculate=OFF
        )
        return engine.add_request(ids, params)


def with_questions(windows: list[torch.Tensor], tokenizer: Any, length: int, seed: int) -> list[torch.Tensor]:
    """Put windows of solved questions among the others, so that what sums and copying need is seen in use."""
    if tokenizer is None:
        return windows
    rng, dialogue, mixed = random.Random(seed), Dialogue(tokenizer), list(windows)
    for index in range(len(windows) // (QUESTIONS_EVERY - 1)):
        solved = [make(rng, CALIBRATION) for make in islice(cycle(KINDS.values()), index, index + length // 8)]
        mixed.insert(index * QUESTIONS_EVERY + 1, torch.tensor(dialogue.prompt(solved, "")[:length]))
    return mixed
