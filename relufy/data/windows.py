"""Packing documents end to end into windows of token ids, from a position that can be saved."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import groupby, islice
from typing import Any, Protocol

import numpy as np
import torch

from relufy.data.readers import read_pieces
from relufy.data.shards import Shard
from relufy.models.tokenizer import encode_chat, leading_token


@dataclass
class Position:
    shard: int = 0
    piece: int = 0
    token: int = 0


class TokenStream:
    """The ids of one --data source, with EOS between documents. `part` (k, n) takes every nth piece, from the kth."""

    def __init__(self, shards: list[Shard], tokenizer: Any, column: str | None, part: tuple[int, int] = (0, 1)) -> None:
        self.shards, self._tokenizer, self._column, self._part = shards, tokenizer, column, part
        self._bos = None if tokenizer is None else leading_token(tokenizer)
        self.seek(Position())

    def seek(self, position: Position) -> None:
        self.position = position
        self._pieces = self._encoded_pieces(position.shard, position.piece)
        self._ids: list[int] | None = None

    def window(self, length: int) -> list[int]:
        """The next `length` ids, or all that are left. Exactly one BOS leads them if the model expects it."""
        ids = self._take(1)
        if ids and self._bos not in (None, ids[0]):
            ids.insert(0, self._bos)  # type: ignore[arg-type]
        return ids + self._take(length - len(ids))

    def _take(self, count: int) -> list[int]:
        taken: list[int] = []
        while len(taken) < count:
            if self._ids is None or self.position.token >= len(self._ids):
                if (following := next(self._pieces, None)) is None:
                    break
                token = self.position.token if self._ids is None else 0
                shard, piece, self._ids = following
                self.position = Position(shard, piece, token)
            part = self._ids[self.position.token : self.position.token + count - len(taken)]
            self.position.token += len(part)
            taken += part
        return taken

    def _encoded_pieces(self, first_shard: int, first_piece: int) -> Iterator[tuple[int, int, list[int]]]:
        part, parts = self._part
        for index, shard in islice(enumerate(self.shards), first_shard, None):
            if shard.format == "npy":
                yield index, 0, np.array_split(np.load(shard.address), parts)[part].ravel().tolist()
                continue
            starts_document = True
            for number, piece in enumerate(read_pieces(shard, self._column)):
                if number % parts == part and (index > first_shard or number >= first_piece):
                    yield index, number, self._encode(piece.content, starts_document, piece.ends_document)
                starts_document = piece.ends_document

    def _encode(self, content: str | list[dict[str, str]], starts: bool, ends: bool) -> list[int]:
        if isinstance(content, str):
            ids = self._tokenizer.encode(content, add_special_tokens=False, verbose=False)
        else:
            ids = encode_chat(self._tokenizer, content, open_reply=False)
        eos = self._tokenizer.eos_token_id
        if starts and self._bos not in (None, eos, *ids[:1]):
            ids.insert(0, self._bos)
        return [*ids, eos] if ends and eos is not None else ids


class Readers(Protocol):
    """The processes that share the reading."""

    rank: int
    count: int

    def total(self, values: Sequence[float]) -> list[float]: ...


class _Alone:
    rank, count = 0, 1

    def total(self, values: Sequence[float]) -> list[float]:
        return list(values)


class Windows:
    """Windows from several streams in turn, so that a small budget sees them all.

    Each process reads its own streams and no others. Which windows make a batch does not depend on their number.
    """

    def __init__(self, streams: list[TokenStream], length: int, readers: Readers | None = None) -> None:
        self.streams, self.length, self._readers = streams, length, readers or _Alone()
        self._turn = 0

    def take(self, tokens: int) -> list[torch.Tensor]:
        return self.take_share(tokens)[0]

    def take_share(self, tokens: int) -> tuple[list[torch.Tensor], int]:
        """This process's windows, and the ids in those of all: `tokens`, or fewer if the data ends."""
        windows, dry, left = [], set[int](), tokens
        while left >= 2 and len(dry) < len(self.streams):  # a window of one id predicts nothing
            turns = self._turns(left, dry)
            read = [self.streams[stream].window(length) if self._owns(stream) else [] for stream, length in turns]
            windows += [torch.tensor(ids) for ids in read if len(ids) >= 2]
            for (stream, length), found in zip(turns, self._readers.total([len(ids) for ids in read]), strict=True):
                left -= int(found) if found >= 2 else 0
                if found < length:
                    dry.add(stream)
        return windows, tokens - left

    def _turns(self, tokens: int, dry: set[int]) -> list[tuple[int, int]]:
        """Which stream to ask for how many ids. None comes twice, since it may run dry."""
        turns = []
        for _ in self.streams:
            if tokens < 2:
                break
            if self._turn not in dry:
                turns.append((self._turn, min(self.length, tokens)))
                tokens -= turns[-1][1]
            self._turn = (self._turn + 1) % len(self.streams)
        return turns

    def _owns(self, stream: int) -> bool:
        return stream % self._readers.count == self._readers.rank

    def state(self) -> dict[str, Any]:
        """Of all the streams, whoever reads them."""
        own = [part * self._owns(index) for index, each in enumerate(self.streams) for part in astuple(each.position)]
        positions = np.reshape(self._readers.total(own), (len(self.streams), -1))
        return {"turn": self._turn, "positions": positions.astype(int).tolist()}

    def restore(self, state: dict[str, Any]) -> None:
        self._turn = state["turn"]
        for stream, position in zip(self.streams, state["positions"], strict=True):
            stream.seek(Position(*position))


def count_tokens(windows: Sequence[torch.Tensor]) -> int:
    return sum(window.numel() for window in windows)


def batches(windows: Sequence[torch.Tensor], tokens: int) -> list[torch.Tensor]:
    """Stack neighbours of equal length, up to `tokens` ids a batch. Nothing is ever padded."""
    return [
        batch
        for length, equal in groupby(windows, key=len)
        for batch in torch.stack(list(equal)).split(max(1, tokens // length))
    ]
