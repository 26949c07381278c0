"""Counting the available tokens, so that the learning rate schedule ends when the data does."""

import os
from collections.abc import Iterable

from relufy.counts import size_text
from relufy.data import hub
from relufy.data.corpus import Corpus
from relufy.data.shards import SampledShard, Shard
from relufy.data.windows import Windows
from relufy.errors import UserError
from relufy.progress import Progress
from relufy.text_options import SELF
from relufy.training.held_out import tokens_to_hold_out
from relufy.training.settings import ALL_TOKENS, Settings

CHUNK_TOKENS = 1 << 18
# Counting is skipped for remote data or a budget above QUICK_TOKENS, if the files have AMPLE_BYTES per token.
QUICK_TOKENS, AMPLE_BYTES = 10**7, 16
TYPICAL_BYTES = 4  # Per token, for the progress bar.
MOST_COUNTED_BYTES = 10**10  # Tokenizing this much takes hours.


def check_countable(corpus: Corpus, settings: Settings) -> None:
    """With `epochs` and no `tokens`, all of the data must be counted before the first step."""
    if settings.tokens != ALL_TOKENS:
        return
    if SELF in corpus.names:
        raise UserError("--data self has no end, so `epochs` alone cannot give the run's length. Give --tokens too.")
    if (size := _size(shard for source in corpus.sources.values() for shard in source.shards)) > MOST_COUNTED_BYTES:
        raise UserError(
            f"`epochs` alone needs a count of the data's tokens, but it has {size_text(size)}. Give --tokens too."
        )


def split_budget(windows: Windows, settings: Settings, progress: Progress) -> tuple[int, int]:
    """Return the tokens to train on, over all epochs, and the tokens to hold out."""
    available = count_available(windows, settings.tokens + settings.held_out_tokens, progress)
    held_out = tokens_to_hold_out(available, settings.tokens, settings.held_out_tokens)
    return min(settings.tokens, (settings.epochs or 1) * (available - held_out)), held_out


def count_available(windows: Windows, budget: int, progress: Progress) -> int:
    """Return the tokens in `windows`, up to `budget`. This consumes them, and every process must call it."""
    shards, expected = {shard for stream in windows.streams for shard in stream.shards}, budget
    if budget > QUICK_TOKENS or any(shard.remote for shard in shards):
        if (size := _size(shards)) >= AMPLE_BYTES * budget:
            return budget
        expected = size // TYPICAL_BYTES
    found = 0
    while count := windows.take_share(min(CHUNK_TOKENS, budget - found))[1]:
        found += count
        if found > CHUNK_TOKENS:
            progress("Counting tokens", found, min(budget, max(expected, found + 1)))
    if CHUNK_TOKENS < found < budget:
        progress("Counting tokens", found, found)
    return budget if found == budget - 1 else found  # A single leftover token forms no window.


def _size(shards: Iterable[Shard]) -> int:
    files = [shard for shard in shards if not isinstance(shard, SampledShard)]
    local = sum(os.path.getsize(shard.address) for shard in files if not shard.remote)
    return local + hub.total_bytes([shard.address for shard in files if shard.remote])
