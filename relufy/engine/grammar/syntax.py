"""How a grammar spells strings and objects: as JSON, or as in `call_arguments.py`. Every result is Lark."""

import json
import re

from relufy.models.tokenizer.call_arguments import BARE_KEY, DelimitedArguments, XmlArguments
from relufy.models.tokenizer.markup import SPACE, escaped, flexible_pattern

_ANYTHING = "(?s:.*)"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def quoted(text: str) -> str:
    """Return a JSON string in its canonical spelling, the only one that grammars accept. See `escapes.py`."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Syntax:
    """JSON itself. `string`, `any_string`, `key` and `any_key` are terminals, and the rest are parts of a rule."""

    is_json = True
    any_string = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt]|\\u00([01][0-9a-f]|7f))*"/'
    any_key = any_string
    opening, colon, comma, closing = "LBRACE", "COLON", "COMMA", "RBRACE"

    def string(self, text: str) -> str | None:
        """Return None for a string that this syntax cannot write."""
        return literal(quoted(text))

    def key(self, text: str) -> str:
        return literal(quoted(text))


JSON = Syntax()


class Delimited(Syntax):
    is_json = False
    any_key = f"/{BARE_KEY}/"

    def __init__(self, form: DelimitedArguments) -> None:
        self._delimiter = form.delimiter
        self.any_string = f"{literal(form.delimiter)} {_text_until(form.delimiter)}"

    def string(self, text: str) -> str | None:
        return None if self._delimiter in text else literal(self._delimiter + text + self._delimiter)

    def key(self, text: str) -> str:
        return literal(text) if re.fullmatch(BARE_KEY, text) else literal(self._delimiter + text + self._delimiter)


class Xml(Syntax):
    """The parameters and their strings. A string includes its closing tag, or the lexer could not find its end."""

    is_json = False
    opening, colon, comma, closing = "", "", "", '""'

    def __init__(self, form: XmlArguments) -> None:
        self._closing, self._padding = form.closing, f"({literal(form.padding)})?" if form.padding else ""
        self._before = f"/{SPACE}{escaped(form.opening)}/"
        self._after = f"/{flexible_pattern(form.middle)}/ {self._padding}"
        self.any_string, self.any_key = _text_until(form.closing), rf"({self._before} /[^<>\n]+/ {self._after})"
        self.after_value = f"/{SPACE}{escaped(form.closing)}/"
        self.types: dict[str | None, set[str]] = {}  # The compiler fills in its `ParameterTypes`.

    def string(self, text: str) -> str | None:
        return (
            None
            if self._closing in text
            else f"({literal(text) if text else ''} {self._padding} {literal(self._closing)})"
        )

    def key(self, text: str) -> str:
        return f"({self._before} {literal(text)} {self._after})"


def _text_until(end: str) -> str:
    return f"(/{_ANYTHING}/ & ~/{_ANYTHING}{escaped(end)}{_ANYTHING}/) {literal(end)}"
