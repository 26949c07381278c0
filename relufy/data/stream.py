"""A resumable stream of token ids from a list of files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from relufy.data.documents import Chat
from relufy.data.readers import Piece, read_pieces, split_text
from relufy.data.shards import SampledShard, Shard
from relufy.data.shuffling import shuffled
from relufy.errors import UserError
from relufy.models.tokenizer.chat_template import DATA_DATE, ChatTemplate
from relufy.models.tokenizer.loading import leading_token


@dataclass
class Position:
    shard: int = 0
    piece: int = 0  # Blank rows are not numbered.
    token: int = 0
    documents: int = 0  # The number of documents started so far.
    blank_rows: int = 0


class Encoder:
    """Tokenizes pieces for a model with `vocab` embeddings, adding BOS and EOS around each document."""

    def __init__(self, tokenizer: Any, vocab: int) -> None:
        self._tokenizer = tokenizer
        self._vocab = vocab
        self.bos = None if tokenizer is None else leading_token(tokenizer)

    def ids(self, piece: Piece, starts_document: bool) -> Iterator[int]:
        """Yield the token ids of a piece. A long chat is tokenized lazily, only as far as it is read."""
        encode: Callable[[str], list[int]] = partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        parts: Any = [piece]
        if isinstance(piece.content, Chat):
            text, encode = self._template.prepare(piece.content.messages, open_reply=False, tools=piece.content.tools)
            _check_all_rendered(piece.content, text)
            parts = split_text(text)
        eos = self._tokenizer.eos_token_id
        for index, part in enumerate(parts):
            ids = encode(part.content)
            needs_bos = starts_document and not index and self.bos not in (None, eos, *ids[:1])
            yield from self._check_vocabulary([self.bos, *ids] if needs_bos and self.bos is not None else ids)
        yield from self._check_vocabulary([eos] if piece.ends_document and eos is not None else [])

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, DATA_DATE)

    def _check_vocabulary(self, ids: list[int]) -> list[int]:
        if (highest := max(ids, default=0)) >= self._vocab:
            raise UserError(
                f"It has the token {self._tokenizer.convert_ids_to_tokens(highest)!r}, whose id {highest} is outside "
                f"the model's vocabulary of {self._vocab}. Take it out of the data, or resize the model's embeddings."
            )
        return ids


def _check_all_rendered(chat: Chat, text: str) -> None:
    """Raise if the rendered `text` omits a message. Many templates silently skip roles that they do not know."""
    for turn in chat.messages:
        start = turn["content"].strip()[:40].partition("\n")[0].strip()
        if turn["role"] not in ("user", "assistant", "tool", "ipython") and start not in text:
            raise UserError(f"The model's chat template drops messages of the role '{turn['role']}'. Rename that role.")


class TokenStream:
    """Streams the token ids of `shards` and tracks its position.

    `part` = (k, n) selects every nth piece of each file, starting with the kth. `note` is a `Note` that takes the
    file's address as an extra first argument. With a `seed`, pieces are numbered in their shuffled order.
    """

    def __init__(
        self,
        shards: list[Shard],
        encoder: Encoder,
        column: str | None,
        part: tuple[int, int] = (0, 1),
        note: Callable[[str, str, str], None] = lambda *_: None,
        seed: int | None = None,
    ) -> None:
        self.shards = shards
        self._encoder = encoder
        self._column = column
        self._part = part
        self._note = note
        self._seed = seed
        self.seek(Position())

    def seek(self, position: Position) -> None:
        self.position = replace(position)
        self._ids = self._ids_from(position)

    def window(self, length: int) -> list[int]:
        """Return the next `length` token ids, or all that remain. They start with one BOS if the model expects it."""
        ids = list(islice(self._ids, 1))
        bos = self._encoder.bos
        if ids and bos is not None and ids[0] != bos:
            ids.insert(0, bos)
        return [*ids, *islice(self._ids, length - len(ids))]

    def _ids_from(self, start: Position) -> Iterator[int]:
        position = self.position
        for index, shard in islice(enumerate(self.shards), start.shard, None):
            piece, token = (start.piece, start.token) if index == start.shard else (0, 0)
            pieces = (
                self._samples(shard, token) if isinstance(shard, SampledShard) else self._pieces(shard, piece, token)
            )
            for number, ids in pieces:
                position.shard = index
                position.piece = number
                skipped = position.token = token if number == piece else 0
                for each in islice(ids, skipped, None):
                    position.token += 1
                    yield each

    def _pieces(self, shard: Shard, first: int, token: int) -> Iterator[tuple[int, Iterator[int]]]:
        """Yield the index and token ids of each piece from `first` on. `token` ids of that piece were already read."""
        (part, parts) = self._part
        number = 0
        starts = True
        pieces = read_pieces(shard, self._column, partial(self._note, shard.address))
        for piece in pieces if self._seed is None else shuffled(pieces, self._seed):
            unread = number > first or (number == first and not token)
            if piece.content is None:
                self.position.blank_rows += unread and not part
                continue
            if number % parts == part and number >= first:
                self.position.documents += unread and starts
                yield number, self._encoded(shard, piece, starts)
            number = number + 1
            starts = piece.ends_document

    def _encoded(self, shard: Shard, piece: Piece, starts: bool) -> Iterator[int]:
        try:
            yield from self._encoder.ids(piece, starts)
        except UserError as error:
            raise UserError(f"Cannot use {shard.address}. {error}") from error

    def _samples(self, shard: SampledShard, token: int) -> Iterator[tuple[int, Iterator[int]]]:
        """Yield a batch of sampled text as a single piece, in which each row is one document."""

        def ids() -> Iterator[int]:
            for index, row in enumerate(np.array_split(shard.ids, self._part[1])[self._part[0]]):
                self.position.documents += index * len(row) >= token
                yield from row.tolist()

        yield 0, ids()
