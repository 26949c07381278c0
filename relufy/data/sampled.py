"""`--data self`: text sampled from the original model, and cached.

A quarter of it starts from openings in code and in other languages than English. Half of a chat model's is chat.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from relufy.cache import read_entry, write_entry
from relufy.data.domains import calibration_prompts, held_out_prompts
from relufy.data.openings import CHAT, ENGLISH
from relufy.data.sampler import Request, Sampler, open_sampler
from relufy.data.shards import SampledShard, Shard
from relufy.errors import UserError
from relufy.hardware import Compute
from relufy.models.checkpoint.fingerprint import digest, fingerprint
from relufy.models.checkpoint.loading import load_config
from relufy.models.checkpoint.originals import find_original
from relufy.models.families.table import family_of
from relufy.models.history import History
from relufy.models.tokenizer.chat_template import DATA_DATE, ChatTemplate
from relufy.models.tokenizer.loading import has_tokenizer, load_tokenizer
from relufy.progress import Progress

KEY_VERSION = 1  # Training runs store a hash of this, so raising it stops them from resuming.
METHOD_VERSION = 3  # Raise it when the same prompts would give other text.
SAMPLE_TOKENS = 256
# Samples drawn at once, and cached together. Measuring needs little text, and training needs a large batch's speed.
BATCHES = {"train": 32, "held-out": 16}
# After this many batches the openings are cut short, since a long training run would memorize them.
BATCHES_OF_WHOLE_OPENINGS, SHORT_OPENING = 4, 24
_MARK = "QUESTION0GOES0HERE"


class SampledText:
    """The text of the model that `model` was made from."""

    def __init__(self, model: str, history: History, scratch: Path | None = None) -> None:
        self._scratch = scratch
        try:
            self._original = find_original(history, model)
            self._config = load_config(self._original)
        except UserError as error:
            raise UserError(
                f"--data self samples from the original model. {error} Or give --data your own text."
            ) from error
        self._length = min(SAMPLE_TOKENS, family_of(self._config).config.context)
        self._tokenizer = load_tokenizer(self._original) if has_tokenizer(self._original) else None
        self._chat = _ChatFrame.of(self._tokenizer, self._length)

    def key(self, compute: Compute) -> str:
        """Return a hash of the model that writes the text, and of how it computes. A training run is known by it."""
        how = KEY_VERSION, BATCHES, self._length, repr(self._chat), str(compute.dtype), compute.device.type
        return digest(fingerprint(self._original), *how)

    def shards(self, split: str, tokens: int, seed: int, compute: Compute, progress: Progress) -> list[Shard]:
        """Return batches with `tokens` ids or more. The splits are drawn apart, so none is measured and trained on."""
        shape, openings = (BATCHES[split], self._length), self._openings(split)
        key = digest(METHOD_VERSION, self.key(compute), openings, _end_ids(self._config))
        count, shards = math.ceil(tokens / math.prod(shape)), list[Shard]()

        def report(done: int) -> None:
            progress(f"Sampling {split} text", len(shards) * math.prod(shape) + done, count * math.prod(shape))

        with ExitStack() as stack:
            opening = partial(open_sampler, self._original, self._tokenizer, compute, self._scratch, progress)
            sampler = cache(lambda: stack.enter_context(opening()))
            for index in range(count):
                name = f"{split}-{seed}-{index}.npy"
                if (entry := read_entry("self", f"{key}-{name}")) is None:
                    rows = self._sample(sampler(), name, shape[0], _for_batch(openings, index, shape[0]), report)
                    write_entry("self", f"{key}-{name}", entry := np.array(rows, np.int32).tobytes())
                shards.append(SampledShard(name, np.frombuffer(entry, np.int32).reshape(shape)))
        return shards

    def _openings(self, split: str) -> list[list[int]]:
        """Return the prompts of the domains that a model seldom writes in unprompted."""
        prompts = (held_out_prompts if split == "held-out" else calibration_prompts)(self._tokenizer, self._length)
        return [ids for domain, ids in prompts if ids and domain not in (ENGLISH, CHAT)]

    def _sample(
        self, sample: Sampler, seed: str, count: int, openings: dict[int, list[int]], report: Callable[[int], None]
    ) -> list[list[int]]:
        """Return `count` rows of ids. `openings` has the prompts of some rows, by their index."""
        config, chat, length = self._config, self._chat, self._length
        prompts = {row: _plain_prompt(config, openings.get(row, [])) for row in range(count)}
        if chat:
            if (highest := max(chat.opening + chat.to_reply)) >= config.vocab_size:
                raise UserError(f"The chat template of {self._original} has the id {highest}, which its model lacks.")
            rows, opening = [row for row in range(count) if row // 2 % 2], chat.opening[: length - 1]
            stops = [each for each in chat.special if each < config.vocab_size]
            turn_length = min(len(opening) + chat.longest_turn, length)
            turns = sample([Request(opening, turn_length, f"{seed} {row} turn", stops) for row in rows], lambda _: None)
            prompts |= {row: turn + chat.to_reply for row, turn in zip(rows, turns, strict=True)}
        # After the end of a document, the model would start another in whichever domain it likes best.
        requests = [
            Request(
                prompt[: length - 1], length, f"{seed} {row}", banned_ids=_end_ids(config) if row in openings else ()
            )
            for row, prompt in prompts.items()
        ]
        return sample(requests, report)


def _for_batch(openings: list[list[int]], batch: int, rows: int) -> dict[int, list[int]]:
    """Return the openings of a batch by row. Rows go in pairs, which make up one window of the default length."""
    opened = [row for row in range(rows) if row // 2 % 4 == 2] if openings else []
    most = None if batch < BATCHES_OF_WHOLE_OPENINGS else SHORT_OPENING
    return {row: openings[turn % len(openings)][:most] for turn, row in enumerate(opened, batch * len(opened))}


def _end_ids(config: Any) -> list[int]:
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    return [token for token in ends if token is not None and token < config.vocab_size]


def _plain_prompt(config: Any, opening: list[int]) -> list[int]:
    starts = config.bos_token_id, *_end_ids(config), 0
    start = next(token for token in starts if token is not None and token < config.vocab_size)
    return [start, *(each for each in opening if each != start and each < config.vocab_size)]


@dataclass(frozen=True)
class _ChatFrame:
    """The template's ids around a user's turn. The model writes that turn too, and then its own reply."""

    opening: list[int]
    to_reply: list[int]
    special: list[int]
    longest_turn: int

    @staticmethod
    def of(tokenizer: Any, length: int) -> "_ChatFrame | None":
        if tokenizer is None or not tokenizer.chat_template:
            return None
        template = ChatTemplate(tokenizer, DATA_DATE)
        text = template.render([{"role": "user", "content": _MARK}], open_reply=True)
        opening, _, to_reply = (tokenizer.encode(part, add_special_tokens=False) for part in text.partition(_MARK))
        special = [token for token, added in tokenizer.added_tokens_decoder.items() if added.special]
        special += [end] if (end := template.turn_end()) is not None and end not in special else []
        return _ChatFrame(opening, to_reply, special, length // 4) if opening and to_reply else None
