"""`--data self`: text sampled from the original model, and cached. Half of a chat model's is chat."""

import math
import zlib
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch

from relufy.cache import cache_folder
from relufy.data.shards import Shard
from relufy.errors import NotFinite, UserError
from relufy.hardware import Compute, check_room
from relufy.models.chat_template import DATA_DATE, ChatTemplate
from relufy.models.checkpoint import load_config, load_model
from relufy.models.cost import count_weights
from relufy.models.families import family_of
from relufy.models.fingerprint import digest, fingerprint
from relufy.models.history import History
from relufy.models.originals import find_original
from relufy.models.tokenizer import has_tokenizer, load_tokenizer
from relufy.progress import Progress

CACHE_VERSION = 1
SAMPLE_TOKENS = 256
# Samples drawn at once, and kept in one file. Measuring needs little text; training wants the larger batch's speed.
BATCHES = {"train": 32, "held-out": 16}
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
        self._chat = _ChatFrame.of(self._original, self._length)

    def key(self, compute: Compute) -> str:
        """Return a hash of all that decides the text, other than its split and its seed."""
        how = CACHE_VERSION, BATCHES, self._length, repr(self._chat), str(compute.dtype), compute.device.type
        return digest(fingerprint(self._original), *how)

    def shards(self, split: str, tokens: int, seed: int, compute: Compute, progress: Progress) -> list[Shard]:
        """Return files with `tokens` ids or more. The splits are drawn apart, so none is measured and trained on."""
        folder, shape = cache_folder() / "self" / self.key(compute), (BATCHES[split], self._length)
        files = [folder / f"{split}-{seed}-{index}.npy" for index in range(math.ceil(tokens / math.prod(shape)))]
        if missing := [file for file in files if not _is_whole(file, shape)]:
            self._sample(missing, shape, compute, partial(progress, f"Sampling {split} text"))
        return [Shard(str(file)) for file in files]

    def _sample(
        self, files: list[Path], shape: tuple[int, int], compute: Compute, progress: Callable[[int, int], None]
    ) -> None:
        config, chat = self._config, self._chat
        needs = {"sampling its own text": count_weights(config) * compute.dtype.itemsize}
        check_room(compute.device, needs, "Give --data your own text.")
        model = load_model(self._original, dtype=compute.dtype, device=str(compute.device))
        files[0].parent.mkdir(parents=True, exist_ok=True)
        for index, file in enumerate(files):
            generator = torch.Generator(compute.device).manual_seed(zlib.crc32(file.name.encode()))
            # In pairs, which make up one window of the default length.
            rows = [chat.row() if chat and row // 2 % 2 else _plain_row(config) for row in range(shape[0])]
            ids, cache = [[next(row) for row in rows]], dict[str, Any]()
            for position in range(1, shape[1]):
                if (highest := max(ids[-1])) >= config.vocab_size:
                    raise UserError(
                        f"The chat template of {self._original} has the id {highest}, which its model lacks."
                    )
                drawn, cache = _next_tokens(model, torch.tensor(ids[-1], device=compute.device), cache, generator)
                ids.append([row.send(token) for row, token in zip(rows, drawn.tolist(), strict=True)])
                progress((index * shape[1] + position + 1) * shape[0], len(files) * math.prod(shape))
            draft = file.with_suffix(f".{uuid4().hex}.npy")
            np.save(draft, np.array(ids, np.int32).T)
            draft.replace(file)


def _is_whole(file: Path, shape: tuple[int, int]) -> bool:
    with suppress(OSError, ValueError, EOFError):
        return np.load(file, mmap_mode="r").shape == shape
    return False


def _plain_row(config: Any) -> Row:
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    drawn = next(token for token in (config.bos_token_id, *ends, 0) if token is not None and token < config.vocab_size)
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
    def of(original: str, length: int) -> "_ChatFrame | None":
        if not has_tokenizer(original) or not (tokenizer := load_tokenizer(original)).chat_template:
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
    model: Any, last: torch.Tensor, cache: dict[str, Any], generator: torch.Generator
) -> tuple[torch.Tensor, dict[str, Any]]:
    output = model(last[:, None], use_cache=True, **cache)
    # Inverting the cumulative sum takes one random number a row, where torch.multinomial takes one a logit.
    cumulative = output.logits[:, -1].float().softmax(-1).cumsum(-1)
    if not cumulative[:, -1].isfinite().all():
        raise NotFinite("A logit of the original model")
    draw = torch.rand(len(last), 1, generator=generator, device=last.device) * cumulative[:, -1:]
    # transformers is renaming the cache; it takes it back under the name that it gives it.
    return torch.searchsorted(cumulative, draw)[:, 0], {key: output[key] for key in output if key != "logits"}
