"""Shuffles a file's rows while reading.

The order depends only on the file and the seed, so resuming needs no buffer.
"""

import random
from collections.abc import Iterator
from itertools import chain
from typing import Protocol, TypeVar

# Saved positions depend on both constants, so changing either requires a new version of the run format.
BLOCK_CHARS = 1 << 23
PIECE_OVERHEAD = 128  # The size charged per piece on top of its text, so that a block of tiny rows is bounded too.


class _Sized(Protocol):
    @property
    def ends_document(self) -> bool: ...

    @property
    def chars(self) -> int: ...


_Piece = TypeVar("_Piece", bound=_Sized)


def shuffled(pieces: Iterator[_Piece], seed: int) -> Iterator[_Piece]:
    """Yield the documents of each block in random order. A document that crosses a block boundary stays contiguous."""
    generator = random.Random(seed)
    documents = [list[_Piece]()]
    chars = 0
    for piece in pieces:
        documents[-1].append(piece)
        if piece.ends_document:
            documents.append([])
        if (chars := chars + piece.chars + PIECE_OVERHEAD) >= BLOCK_CHARS:
            *complete, incomplete = documents
            generator.shuffle(complete)
            yield from chain(*complete, incomplete)
            for rest in pieces if incomplete else ():
                yield rest
                if rest.ends_document:
                    break
            documents, chars = [[]], 0
    generator.shuffle(documents)
    yield from chain(*documents)
