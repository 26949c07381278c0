"""The syntaxes other than JSON in which models write the arguments of a tool call, and their conversion to JSON."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from relufy.models.tokenizer.markup import flexible_pattern

# The JSON types that each parameter may have. None stands for the keys that the schema does not name.
ParameterTypes = Mapping[str | None, Collection[str]]
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # Templates print values with Jinja's `string`.
BARE_KEY = r"[^\s:,{}\[\]<>]+"
JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True)
class XmlArguments:
    """Each parameter is `opening`, its key, `middle`, its value and `closing`, as in Qwen3-Coder and GLM.

    A string is written as it is, and any other value as JSON, so only the schema tells `1` from `"1"`.
    """

    opening: str
    middle: str
    closing: str
    padding: str = ""  # On both sides of a value.

    @property
    def markup(self) -> str:
        return f"{self.opening} {self.middle} {self.closing}"

    @property
    def text_delimiters(self) -> tuple[str, str]:
        """Between these, markup is plain text."""
        return self.opening, self.closing

    def to_json(self, text: str, types: ParameterTypes) -> str:
        opening, middle, closing = re.escape(self.opening), flexible_pattern(self.middle), re.escape(self.closing)
        members = []
        for key, value in re.findall(f"{opening}(.*?){middle}(.*?){closing}", text, re.DOTALL):
            value = value.removeprefix(self.padding).removesuffix(self.padding)
            members.append(f"{_quoted(key)}: {_typed(value, types.get(key, types.get(None, ())))}")
        return f"{{{', '.join(members)}}}"

    def json_prefix(self, text: str, types: ParameterTypes) -> str:
        """Return the start of `to_json` that no further text can change. A value is included if it must be a string."""
        done, closing, rest = text.rpartition(self.closing)
        prefix = self.to_json(done + closing, types)[:-1]
        found = re.search(f"{re.escape(self.opening)}(.*?){flexible_pattern(self.middle)}(.*)", rest, re.DOTALL)
        if not found or set(types.get(found[1], types.get(None, ()))) != {"string"}:
            return prefix
        value = found[2].removeprefix(self.padding).removesuffix(self.padding)
        return f"{prefix}{', ' * (prefix != '{')}{_quoted(found[1])}: {_quoted(value)[:-1]}"


@dataclass(frozen=True)
class DelimitedArguments:
    """JSON with bare keys, and with strings that have no escapes and stand between two `delimiter`s, as in Gemma 4."""

    delimiter: str

    @property
    def markup(self) -> str:
        return self.delimiter

    @property
    def text_delimiters(self) -> tuple[str, str]:
        return self.delimiter, self.delimiter

    def to_json(self, text: str, types: ParameterTypes) -> str:
        parts = text[text.index("{") :].strip().split(self.delimiter)
        parts[::2] = [re.sub(rf"({BARE_KEY})(?=\s*:)", lambda key: _quoted(key[0]), each) for each in parts[::2]]
        parts[1::2] = map(_quoted, parts[1::2])
        return "".join(parts)

    def json_prefix(self, text: str, types: ParameterTypes) -> str:
        """Return the start of `to_json` that no further text can change, which ends with the latest string."""
        if text.count(self.delimiter) % 2:
            return self.to_json(text + self.delimiter, types)[:-1]
        done, delimiter, _ = text.rpartition(self.delimiter)
        return self.to_json(done + delimiter, types) if delimiter else ""


def _typed(text: str, types: Collection[str]) -> str:
    """Return a value as JSON. It is a string unless it parses as one of the parameter's other types."""
    spelled = PYTHON_LITERALS.get(text.strip(), text.strip())
    with suppress(ValueError, RecursionError):
        kind = JSON_TYPES.get(type(json.loads(spelled, parse_constant=str)))
        if kind and (kind in types or "string" not in types):
            return spelled
    return _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
