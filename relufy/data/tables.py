"""The rows of parquet, Arrow, CSV and JSON files, each with its place in the file."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from relufy.data.documents import Note, Row, is_chat, text_columns
from relufy.errors import UserError

HEADER_LINES = 50  # A CSV's header is looked for this far down.


def parquet_rows(file: IO[bytes], wanted: str | None) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, pre_buffer=False)
    names = table.schema_arrow.names
    return _batch_rows(names, wanted, lambda columns: table.iter_batches(256, columns=columns, use_threads=False))


def arrow_rows(file: IO[bytes], wanted: str | None) -> Iterator[Row]:
    """`datasets` writes Arrow's stream format, and other tools write its file format."""
    from pyarrow import ipc

    is_file = file.read(6) == b"ARROW1"
    file.seek(0)
    reader = (ipc.open_file if is_file else ipc.open_stream)(file)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
    return _batch_rows(reader.schema.names, wanted, lambda columns: (batch.select(columns) for batch in batches))


def _batch_rows(names: list[str], wanted: str | None, batches: Callable[[list[str]], Iterable[Any]]) -> Iterator[Row]:
    """Columns that cannot be the text are not read, and stand as nulls."""
    nulls, columns = dict.fromkeys(names), text_columns(names, wanted)
    rows = (row for batch in batches([*columns, *nulls.keys() & {"tools"}]) for row in batch.to_pylist())
    for number, row in enumerate(rows if columns else [{}], 1):
        yield f"row {number}", nulls | row


def csv_rows(text: IO[str], wanted: str | None, tabs: bool, note: Note) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    start = list(islice(text, HEADER_LINES))
    above, delimiter = _find_header(start, wanted, "\t,;|" if tabs else ",;\t|")
    if title := [line.strip() for line in start[:above] if line.strip(',;"\t\n ') and not _declared(line)]:
        note("has a title above its header, which is left out", repr(" ".join(title)[:80]))
    quoted = delimiter != "\t" or _quotes_as_csv(start[above:])
    if not any(delimiter in line for line in start[above : above + 1]):
        delimiter = "\x1f"  # A lone column has nothing to separate, so a comma in it need not be quoted.
    reader = csv.reader(
        chain(start[above:], text),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=any(f"{delimiter} " in line for line in start[above : above + 1]),
        strict=True,
    )
    try:
        header = next(reader, [])
        if twins := [name for name in text_columns(header, wanted) if header.count(name) > 1]:
            raise UserError(f"it has several columns '{twins[0]}'. Rename all but one")
        for row in reader:
            if any(row[len(header) :]):
                raise UserError(
                    f"line {above + reader.line_num} has more fields than the header. Put its text in quotes"
                )
            if any(row) and (row != header or len(header) == 1):  # Files that were joined repeat their header.
                yield f"line {above + reader.line_num}", dict.fromkeys(header) | dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise UserError(f"line {above + reader.line_num} is cut off, or has a stray quote ({error})") from error


def _quotes_as_csv(lines: list[str]) -> bool:
    """Many writers of TSV quote nothing. A field that goes on past its closing quote shows that."""
    try:
        list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" not in str(error)
    return True


def _declared(line: str) -> str | None:
    """Return the delimiter that a line like `sep=;` names for Excel."""
    return match[1] if (match := re.fullmatch(r'"?sep=(.)"?\s*', line, re.IGNORECASE)) else None


def _find_header(lines: list[str], wanted: str | None, delimiters: str) -> tuple[int, str]:
    """Return the index and the delimiter of the first line that names a text column, or else of the first with text."""
    delimiters = next(filter(None, map(_declared, lines[:1])), delimiters)
    filled = [(index, max(delimiters, key=line.count)) for index, line in enumerate(lines) if line.strip(',;"\t\n ')]
    filled = [(index, delimiter) for index, delimiter in filled if not _declared(lines[index])]
    for index, delimiter in filled:
        cells = next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True))
        if text_columns(cells, wanted) and (index == filled[0][0] or not any(map(str.isdigit, cells))):
            return index, delimiter
    return filled[0] if filled else (len(lines), delimiters[0])


def json_rows(text: IO[str]) -> Iterator[Row]:
    """A value on each line, or indented values: both are met under every extension. An array holds rows, or a chat."""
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
            value = json.loads(line.lstrip("\ufeff"))  # Files that were joined keep their byte-order marks.
        except json.JSONDecodeError as error:
            if not first or error.pos < len(line.rstrip()):  # An indented value fails only where its line ends.
                raise _not_json(number, error) from error
            yield from _indented_values(line + text.read(), number)
            return
        first = False
        yield number, value


def _indented_values(content: str, first_line: int) -> Iterator[tuple[int, Any]]:
    decoder, visible, number, start, end = json.JSONDecoder(), re.compile(r"\S"), first_line, 0, 0
    while match := visible.search(content, end):
        number, start = number + content.count("\n", start, match.start()), match.start()
        try:
            value, end = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            raise _not_json(first_line + error.lineno - 1, error) from error
        yield number, value


def _not_json(line: int, error: json.JSONDecodeError) -> UserError:
    return UserError(f"line {line} is cut off or not JSON ({error.msg})")
