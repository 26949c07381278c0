"""Packs documents end to end into windows of token ids, with a resumable position."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch

from relufy.data.stream import Position, TokenStream
from relufy.errors import JobStopped, UserError


class Readers(Protocol):
    """The group of processes that read the data together."""

    rank: int
    count: int

    def total(self, values: Sequence[float]) -> list[float]: ...


class _SingleProcess:
    rank, count = 0, 1

    def total(self, values: Sequence[float]) -> list[float]:
        return list(values)


class Windows:
    """Takes windows from several streams in round-robin order, so that even a small token budget covers all of them.

    Each process reads only its own streams. The contents of a batch do not depend on the number of processes.
    """

    def __init__(self, streams: list[TokenStream], length: int, readers: Readers | None = None) -> None:
        self.streams = streams
        self.length = length
        self._readers = readers or _SingleProcess()
        self._turn, self.epoch, self._epochs = 0, 0, 1

    def repeat(self, epochs: int) -> None:
        """Read everything from the current position on `epochs` times."""
        self._epochs = epochs
        for stream in self.streams:
            stream.origin = replace(stream.position)

    def take(self, tokens: int) -> list[torch.Tensor]:
        return self.take_share(tokens)[0]

    def take_share(self, tokens: int) -> tuple[list[torch.Tensor], int]:
        """Return this process's windows and the token count across all processes: `tokens`, or fewer if the data ends.

        If any process fails to read, all of them raise and the position is rolled back, so that it can still be saved.
        """
        turn, epoch = self._turn, self.epoch
        positions = [replace(stream.position) for stream in self.streams]
        try:
            return self._read(tokens)
        except (UserError, JobStopped):
            self.restore({"turn": turn, "epoch": epoch, "positions": map(astuple, positions)})
            raise

    def _read(self, tokens: int) -> tuple[list[torch.Tensor], int]:
        windows = []
        exhausted = set[int]()
        remaining = tokens
        while remaining >= 2:  # A one-token window has no prediction target.
            if len(exhausted) == len(self.streams):
                if self.epoch + 1 == self._epochs:
                    break
                self._begin_next_epoch()
                exhausted.clear()
            reads = self._plan_reads(remaining, exhausted)
            try:
                read = [self.streams[stream].window(length) if self._owns(stream) else [] for stream, length in reads]
            except (UserError, JobStopped):
                self._readers.total([1, *[0] * len(reads)])
                raise
            failures, *lengths = self._readers.total([0, *map(len, read)])
            if failures:
                raise JobStopped("Another process could not read its data.")
            windows += [torch.tensor(ids) for ids in read if len(ids) >= 2]
            for (stream, length), found in zip(reads, lengths, strict=True):
                remaining -= int(found) if found >= 2 else 0
                if found < length:
                    exhausted.add(stream)
        return windows, tokens - remaining

    def _begin_next_epoch(self) -> None:
        self.epoch += 1
        for stream in self.streams:
            stream.seek(replace(stream.position, shard=0, piece=0, token=0), self.epoch)

    def _plan_reads(self, tokens: int, exhausted: set[int]) -> list[tuple[int, int]]:
        """Return the (stream, length) reads of one round. A stream appears at most once, because it may run out."""
        reads = []
        for _ in self.streams:
            if tokens < 2:
                break
            if self._turn not in exhausted:
                reads.append((self._turn, min(self.length, tokens)))
                tokens -= reads[-1][1]
            self._turn = (self._turn + 1) % len(self.streams)
        return reads

    def _owns(self, stream: int) -> bool:
        return stream % self._readers.count == self._readers.rank

    def state(self) -> dict[str, Any]:
        """Return the positions of all streams, including those that other processes read."""
        own = [part * self._owns(index) for index, each in enumerate(self.streams) for part in astuple(each.position)]
        positions = np.reshape(self._readers.total(own), (len(self.streams), -1))
        return {"turn": self._turn, "epoch": self.epoch, "positions": positions.astype(int).tolist()}

    def restore(self, state: dict[str, Any]) -> None:
        self._turn, self.epoch = state["turn"], state.get("epoch", 0)  # Runs before version 5 had one epoch.
        for stream, position in zip(self.streams, state["positions"], strict=True):
            stream.seek(Position(*position), self.epoch)


def count_tokens(windows: Sequence[torch.Tensor]) -> int:
    return sum(window.numel() for window in windows)


def batches(windows: Sequence[torch.Tensor], tokens: int) -> list[torch.Tensor]:
    """Stack adjacent windows of equal length into batches of up to `tokens` tokens, without padding."""
    return [
        batch
        for length, equal in groupby(windows, key=len)
        for batch in torch.stack(list(equal)).split(max(1, tokens // length))
    ]
