"""Reads the documents of one file incrementally."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any, NamedTuple

from relufy.data import hub, tables
from relufy.data.documents import Chat, Note, Row, documents
from relufy.data.shards import Shard
from relufy.encoding import not_text_error, open_text
from relufy.errors import UserError, first_line

PIECE_CHARS = 1 << 16
BUFFER_BYTES = 1 << 23  # The buffer is large because each read of a remote file is an HTTP request.
# Finds the last single space between words. Tokenizers start a token there, so splitting before it changes no ids.
_LAST_WORD_BREAK = re.compile(r".*\S(?= \S)", re.DOTALL)


class Piece(NamedTuple):
    """A chunk of text, a whole chat, or None for a blank row. Reading in pieces lets a token limit bound the work."""

    content: str | Chat | None
    ends_document: bool

    @property
    def chars(self) -> int:
        if isinstance(self.content, Chat):
            return sum(len(turn["content"]) for turn in self.content.messages)
        return len(self.content or "")


def read_pieces(shard: Shard, column: str | None = None, note: Note = lambda *_: None) -> Iterator[Piece]:
    try:
        with ExitStack() as files:
            if (file := _open(shard, files)).peek(1):
                yield from _pieces(file, shard, column, note)
    except UnicodeDecodeError as error:
        raise not_text_error(shard.address, error.reason) from error
    except UserError as error:
        raise UserError(f"Cannot use {shard.address}: {str(error).removesuffix('.')}.") from error
    except RecursionError as error:
        raise UserError(f"Cannot use {shard.address}: its values are nested too deeply.") from error
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{shard.address} is cut off, damaged or unreachable: {first_line(error)}") from error


def split_text(text: str) -> Iterator[Piece]:
    return _split(text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS))


def _open(shard: Shard, files: ExitStack) -> io.BufferedReader:
    file: Any = files.enter_context(hub.RemoteFile(shard.address) if shard.remote else io.FileIO(shard.address))
    if shard.compression:
        file = io.BufferedReader(file, BUFFER_BYTES)
        opener: Any = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}.get(shard.compression, _open_zstd)
        file = files.enter_context(opener(file))
    return io.BufferedReader(file, BUFFER_BYTES)


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.input_stream(file, compression="zstd")


def _pieces(file: io.BufferedReader, shard: Shard, column: str | None, note: Note) -> Iterator[Piece]:
    rows: Iterator[Row]
    if shard.format in ("parquet", "arrow"):
        table = file if file.seekable() else io.BytesIO(file.read())
        rows = (tables.parquet_rows if shard.format == "parquet" else tables.arrow_rows)(table, column)
    else:
        block = BUFFER_BYTES * 7 // 8  # Leave room for the rest of the last line, so that a block takes one request.
        text = open_text(file, block, "it", lambda: note("is not UTF-8, so it is read as Windows-1252", ""))
        if shard.format == "txt":
            yield from _split(iter(lambda: text.read(PIECE_CHARS), ""))
            return
        rows = (
            tables.json_rows(text)
            if shard.format == "json"
            else tables.csv_rows(text, column, shard.format == "tsv", note)
        )
    for document in documents(rows, column, note):
        yield from split_text(document) if isinstance(document, str) else [Piece(document, True)]


def _split(blocks: Iterator[str]) -> Iterator[Piece]:
    pending, blank = next(blocks, ""), True
    for block in blocks:
        cut = match.end() if (match := _LAST_WORD_BREAK.match(pending)) else len(pending)
        yield Piece(pending[:cut], False)
        pending, blank = pending[cut:] + block, False
    if pending.strip() or not blank:
        yield Piece(pending, True)
