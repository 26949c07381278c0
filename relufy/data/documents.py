"""Extracts the text or the chat from each row of a file."""

import ast
import json
import math
import reprlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from relufy.errors import UserError
from relufy.models.tokenizer.chat_template import Messages

TEXT_COLUMNS = ("content", "text", "messages")
COLUMN_SEARCH_ROWS = 10_000
Row = tuple[str, Any]  # The row's location, such as "line 3", and its value.
# A callback that warns about a file. It takes a message that several files may share, and details for this file.
Note = Callable[[str, str], None]


class Chat(NamedTuple):
    messages: Messages
    tools: list[Any] | None = None


def documents(rows: Iterable[Row], text_column: str | None, note: Note) -> Iterator[str | Chat | None]:
    """Yield the document of each row, or None for a blank row.

    A row may omit the text column, because some writers omit nulls. But if such a row fills a column that no row with
    text fills, it is a different kind of document, and this raises an error.
    """
    found = False
    names = dict[str, None]()
    usual = set[str]()
    unusual = dict[str, Row]()
    for count, (location, row) in enumerate(rows):
        row = row if isinstance(row, dict) else {text_column or "text": row}
        columns = text_columns(row, text_column)
        filled = {name for name, value in row.items() if _holds_text(value)}
        if columns:
            found, usual = True, usual | filled
        elif not text_column:
            unusual = dict.fromkeys(filled, (location, row)) | unusual
        if not found:
            names |= dict.fromkeys(row)
            if count >= COLUMN_SEARCH_ROWS:
                break
        elif unusual := {name: each for name, each in unusual.items() if name not in usual}:
            location, row = next(iter(unusual.values()))
            raise UserError(
                f"{location} has no column {_expected_columns(text_column)}, only {_join_names(row)}. "
                "Give every row one of them, or name a column with --text-column to skip the rows without it"
            )
        if usable := [name for name in columns if not _is_blank(row[name])]:
            if len(usable) > 1:
                note(
                    f"has rows with both '{usable[0]}' and '{usable[1]}', of which the first is read", f"see {location}"
                )
            yield _document(row, usable[0], location, note)
        else:
            if found:
                note(
                    "has rows with no text, which are skipped", f"first {location}, with the columns {_join_names(row)}"
                )
            yield None
    if names and not found:
        raise UserError(
            f"it has no column {_expected_columns(text_column)}, only {_join_names(names)}. Name one with --text-column"
        )


def text_columns(names: Iterable[str], text_column: str | None) -> list[str]:
    """Return the columns that may hold the text, best first, ignoring case and surrounding spaces."""
    if text_column in (names := list(names)):
        return [text_column]
    candidates = [text_column.strip().lower()] if text_column else TEXT_COLUMNS
    return [name for each in candidates for name in names if name.strip().lower() == each]


def is_chat(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value)


def _document(row: dict[str, Any], column: str, location: str, note: Note) -> str | Chat:
    value = row[column]
    name = column.strip().lower()
    if isinstance(value, str) and name not in ("content", "text") and value.lstrip().startswith("["):
        parsed = _parsed(value)
        if name == "messages" and not is_chat(parsed):
            raise UserError(f"{location} has messages as a string that is not a JSON list of turns with a role each")
        value = parsed if is_chat(parsed) else value
    if isinstance(value, str):
        return _sanitized(value, location, note)
    if not is_chat(value):
        raise UserError(
            f"in {location}, the column holds {reprlib.repr(value)}, not text or chat messages. "
            "Name another with --text-column"
        )
    tools = _parsed(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    messages = [_message(turn, location) for turn in _sanitized(value, location, note)]
    return Chat(messages, _sanitized(tools, location, note) if tools and isinstance(tools, list) else None)


def _message(turn: dict[str, Any], location: str) -> dict[str, Any]:
    """Normalize a message for chat templates: its content becomes one string and tool call arguments become dicts."""
    content = turn.get("content", "")
    calls = turn.get("tool_calls")
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str) or not isinstance(turn.get("role"), str):
        raise UserError(f"{location} has a message that is not a role with text: {reprlib.repr(turn)}")
    if not content and (others := [key for key in ("text", "value", "message", "parts") if turn.get(key)]):
        raise UserError(f"{location} has a message with '{others[0]}' and no 'content'. Rename that key")
    for call in calls if isinstance(calls, list) else ():
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(arguments := function.get("arguments"), str):
            function["arguments"] = parsed if isinstance(parsed := _parsed(arguments), dict) else arguments
    return turn | {"role": turn["role"].strip().lower(), "content": content}


def _sanitized(value: Any, location: str, note: Note) -> Any:
    """Return a copy without lone surrogates, which tokenizers reject, and without the nulls that pad table rows."""
    if isinstance(value, dict):
        return {key: _sanitized(each, location, note) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_sanitized(each, location, note) for each in value]
    if isinstance(value, str) and not value.isascii() and (whole := value.encode(errors="replace").decode()) != value:
        note("has half of an emoji, which is read as '?'", f"first in {location}")
        return whole
    return value


def _parsed(text: str) -> Any:
    """Parse `text` as JSON, or as the Python literal that pandas writes to a CSV file. Return None if both fail."""
    for parse in json.loads, ast.literal_eval:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)  # type: ignore[operator]
    return None


def _is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)  # pandas writes a null as NaN.
    return value is None or value == [] or (isinstance(value, str) and (not value or value.isspace()))


def _holds_text(value: Any) -> bool:
    return isinstance(value, str | list | dict) and not _is_blank(value)


def _expected_columns(text_column: str | None) -> str:
    return " or ".join(f"'{name}'" for name in ([text_column] if text_column else TEXT_COLUMNS))


def _join_names(names: Iterable[str]) -> str:
    return ", ".join(names)[:200]
