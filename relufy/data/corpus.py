"""Everything that --data names, checked before any weights load."""

import logging
import random
from collections.abc import Sequence

import torch

from relufy.data.readers import check_shards
from relufy.data.sampled import sampled_shards
from relufy.data.shards import Shard, find_shards
from relufy.data.windows import TokenStream, Windows, count_tokens
from relufy.errors import UserError
from relufy.hardware import Compute
from relufy.models.tokenizer import has_tokenizer, load_tokenizer
from relufy.progress import Progress
from relufy.runtime.outline import outline_of

SELF = "self"
DEFAULT_SEQ_LEN = 512
log = logging.getLogger(__name__)


def window_length(context: int, seq_len: int | None) -> int:
    if seq_len and seq_len > context:
        raise UserError(f"--seq-len {seq_len} is past the model's context of {context} tokens. Lower it.")
    return seq_len or min(DEFAULT_SEQ_LEN, context)


class Corpus:
    def __init__(self, model: str, names: Sequence[str], column: str | None, seq_len: int | None) -> None:
        outline = outline_of(model)
        self.seq_len = window_length(outline.shape.context, seq_len)
        self.names, self._column, self._original = list(names), column, outline.history.original
        self.files = {name: find_shards(name) for name in names if name != SELF}
        for shards in self.files.values():
            check_shards(shards, column)
        self.tokenizer = load_tokenizer(model) if self.files or has_tokenizer(model) else None

    def shards(
        self, split: str, tokens: int, seed: int, compute: Compute, progress: Progress, *, shuffle: bool = False
    ) -> list[list[Shard]]:
        """The files of each source. `split` and `tokens` say which `self` text to sample, and how much."""
        sources = []
        for name in self.names:
            if name == SELF:
                sources.append(sampled_shards(self._original, split, tokens, seed, compute, progress))
            else:
                sources.append(list(self.files[name]))
                if shuffle:
                    random.Random(seed).shuffle(sources[-1])
        return sources

    def streams(self, sources: list[list[Shard]], lanes: int = 1) -> list[TokenStream]:
        """Each source, dealt into lanes. A lane has files of its own, or if there are too few, its part of one."""
        streams = []
        for lane in range(lanes):
            for shards in sources:
                sharers = range(lane % len(shards), lanes, len(shards))
                own, part = shards[lane % len(shards) :: lanes], (sharers.index(lane), len(sharers))
                streams.append(TokenStream(own, self.tokenizer, self._column, part))
        return streams

    def windows(self, split: str, tokens: int, seed: int, compute: Compute, progress: Progress) -> Windows:
        """Open the data at its start, to be read in order."""
        return Windows(self.streams(self.shards(split, tokens, seed, compute, progress)), self.seq_len)

    def read(self, split: str, tokens: int, seed: int, compute: Compute, progress: Progress) -> list[torch.Tensor]:
        """The first `tokens` ids, in order."""
        windows = self.windows(split, tokens, seed, compute, progress).take(tokens)
        self.check_enough(count_tokens(windows), tokens)
        return windows

    def check_enough(self, found: int, wanted: int) -> None:
        if not found:
            raise UserError(f"{', '.join(self.names)} holds too little text: not even two tokens.")
        if found < wanted - 1:
            log.warning(f"The data ends after {found:,} tokens, short of the {wanted:,} asked for.")
