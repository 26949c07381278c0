"""`--data self`: text sampled from the original model, and cached.

A quarter of it starts from openings in code and in other languages than English. Half of a chat model's is chat.
"""

import math
import zlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from relufy.cache import read_entry, write_entry
from relufy.data.domains import calibration_prompts, held_out_prompts
from relufy.data.openings import CHAT, ENGLISH
from relufy.data.shards import SampledShard, Shard
from relufy.errors import NotFinite, UserError
from relufy.hardware import Compute, check_room
from relufy.models.checkpoint.fingerprint import digest, fingerprint
from relufy.models.checkpoint.loading import load_config, load_model
from relufy.models.checkpoint.originals import find_original
from relufy.models.cost import count_weights
from relufy.models.families.table import family_of
from relufy.models.history import History
from relufy.models.tokenizer.chat_template import DATA_DATE, ChatTemplate
from relufy.models.tokenizer.loading import has_tokenizer, load_tokenizer
from relufy.progress import Progress

KEY_VERSION = 1  # Training runs store a hash of this, so raising it stops them from resuming.
METHOD_VERSION = 2  # Raise it when the same prompts would give other text.
SAMPLE_TOKENS = 256
# Samples drawn at once, and cached together. Measuring needs little text; training wants the larger batch's speed.
BATCHES = {"train": 32, "held-out": 16}
# After this many batches the openings are cut short, since a long training run would learn them by heart.
BATCHES_OF_WHOLE_OPENINGS, SHORT_OPENING = 4, 24
_MARK = "QUESTION0GOES0HERE"
# One sample. It is sent the id that the model drew, and yields the one that goes in: that, or the template's.
Row = Generator[int, int, None]


class SampledText:
    """The text of the model that `model` was made from."""

    def __init__(self, model: str, history: History) -> None:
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
        load, count, shards = cache(partial(self._load, compute)), math.ceil(tokens / math.prod(shape)), list[Shard]()

        def report(position: int) -> None:
            progress(f"Sampling {split} text", (len(shards) * shape[1] + position) * shape[0], count * math.prod(shape))

        for index in range(count):
            name = f"{split}-{seed}-{index}.npy"
            if (entry := read_entry("self", f"{key}-{name}")) is None:
                generator = torch.Generator(compute.device).manual_seed(zlib.crc32(name.encode()))
                entry = self._sample(load(), shape[0], _for_batch(openings, index, shape[0]), generator, report)
                write_entry("self", f"{key}-{name}", entry)
            shards.append(SampledShard(name, np.frombuffer(entry, np.int32).reshape(shape)))
        return shards

    def _openings(self, split: str) -> list[list[int]]:
        """Return the prompts of the domains that a model seldom writes in unprompted."""
        prompts = (held_out_prompts if split == "held-out" else calibration_prompts)(self._tokenizer, self._length)
        return [ids for domain, ids in prompts if ids and domain not in (ENGLISH, CHAT)]

    def _load(self, compute: Compute) -> Any:
        needs = {"sampling its own text": count_weights(self._config) * compute.dtype.itemsize}
        check_room(compute.device, needs, "Give --data your own text.")
        return load_model(self._original, dtype=compute.dtype, device=str(compute.device))

    def _sample(
        self,
        model: Any,
        count: int,
        openings: dict[int, list[int]],
        generator: torch.Generator,
        progress: Callable[[int], None],
    ) -> bytes:
        """Return [count, length] ids in int32. `openings` has the prompts of some rows, by their index."""
        config, chat, device = self._config, self._chat, model.device
        rows = [
            chat.row() if chat and row // 2 % 2 else _plain_row(config, openings.get(row, [])) for row in range(count)
        ]
        # After the end of a document, the model would start another in whichever domain it likes best.
        bias = torch.zeros(count, config.vocab_size, device=device)
        for row in openings:
            bias[row, _end_ids(config)] = -math.inf
        ids, past = [[next(row) for row in rows]], dict[str, Any]()
        for position in range(1, self._length):
            if (highest := max(ids[-1])) >= config.vocab_size:
                raise UserError(f"The chat template of {self._original} has the id {highest}, which its model lacks.")
            drawn, past = _next_tokens(model, torch.tensor(ids[-1], device=device), past, bias, generator)
            ids.append([row.send(token) for row, token in zip(rows, drawn.tolist(), strict=True)])
            progress(position + 1)
        return np.array(ids, np.int32).T.tobytes()


def _for_batch(openings: list[list[int]], batch: int, rows: int) -> dict[int, list[int]]:
    """Return the openings of a batch by row. Rows go in pairs, which make up one window of the default length."""
    opened = [row for row in range(rows) if row // 2 % 4 == 2] if openings else []
    most = None if batch < BATCHES_OF_WHOLE_OPENINGS else SHORT_OPENING
    return {row: openings[turn % len(openings)][:most] for turn, row in enumerate(opened, batch * len(opened))}


def _end_ids(config: Any) -> list[int]:
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    return [token for token in ends if token is not None and token < config.vocab_size]


def _plain_row(config: Any, opening: list[int]) -> Row:
    starts = config.bos_token_id, *_end_ids(config), 0
    start = next(token for token in starts if token is not None and token < config.vocab_size)
    for token in [start, *(each for each in opening if each != start and each < config.vocab_size)]:
        drawn = yield token
    while True:
        drawn = yield drawn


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

    def row(self) -> Row:
        for token in self.opening:
            drawn = yield token
        for _ in range(self.longest_turn):
            if drawn in self.special:
                break
            drawn = yield drawn
        for token in self.to_reply:
            drawn = yield token
        while True:
            drawn = yield drawn


@torch.inference_mode()
def _next_tokens(
    model: Any, last: torch.Tensor, cache: dict[str, Any], bias: torch.Tensor, generator: torch.Generator
) -> tuple[torch.Tensor, dict[str, Any]]:
    output = model(last[:, None], use_cache=True, **cache)
    # Inverting the cumulative sum takes one random number a row, where torch.multinomial takes one a logit.
    cumulative = (output.logits[:, -1].float() + bias).softmax(-1).cumsum(-1)
    if not cumulative[:, -1].isfinite().all():
        raise NotFinite("A logit of the original model")
    draw = torch.rand(len(last), 1, generator=generator, device=last.device) * cumulative[:, -1:]
    # transformers is renaming the cache; it takes it back under the name that it gives it.
    return torch.searchsorted(cumulative, draw)[:, 0], {key: output[key] for key in output if key != "logits"}
