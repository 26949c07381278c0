"""Validates a JSON schema: checks its size limits, selects the enforceable keywords and resolves each `$ref`."""

import json
import reprlib
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from relufy.errors import UserError, first_line

Schema = dict[str, Any] | bool
TYPES = "null", "boolean", "integer", "number", "string", "array", "object"
MAX_DEPTH = 64
MAX_CHARS = 1 << 18
MAX_OBJECTS = 2000
MAX_REFERENCE_DEPTHS = 800
_BASE = "https://schema.invalid/"  # This is only the base for relative ids. No URL is ever fetched.


class UnenforceableSchema(UserError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The JSON schema cannot be enforced: {reason}")


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(check, value))


# Maps each validation keyword to a test of whether its value can be enforced. Other keywords are annotations.
_KEYWORDS: dict[str, Callable[[Any], bool]] = {
    "type": lambda value: value in TYPES or _list_of(TYPES.__contains__)(value),
    "const": lambda _: True,
    "enum": lambda value: isinstance(value, list),
    "required": _list_of(_is_text),
    "items": lambda value: _is_schema(value) or _list_of(_is_schema)(value),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "uniqueItems": lambda value: value is False,
    "propertyNames": lambda value: value in (True, {}, {"type": "string"}),
    **dict.fromkeys(("$ref", "pattern", "format"), _is_text),
    **dict.fromkeys(("minimum", "maximum"), _is_number),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), lambda value: isinstance(value, int | float)),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), _is_count),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), _list_of(_is_schema)),
    **dict.fromkeys(("additionalProperties", "additionalItems"), _is_schema),
    **dict.fromkeys(
        ("properties", "patternProperties"),
        lambda value: isinstance(value, dict) and all(map(_is_schema, value.values())),
    ),
    **dict.fromkeys(("not", "if", "contains", "$dynamicRef", "$recursiveRef"), lambda _: False),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), lambda value: value == {}),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), lambda value: value is True),
}


class Document:
    """A parsed JSON schema. Keywords that cannot be enforced are ignored if `lenient` is set, and raise otherwise."""

    def __init__(self, schema: Any, lenient: bool = False) -> None:
        if not isinstance(schema, dict):
            raise UserError(f"The JSON schema is {reprlib.repr(schema)}. Give an object.")
        _check_size(schema)
        try:
            text = json.dumps(schema, allow_nan=False, ensure_ascii=False)
            # Make a deep copy, because subschemas are keyed by object identity.
            self.root: dict[str, Any] = json.loads(text.encode())
        except (TypeError, ValueError) as error:
            raise UserError(f"The JSON schema is not JSON: {first_line(error)}") from error
        if len(text) > MAX_CHARS:
            raise UserError(f"The JSON schema has {len(text):,} characters. It can have at most {MAX_CHARS:,}.")
        self.lenient = lenient
        self._bases = dict[int, str]()
        self._resources = {_BASE: self.root}
        self._keywords: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._index(self.root, _BASE)

    def cannot_enforce(self, reason: str) -> None:
        if not self.lenient:
            raise UnenforceableSchema(reason)

    def keywords(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords to enforce, with `$ref` resolved. Repeated calls return the same object."""
        if id(schema) not in self._keywords:
            self._keywords[id(schema)] = schema, dict(self._enforceable(schema))
        return self._keywords[id(schema)][1]

    def _enforceable(self, schema: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for keyword, value in schema.items():
            if keyword not in _KEYWORDS:
                continue
            if not _KEYWORDS[keyword](value):
                self.cannot_enforce(f"'{keyword}' is not supported with the value {reprlib.repr(value)}.")
            elif keyword != "$ref":
                yield keyword, value
            elif _is_schema(target := self._resolve(value, self._bases[id(schema)])):
                yield keyword, target
            else:
                self.cannot_enforce(f"the $ref {value!r:.80} does not resolve to a subschema.")

    def _resolve(self, reference: str, base: str) -> Any:
        try:
            address, fragment = urldefrag(_joined(base, reference))
            if fragment and not fragment.startswith("/"):
                return self._resources[f"{address}#{fragment}"]
            found: Any = self._resources[address]
            for step in unquote(fragment).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return found

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, dict):
            if isinstance(name := value.get("$id"), str):
                self._resources[_joined(base, name).rstrip("#")] = value
                base = _joined(base, name).partition("#")[0]
            if isinstance(anchor := value.get("$anchor"), str):
                self._resources[f"{base}#{anchor}"] = value
            self._bases[id(value)] = base
        for part in _containers(value):
            self._index(part, base)


def _joined(base: str, reference: str) -> str:
    """Resolve a URI reference. `urljoin` alone would drop a base with an unknown scheme, such as a URN."""
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError as error:
        raise UserError(f"The JSON schema has {reference!r:.80}, which is not a URI.") from error


def _containers(value: Any) -> list[Any]:
    parts = value.values() if isinstance(value, dict) else value
    return [part for part in parts if isinstance(part, dict | list | tuple)]


def _check_size(schema: dict[str, Any]) -> None:
    level: list[Any] = [schema]
    objects = reference_depths = 0
    for depth in range(1, MAX_DEPTH + 1):
        objects += len(level)
        if objects > MAX_OBJECTS:
            raise UserError(f"The JSON schema is too large. It can have at most {MAX_OBJECTS:,} objects and arrays.")
        reference_depths += depth * sum("$ref" in each for each in level if isinstance(each, dict))
        level = [part for each in level for part in _containers(each)]
    if level:
        raise UserError(f"The JSON schema is nested too deeply. Its depth can be at most {MAX_DEPTH}.")
    if reference_depths > MAX_REFERENCE_DEPTHS:
        raise UserError(f"The JSON schema has too many $ref. Their depths can add up to {MAX_REFERENCE_DEPTHS}.")
