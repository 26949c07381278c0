"""Rules for strings and numbers that satisfy several schemas at once. llguidance compiles patterns and formats."""

import json
import math
import re
from fractions import Fraction
from typing import Any

from relufy.engine.grammar import numbers
from relufy.engine.grammar.document import Document, UnenforceableSchema
from relufy.engine.grammar.numbers import Bound, exact
from relufy.engine.grammar.rules import Rules
from relufy.engine.grammar.syntax import Syntax, literal
from relufy.errors import first_line

Keywords = dict[str, Any]
_STRING_KEYWORDS = "pattern", "format", "minLength", "maxLength"
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]])*\]|.", re.DOTALL)


class Scalars:
    """Builds the rules for scalar values. Each method that returns a rule returns None if no value is valid."""

    def __init__(self, rules: Rules, document: Document, syntax: Syntax) -> None:
        self._syntax = syntax
        self._rules = rules
        self._document = document
        self._errors = dict[str, str]()

    def string(self, schemas: list[Keywords]) -> str | None:
        if (parts := self._string_parts(schemas)) and not self._syntax.is_json:
            self._document.cannot_enforce(f"'{min(parts[0])}' is not supported in this model's tool calls.")
        if not (parts and self._syntax.is_json):
            return self._rules.terminal(self._syntax.any_string)
        leaf = _leaf("string", parts)
        return self._rules.shared(leaf) if self._satisfiable(leaf) else None

    def number(self, schemas: list[Keywords], integer: bool) -> str | None:
        lower, upper = self._bounds(schemas)
        if steps := [{"multipleOf": each["multipleOf"]} for each in schemas if "multipleOf" in each]:
            bounds = [
                {names[bound.exclusive]: float(bound.value)}
                for bound, names in ((lower, ("minimum", "exclusiveMinimum")), (upper, ("maximum", "exclusiveMaximum")))
                if bound
            ]
            kind = "integer" if integer else "number"
            if any(abs(value) > 2**53 for each in bounds for value in each.values()):
                self._document.cannot_enforce("'multipleOf' is not supported with a bound over 2**53.")
            elif self._enforceable(kind, bounds + steps) == bounds + steps:
                leaf = _leaf(kind, bounds + steps)
                return self._rules.shared(leaf) if self._satisfiable(leaf) else None
        if lower and upper:
            low = math.floor(lower.value) + 1 if lower.exclusive else math.ceil(lower.value)
            if not any(_between(each, lower, upper) for each in ([low] if integer else [_middle(lower, upper)])):
                return None
        self._rules.charge(10 * (bool(lower) + bool(upper)))
        return self._rules.terminal(numbers.within(lower, upper, integer))

    def constants(self, values: list[Any], schemas: list[Keywords], types: set[str]) -> str | None:
        """Return the rule that matches those of `values` that satisfy the schemas."""
        texts = []
        parts = self._string_parts(schemas)
        bounds = self._bounds(schemas)
        for value in values:
            if isinstance(value, str):
                fits = "string" in types and (
                    not parts or self._satisfiable(_leaf("string", [*parts, {"const": value}]))
                )
                if fits and (spelled := self._syntax.string(value)):
                    texts.append(spelled)
            elif value is None or isinstance(value, bool):
                if ("null" if value is None else "boolean") in types:
                    texts.append(literal(json.dumps(value)))
            elif ("number" in types or ("integer" in types and value == int(value))) and _between(
                exact(value), *bounds
            ):
                steps = (Fraction(exact(each["multipleOf"])) for each in schemas if "multipleOf" in each)
                if all(Fraction(exact(value)) % step == 0 for step in steps):
                    texts += map(literal, numbers.spellings(value))
        return self._rules.terminal(" | ".join(texts)) if texts else None

    def key(self, named: list[str], matching: list[str], excluding: list[str]) -> str:
        """Return the rule for keys outside `named` that match every pattern in `matching` and none in `excluding`."""
        terms = [r'/"[^"\\\x00-\x1f\x7f]*"/' if matching or excluding else self._syntax.any_key]
        terms += [*map(_search_terminal, matching), *(f"~{_search_terminal(each)}" for each in excluding)]
        if named:
            terms.append(f"~({' | '.join(map(self._syntax.key, named))})")
        return self._rules.terminal(" & ".join(terms))

    def usable_pattern(self, pattern: str) -> bool:
        if not self._syntax.is_json:
            self._document.cannot_enforce("'patternProperties' is not supported in this model's tool calls.")
            return False
        if error := self._error(f"KEY\nKEY: {_search_terminal(pattern)}"):
            self._document.cannot_enforce(f"the pattern {pattern!r:.80} is not supported.")
        return not error

    def matches(self, pattern: str, text: str) -> bool:
        """Return whether `pattern` matches `text`. This uses llguidance, as Python's `re` can take exponential time."""
        return self._satisfiable(_leaf("string", [{"pattern": pattern}, {"const": text}]))

    def _string_parts(self, schemas: list[Keywords]) -> list[Keywords]:
        return self._enforceable(
            "string", [{key: each[key]} for each in schemas for key in _STRING_KEYWORDS if key in each]
        )

    def _enforceable(self, kind: str, parts: list[Keywords]) -> list[Keywords]:
        """Return as many of the keywords as llguidance can enforce together."""
        kept: list[Keywords] = []
        for part in parts:
            if (error := self._error(_leaf(kind, [*kept, part]))) and not _is_unsatisfiable(error):
                ((keyword, value),) = part.items()
                self._document.cannot_enforce(f"'{keyword}' is not supported with the value {value!r:.80}.")
            else:
                kept.append(part)
        return kept

    def _bounds(self, schemas: list[Keywords]) -> tuple[Bound | None, Bound | None]:
        lower, upper = list[Bound](), list[Bound]()
        for schema in schemas:
            for found, key, strict in (lower, "minimum", "exclusiveMinimum"), (upper, "maximum", "exclusiveMaximum"):
                if key in schema:  # In draft 4, the exclusive keyword is a boolean that modifies this one.
                    found.append(Bound(exact(schema[key]), schema.get(strict) is True))
                if not isinstance(schema.get(strict, False), bool):
                    found.append(Bound(exact(schema[strict]), True))
        if any(len(each.value.as_tuple().digits) > numbers.MAX_DIGITS for each in lower + upper):
            self._document.cannot_enforce(f"a bound has over {numbers.MAX_DIGITS} digits.")
            return None, None
        return max(lower, default=None), min(upper, key=lambda each: (each.value, not each.exclusive), default=None)

    def _satisfiable(self, leaf: str) -> bool:
        if (error := self._error(leaf)) and not _is_unsatisfiable(error):
            raise UnenforceableSchema(first_line(ValueError(error))[:300])
        return not error

    def _error(self, expression: str) -> str:
        from llguidance import LLMatcher

        if expression not in self._errors:
            self._rules.charge(1)
            self._errors[expression] = LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start: {expression}"))
        return self._errors[expression]


def _leaf(kind: str, parts: list[Keywords]) -> str:
    return f"%json {json.dumps({'type': kind, 'allOf': parts, 'x-guidance': {'whitespace_flexible': False}})}"


def _is_unsatisfiable(error: str) -> bool:
    return "Unsatisfiable schema" in error.partition("\n")[0]


def _between(value: Any, lower: Bound | None, upper: Bound | None) -> bool:
    over = not lower or value > lower.value or (value == lower.value and not lower.exclusive)
    return over and (not upper or value < upper.value or (value == upper.value and not upper.exclusive))


def _middle(lower: Bound, upper: Bound) -> Fraction:
    return (Fraction(lower.value) + Fraction(upper.value)) / 2


def _search_terminal(pattern: str) -> str:
    """Return the terminal for a quoted key that contains a match of `pattern`. Lark's own regexes are anchored."""
    from llguidance import regex_to_lark

    branches, depth = [list[str]()], 0
    for token in _REGEX_TOKEN.findall(regex_to_lark(pattern, "dw")):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    found = "|".join(
        "".join(
            [".*" * (each[:1] != ["^"]), *(token for token in each if token not in "^$"), ".*" * (each[-1:] != ["$"])]
        )
        for each in branches
    )
    return f'/"({found})"/'
