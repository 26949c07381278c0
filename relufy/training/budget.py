"""Counting the available tokens, so that the learning rate schedule ends when the data does."""

import os

from relufy.data import hub
from relufy.data.windows import Windows
from relufy.progress import Progress

CHUNK_TOKENS = 1 << 18
# Counting is skipped for remote data or a budget above QUICK_TOKENS, if the files have AMPLE_BYTES per token.
QUICK_TOKENS, AMPLE_BYTES = 10**7, 16


def count_available(windows: Windows, budget: int, progress: Progress) -> int:
    """Return the tokens in `windows`, up to `budget`. This consumes them, and every process must call it."""
    shards = {shard for stream in windows.streams for shard in stream.shards}
    remote = [shard.address for shard in shards if shard.remote]
    if remote or budget > QUICK_TOKENS:
        size = hub.total_bytes(remote) + sum(os.path.getsize(shard.address) for shard in shards if not shard.remote)
        if size >= AMPLE_BYTES * budget:
            return budget
    found = 0
    while count := windows.take_share(min(CHUNK_TOKENS, budget - found))[1]:
        found += count
        if found > CHUNK_TOKENS:
            progress("Counting tokens", found, budget)
    if CHUNK_TOKENS < found < budget:
        progress("Counting tokens", budget, budget)
    return budget if found == budget - 1 else found  # A single leftover token forms no window.
