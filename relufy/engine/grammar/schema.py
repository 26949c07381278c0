"""Compiles a JSON schema to grammar rules that accept every valid instance, with its keys in any order.

Each rule represents a conjunction of subschemas that a value must all satisfy. This handles `allOf`, as well as
keywords next to a `$ref` or an `anyOf`.
"""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

from relufy.engine.grammar.document import TYPES, Document, Schema
from relufy.engine.grammar.rules import Array, Expression, Object, Production, Rules
from relufy.engine.grammar.scalars import Keywords, Scalars
from relufy.engine.grammar.syntax import JSON, Syntax, Xml, literal
from relufy.models.tokenizer.call_arguments import JSON_TYPES, PYTHON_LITERALS

Choice = tuple[int, str]  # The `id` of a subschema, and one of its keywords `anyOf`, `oneOf`, `enum` or `const`.
_STRING, _NOT_A_STRING = {"type": "string"}, {"type": [each for each in TYPES if each != "string"]}
_UNREACHABLE = 1 << 24  # No reply has this many items or properties.
_OVERLAPPING_PATTERNS = 2  # A key may match at most this many of an object's `patternProperties`.


def add_schema(rules: Rules, document: Document, *more: Schema, syntax: Syntax = JSON) -> str:
    """Return the rule for values that satisfy both the document and the schemas in `more`."""
    return _Compiler(rules, document, syntax).compile([document.root, *more])


