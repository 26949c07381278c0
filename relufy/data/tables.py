"""Reads the rows of Parquet, Arrow, CSV and JSON files, each with its location in the file."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from relufy.data.documents import Note, Row, is_chat, text_columns
from relufy.errors import UserError

HEADER_LINES = 50  # The number of lines to search for a CSV header.


def parquet_rows(file: IO[bytes], text_column: str | None) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, pre_buffer=False)
    names = table.schema_arrow.names
    return _batch_rows(names, text_column, lambda columns: table.iter_batches(256, columns=columns, use_threads=False))


def arrow_rows(file: IO[bytes], text_column: str | None) -> Iterator[Row]:
    """Read either Arrow format: `datasets` writes the stream format, and other tools write the file format."""
    from pyarrow import ipc

    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    reader = (ipc.open_file if is_file else ipc.open_stream)(file)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
    return _batch_rows(reader.schema.names, text_column, lambda columns: (batch.select(columns) for batch in batches))


def _batch_rows(
    names: list[str], text_column: str | None, batches: Callable[[list[str]], Iterable[Any]]
) -> Iterator[Row]:
    """Yield the rows of record batches. Columns that cannot hold the text are not read, and appear as nulls."""
    nulls = dict.fromkeys(names)
    columns = text_columns(names, text_column)
    rows = (row for batch in batches([*columns, *nulls.keys() & {"tools"}]) for row in batch.to_pylist())
    for number, row in enumerate(rows if columns else [{}], 1):
        yield f"row {number}", nulls | row


def csv_rows(text: IO[str], text_column: str | None, tabs: bool, note: Note) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    start = list(islice(text, HEADER_LINES))
    above, delimiter = _find_header(start, text_column, "\t,;|" if tabs else ",;\t|")
    if title := [line.strip() for line in start[:above] if line.strip(',;"\t\n ') and not _declared_delimiter(line)]:
        note("has a title above its header, which is left out", repr(" ".join(title)[:80]))
    quoted = delimiter != "\t" or _quotes_as_csv(start[above:])
    if not any(delimiter in line for line in start[above : above + 1]):
        delimiter = "\x1f"  # A single-column file has no delimiter, so commas in it need not be quoted.
    reader = csv.reader(
        chain(start[above:], text),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=any(f"{delimiter} " in line for line in start[above : above + 1]),
        strict=True,
    )
    try:
        header = next(reader, [])
        if duplicates := [name for name in text_columns(header, text_column) if header.count(name) > 1]:
            raise UserError(f"it has several columns '{duplicates[0]}'. Rename all but one")
        for row in reader:
            if any(row[len(header) :]):
                raise UserError(
                    f"line {above + reader.line_num} has more fields than the header. Put its text in quotes"
                )
            if any(row) and (row != header or len(header) == 1):  # Concatenated files repeat their header.
                yield f"line {above + reader.line_num}", dict.fromkeys(header) | dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise UserError(f"line {above + reader.line_num} is cut off, or has a stray quote ({error})") from error


def _quotes_as_csv(lines: list[str]) -> bool:
    """Return whether TSV lines use CSV quoting.

    Many writers quote nothing, which text after a closing quote reveals.
    """
    try:
        list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" not in str(error)
    return True


def _declared_delimiter(line: str) -> str | None:
    """Return the delimiter declared by an Excel line such as `sep=;`, or None."""
    return match[1] if (match := re.fullmatch(r'"?sep=(.)"?\s*', line, re.IGNORECASE)) else None


def _find_header(lines: list[str], text_column: str | None, delimiters: str) -> tuple[int, str]:
    """Return the index and delimiter of the first line that names a text column, or else of the first nonblank line."""
    delimiters = next(filter(None, map(_declared_delimiter, lines[:1])), delimiters)
    filled = [(index, max(delimiters, key=line.count)) for index, line in enumerate(lines) if line.strip(',;"\t\n ')]
    filled = [(index, delimiter) for index, delimiter in filled if not _declared_delimiter(lines[index])]
    for index, delimiter in filled:
        cells = next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True))
        if text_columns(cells, text_column) and (index == filled[0][0] or not any(map(str.isdigit, cells))):
            return index, delimiter
    return filled[0] if filled else (len(lines), delimiters[0])


def json_rows(text: IO[str]) -> Iterator[Row]:
    """Yield the rows of JSON Lines or of indented JSON, both of which occur under every extension.

    An array is either a list of rows or a single chat.
    """
    for number, value in _json_values(text):
        if isinstance(value, list) and not is_chat(value):
            yield from ((f"item {index} of the array at line {number}", row) for index, row in enumerate(value, 1))
        else:
            yield f"line {number}", value


def _json_values(text: IO[str]) -> Iterator[tuple[int, Any]]:
    first = True
    for number, line in enumerate(text, 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line.lstrip("\ufeff"))  # Concatenated files keep their byte order marks.
        except json.JSONDecodeError as error:
            # The first line of indented JSON fails to parse only at its end.
            if not first or error.pos < len(line.rstrip()):
                raise _json_error(number, error) from error
            yield from _indented_values(line + text.read(), number)
            return
        first = False
        yield number, value


def _indented_values(content: str, first_line: int) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder()
    visible = re.compile(r"\S")
    number = first_line
    start = 0
    end = 0
    while match := visible.search(content, end):
        number = number + content.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            raise _json_error(first_line + error.lineno - 1, error) from error
        yield number, value


def _json_error(line: int, error: json.JSONDecodeError) -> UserError:
    return UserError(f"line {line} is cut off or not JSON ({error.msg})")
