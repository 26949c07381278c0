"""A resumable stream of token ids from a list of files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from relufy.data.documents import Chat
from relufy.data.readers import Piece, read_pieces, split_text
from relufy.data.replies import ReplyMarker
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
    """Tokenizes pieces for a model with `vocab` embeddings, adding BOS and EOS around each document.

    With `mark_replies`, the ids of a chat carry a loss mask: see replies.py.
    """

    def __init__(self, tokenizer: Any, vocab: int, mark_replies: bool = False) -> None:
        self._mark_replies = mark_replies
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
            if self._mark_replies:
                yield from self._marked(piece.content, encode(text))
                return
            parts = split_text(text)
        eos = self._tokenizer.eos_token_id
        for index, part in enumerate(parts):
            ids = encode(part.content)
            yield from self._check_vocabulary(self._bos_before(ids) + ids if starts_document and not index else ids)
        yield from self._check_vocabulary([eos] if piece.ends_document and eos is not None else [])

    def _marked(self, chat: Chat, ids: list[int]) -> list[int]:
        self._check_vocabulary([*self._bos_before(ids), *ids, self._tokenizer.eos_token_id or 0])
        return [~bos for bos in self._bos_before(ids)] + self._marker.mark(chat, ids)

    def _bos_before(self, ids: list[int]) -> list[int]:
        """A document needs no BOS if it has one, or if the previous document's EOS is the same token."""
        return [] if self.bos is None or self.bos in (self._tokenizer.eos_token_id, *ids[:1]) else [self.bos]

    @cached_property
    def _marker(self) -> ReplyMarker:
        return ReplyMarker(self._template, self._tokenizer.eos_token_id)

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


class _NumberedPiece(NamedTuple):
    number: int
    piece: Piece
    starts_document: bool

    @property
    def ends_document(self) -> bool:
        return self.piece.ends_document

    @property
    def chars(self) -> int:
        return self.piece.chars


class TokenStream:
    """Streams the token ids of `shards` and tracks its position.

    `part` = (k, n) selects every nth piece of each file, starting with the kth. `note` is a `Note` that takes the
    file's address as an extra first argument. With a `seed`, pieces are numbered in their shuffled order.

    Epochs after the first repeat what follows `origin` in the first, so that held-out text is never trained on.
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
        self.origin = Position()
        self.seek(Position())

    def seek(self, position: Position, epoch: int = 0) -> None:
        self.position, self._epoch = replace(position), epoch
        self._ids = self._ids_from(position)

    def window(self, length: int) -> list[int]:
        """Return the next `length` token ids, or all that remain. They start with one BOS if the model expects it."""
        ids = list(islice(self._ids, 1))
        bos = self._encoder.bos
        if ids and bos is not None and ids[0] not in (bos, ~bos):
            ids.insert(0, bos)
        return [*ids, *islice(self._ids, length - len(ids))]

    def _ids_from(self, start: Position) -> Iterator[int]:
        position = self.position
        pieces: Iterator[tuple[int, Iterator[int]]]
        for index, shard in islice(enumerate(self.shards), start.shard, None):
            piece, token = (start.piece, start.token) if index == start.shard else (0, 0)
            if self._epoch:
                pieces = islice(enumerate(self._repeated(shard, index)), piece, None)
            elif isinstance(shard, SampledShard):
                pieces = enumerate([self._samples(shard, token)])
            else:
                pieces = ((each.number, self._encoded(shard, each)) for each in self._pieces(shard, piece, token))
            for number, ids in pieces:
                position.shard = index
                position.piece = number
                skipped = position.token = token if number == piece else 0
                for each in islice(ids, skipped, None):
                    position.token += 1
                    yield each

    def _pieces(self, shard: Shard, first: int, token: int) -> Iterator[_NumberedPiece]:
        """Yield this stream's pieces from number `first` on. `token` ids of that piece were already read."""
        (part, parts) = self._part
        number = 0
        starts = True
        pieces = read_pieces(shard, self._column, partial(self._note, shard.address))
        for piece in pieces if self._seed is None else shuffled(pieces, self._seed):
            unread = not self._epoch and (number > first or (number == first and not token))
            if piece.content is None:
                self.position.blank_rows += unread and not part
                continue
            if number % parts == part and number >= first:
                self.position.documents += unread and starts
                yield _NumberedPiece(number, piece, starts)
            number = number + 1
            starts = piece.ends_document

    def _repeated(self, shard: Shard, index: int) -> Iterator[Iterator[int]]:
        """Yield the ids of each piece in a later epoch: the rest of the one at `origin`, then the others shuffled."""
        if index < self.origin.shard:
            return
        first, token = (self.origin.piece, self.origin.token) if index == self.origin.shard else (0, 0)
        if isinstance(shard, SampledShard):
            yield islice(self._samples(shard, token), token, None)
            return
        pieces = self._pieces(shard, first, token)
        if token:
            yield islice(self._encoded(shard, next(pieces)), token, None)
        for each in pieces if self._seed is None else shuffled(pieces, self._seed + self._epoch):
            yield self._encoded(shard, each)

    def _encoded(self, shard: Shard, numbered: _NumberedPiece) -> Iterator[int]:
        try:
            yield from self._encoder.ids(numbered.piece, numbered.starts_document)
        except UserError as error:
            raise UserError(f"Cannot use {shard.address}. {error}") from error

    def _samples(self, shard: SampledShard, token: int) -> Iterator[int]:
        """Yield a batch of sampled text as a single piece, in which each row is one document."""
        for index, row in enumerate(np.array_split(shard.ids, self._part[1])[self._part[0]]):
            self.position.documents += not self._epoch and index * len(row) >= token
            yield from row.tolist()