class _Compiler:
    def __init__(self, rules: Rules, document: Document, syntax: Syntax) -> None:
        self._syntax = syntax
        self._rules = rules
        self._document = document
        self._scalars = Scalars(rules, document, syntax)
        self._names: dict[tuple[frozenset[int], frozenset[Choice]], str] = {}
        self._queue = deque[tuple[str, list[Keywords], frozenset[Choice]]]()
        self._overlaps: list[str] = []  # The rules for values that satisfy two branches of a `oneOf`.
        self._nothing = rules.add()
        self._json = self if syntax.is_json else _Compiler(rules, document, JSON)

    def compile(self, schemas: list[Schema]) -> str:
        start = self._rule(schemas)
        while self._queue:  # Use a queue, because references would make recursion too deep.
            name, keywords, resolved = self._queue.popleft()
            self._rules.extend(name, *self._productions(keywords, resolved))
        if self._overlaps and self._rules.live().intersection(self._overlaps):
            self._document.cannot_enforce("a value can fit several branches of a 'oneOf'. Use 'anyOf'.")
        return start

    def _rule(
        self, schemas: Iterable[Schema], known: Iterable[Keywords] = (), resolved: frozenset[Choice] = frozenset()
    ) -> str:
        """Return the rule for the conjunction of `schemas` and `known`. `resolved` holds the choices made so far."""
        found = {id(each): each for each in known}
        waiting = deque(schemas)
        while waiting:
            if (schema := waiting.popleft()) is False:
                return self._nothing
            if schema is not True and (keywords := self._document.keywords(schema)) and id(keywords) not in found:
                found[id(keywords)] = keywords
                waiting += [keywords.get("$ref", True), *keywords.get("allOf", ())]
        # A plain reference adds no constraint, so all references to one definition share its rule.
        found = {key: each for key, each in found.items() if each.keys() - {"$ref", "allOf"}}
        self._rules.charge(len(found) // 8)
        if (key := (frozenset(found), resolved)) not in self._names:
            self._names[key] = self._rules.add()
            self._queue.append((self._names[key], list(found.values()), resolved))
        return self._names[key]

    def _productions(self, schemas: list[Keywords], resolved: frozenset[Choice]) -> Iterator[Production]:
        def unresolved(*keys: str) -> list[tuple[Keywords, str]]:
            return [(each, key) for each in schemas for key in keys if key in each and (id(each), key) not in resolved]

        if not (types := _types(schemas)):
            return
        if branching := unresolved("anyOf", "oneOf"):
            schema, key = branching[0]
            resolved |= {(id(schema), key)}
            if key == "oneOf" and not self._document.lenient:
                self._overlaps += [self._rule(pair, schemas, resolved) for pair in combinations(schema[key], 2)]
            yield from _references(self._rule([branch], schemas, resolved) for branch in schema[key])
        elif listing := unresolved("const", "enum"):
            first, *others = ([schema[key]] if key == "const" else schema[key] for schema, key in listing)
            allowed = [set(map(_comparable, each)) for each in others]
            values = [value for value in first if all(_comparable(value) in each for each in allowed)]
            resolved |= {(id(schema), key) for schema, key in listing}
            scalars = [value for value in values if not isinstance(value, dict | list)]
            containers = (
                self._rule([_const_schema(each)], schemas, resolved) for each in values if isinstance(each, dict | list)
            )
            yield from _references([self._scalars.constants(scalars, schemas, types), *containers])
        else:
            yield from _references([self._scalars.constants([None, True, False], [], types)])
            if "integer" in types:
                yield from _references([self._scalars.number(schemas, integer="number" not in types)])
            if "string" in types:
                yield from _references([self._scalars.string(schemas)])
            if "array" in types:
                yield self._array(schemas)
            if "object" in types:
                yield self._object(schemas)

    def _array(self, schemas: list[Keywords]) -> Array:
        layouts = [
            (each["items"], each.get("additionalItems", True))  # The syntax before draft 2020-12.
            if isinstance(each.get("items"), list)
            else (each.get("prefixItems", []), each.get("items", True))
            for each in schemas
        ]
        *prefix, rest = (
            self._rule(prefix[at] if at < len(prefix) else rest for prefix, rest in layouts)
            for at in range(max((len(prefix) for prefix, _ in layouts), default=0) + 1)
        )
        return Array(prefix, rest, *_counts(schemas, "minItems", "maxItems"))

    def _object(self, schemas: list[Keywords]) -> Object:
        required = dict.fromkeys(key for each in schemas for key in each.get("required", ()))
        named = list(dict.fromkeys(key for each in schemas for key in each.get("properties", ())) | required)
        patterns = list(dict.fromkeys(pattern for each in schemas for pattern in each.get("patternProperties", ())))
        # It is then impossible to tell which keys are additional properties, so allow them all.
        if not all(map(self._scalars.usable_pattern, patterns)):
            schemas = [{**each, "patternProperties": {}, "additionalProperties": True} for each in schemas]
            patterns = []

        def value(key: str | None, matched: Iterable[str]) -> str:
            applying: list[Schema] = []
            for schema in schemas:
                own = [schema["properties"][key]] if key in schema.get("properties", ()) else []
                own += [
                    schema["patternProperties"][each] for each in matched if each in schema.get("patternProperties", ())
                ]
                applying += own or [schema.get("additionalProperties", True)]
            return (
                self._parameter(self._syntax, key, applying) if isinstance(self._syntax, Xml) else self._rule(applying)
            )

        properties = {key: value(key, [each for each in patterns if self._scalars.matches(each, key)]) for key in named}
        others = []
        for matched in (each for size in range(_OVERLAPPING_PATTERNS + 1) for each in combinations(patterns, size)):
            self._rules.charge(len(patterns))
            if (rule := value(None, matched)) != self._nothing:
                unmatched = [each for each in patterns if each not in matched]
                others.append((self._scalars.key(named, list(matched), unmatched), rule))
        keys = {key: self._rules.terminal(self._syntax.key(key)) for key in named if not self._syntax.is_json}
        return Object(
            properties, required, others, *_counts(schemas, "minProperties", "maxProperties"), self._syntax, keys
        )

    def _parameter(self, syntax: Xml, key: str | None, schemas: list[Schema]) -> str:
        """Return the rule for a parameter's value and its closing tag. A value that is not a string is JSON."""
        if not (types := set(TYPES).intersection(*(_possible_types(self._document, each) for each in schemas))):
            return self._nothing
        syntax.types.setdefault(key, set()).update(types)
        values = [self._json.compile([*schemas, _NOT_A_STRING])]
        for spelled, text in PYTHON_LITERALS.items():
            if _type_of(constant := json.loads(text)) in types:
                allowed = self._json.compile([*schemas, {"const": constant}])
                values.append(self._rules.add(Expression(literal(spelled), [allowed])))
        end, text = self._rules.terminal(syntax.after_value), self._rule([*schemas, _STRING])
        return self._rules.add(*_references([text]), *(Expression(f"{each} {end}", [each, end]) for each in values))


def _references(rules: Iterable[str | None]) -> list[Production]:
    return [Expression(rule, [rule]) for rule in rules if rule]


def _type_of(value: Any) -> str:
    return "string" if isinstance(value, str) else JSON_TYPES[type(value)]


def _possible_types(document: Document, schema: Schema, budget: int = 64) -> set[str]:
    """Return a superset of the types of the schema's instances. `budget` bounds the subschemas that are visited."""
    if isinstance(schema, bool) or not budget:
        return set(TYPES if schema is not False else ())
    types = _types([keywords := document.keywords(schema)])
    choices = [[each] for each in (keywords.get("$ref", True), *keywords.get("allOf", ())) if each is not True]
    choices += [keywords[key] for key in ("anyOf", "oneOf") if key in keywords]
    share = (budget - 1) // max(1, sum(map(len, choices)))
    for branches in choices:
        types &= {kind for each in branches for kind in _possible_types(document, each, share)}
    if values := [keywords["const"]] if "const" in keywords else keywords.get("enum"):
        types &= {kind for each in values for kind in _types([{"type": _type_of(each)}])}
    return types


def _types(schemas: list[Keywords]) -> set[str]:
    types = set(TYPES)
    for given in (each["type"] for each in schemas if "type" in each):
        own = {given} if isinstance(given, str) else set(given)
        types &= own | ({"integer"} if "number" in own else set())
    return types


def _counts(schemas: list[Keywords], min_key: str, max_key: str) -> tuple[int, int | None]:
    """Return the minimum and maximum count. An unreachable maximum, such as the largest int32, means no limit."""
    lowest = max((int(each.get(min_key, 0)) for each in schemas), default=0)
    highest = min(
        (int(each[max_key]) for each in schemas if each.get(max_key, _UNREACHABLE) < _UNREACHABLE), default=None
    )
    return (lowest, highest) if lowest < _UNREACHABLE else (1, 0)


def _const_schema(value: dict[str, Any] | list[Any]) -> Schema:
    """Return a schema that accepts only the given array or object."""
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {key: {"const": each} for key, each in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}


def _comparable(value: Any) -> Any:
    """Return a hashable key with JSON equality, in which 1 equals 1.0 but not true."""
    if isinstance(value, dict):
        return frozenset((key, _comparable(each)) for key, each in value.items())
    return ("array", *map(_comparable, value)) if isinstance(value, list) else (isinstance(value, bool), value)
