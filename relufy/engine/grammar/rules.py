"""The rules of a JSON grammar, and their serialization to llguidance's dialect of Lark."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from relufy.engine.grammar.document import UnenforceableSchema
from relufy.engine.grammar.syntax import JSON, Syntax
from relufy.models.tokenizer.markup import SPACE

MAX_RULES = 20_000
# llguidance compiles rules recursively, and a stack overflow would kill the process.
MAX_NESTING = 260
PARAMETER_BITS = 64
_PUNCTUATION = {"LBRACE": r"\{_", "RBRACE": r"_\}", "LBRACKET": r"\[_", "RBRACKET": r"_\]", "COMMA": "_,_"}
_PUNCTUATION |= {"COLON": "_:_"}


class Production(Protocol):
    """One alternative of a rule. A rule is `live` if some finite text matches it."""

    def children(self) -> list[str]: ...

    def possible(self, live: Container[str]) -> bool: ...

    def lark(self, name: str, live: Container[str]) -> Iterator[str]:
        """Yield the Lark definitions of `name` and of any helper rules that it needs."""


@dataclass
class Expression:
    """A Lark expression that requires all of the rules in `uses`."""

    text: str
    uses: list[str] = field(default_factory=list)

    def children(self) -> list[str]:
        return self.uses

    def possible(self, live: Container[str]) -> bool:
        return all(each in live for each in self.uses)

    def lark(self, name: str, live: Container[str]) -> Iterator[str]:
        yield f"{name}: {self.text}"


@dataclass
class Array:
    prefix: list[str]
    rest: str
    min_count: int
    max_count: int | None

    def children(self) -> list[str]:
        return [*self.prefix, self.rest]

    def possible(self, live: Container[str]) -> bool:
        return (max_count := self._max_items(live)) is None or self.min_count <= max_count

    def lark(self, name: str, live: Container[str]) -> Iterator[str]:
        max_count = self._max_items(live)
        fixed = self.prefix or [self.rest]
        items = [f"{'COMMA ' * bool(at)}{each}" for at, each in enumerate(fixed[:max_count])]
        if max_count is None or max_count > len(fixed):
            repeats = f"{max(0, self.min_count - len(fixed))},{'' if max_count is None else max_count - len(fixed)}"
            items[-1] += f" (COMMA {self.rest}){{{repeats}}}"
        required = items[: self.min_count]
        optional = items[self.min_count :]
        # Each optional item requires the previous ones. This uses flat rules, because Lark limits bracket nesting.
        for at, each in enumerate(optional):
            yield f"{name}_{at}: {f'{name}_{at - 1} ' * bool(at)}{each}"
        choice = f"({' | '.join(f'{name}_{at}' for at in range(len(optional)))})?" * bool(optional)
        yield f"{name}: LBRACKET {' '.join(required)} {choice} RBRACKET"

    def _max_items(self, live: Container[str]) -> int | None:
        dead = [at for at, each in enumerate(self.children()) if each not in live]
        return min(dead + ([] if self.max_count is None else [self.max_count]), default=None)


@dataclass
class Object:
    """A JSON object whose members may appear in any order.

    llguidance's own objects have a fixed order, so this is a parametric rule whose 64-bit parameter records the members
    seen so far. Each named member has one bit, which also prevents duplicates. When the bits run out, the remaining
    required members share a counter, which fixes their relative order, and the remaining optional members are not
    tracked.
    """

    properties: dict[str, str]  # Maps each key to the rule for its value.
    required: Container[str]
    others: list[tuple[str, str]] = field(default_factory=list)  # The (key rule, value rule) pairs for other keys.
    min_count: int = 0
    max_count: int | None = None
    syntax: Syntax = JSON
    keys: dict[str, str] = field(default_factory=dict)  # The rules for those keys that are not literals.

    def children(self) -> list[str]:
        return [*self.properties.values(), *self.keys.values(), *(rule for pair in self.others for rule in pair)]

    def possible(self, live: Container[str]) -> bool:
        required, optional, others = self._members(live)
        enough = bool(others) or len(required) + len(optional) >= self.min_count
        room = self.max_count is None or self.max_count >= max(self.min_count, len(required))
        return enough and room and all(self.properties[key] in live for key in required)

    def lark(self, name: str, live: Container[str]) -> Iterator[str]:
        required, optional, others = self._members(live)
        opening, comma, closing = self.syntax.opening, self.syntax.comma, self.syntax.closing
        min_count = max(0, self.min_count - len(required))
        max_count = None if self.max_count is None else self.max_count - len(required)
        flags = PARAMETER_BITS - max(min_count, max_count or 0).bit_length()
        count = f"[{flags}:{PARAMETER_BITS}]"  # The bit range that counts the members that are not required.
        counting = flags < PARAMETER_BITS
        after = f"{name}_after"
        after_optional = f"{name}_{'counted' if counting else 'after'}"

        def has_room(added: int) -> str:
            return (
                "true"
                if max_count is None
                else f"lt({count}, {max_count - added})"
                if max_count > added
                else "not(true)"
            )

        members, complete = [], "true"
        if len(required) > flags:
            counter_bits = len(required).bit_length()
            counter = f"[{flags - counter_bits}:{flags}]"
            flags = flags - counter_bits
            for at, key in enumerate(required[flags:]):
                members.append(f"{self._member(key)} {after}::incr({counter}) %if eq({counter}, {at})")
            required, complete = required[:flags], f"eq({counter}, {len(required) - flags})"
        flagged = (required + optional)[:flags]
        for bit, key in enumerate(flagged):
            following, allowed = (after, "true") if bit < len(required) else (after_optional, has_room(0))
            members.append(f"{self._member(key)} {following}::set_bit({bit}) %if and(bit_clear({bit}), {allowed})")
        unflagged = others + [self._member(key) for key in optional[flags - len(required) :]]
        members += [f"{each} {after_optional}::_ %if {has_room(0)}" for each in unflagged]
        complete = f"and({complete}, {_all_set(0, len(required))})"
        any_unused = "true" if unflagged else f"not({_all_set(len(required), len(flagged))})"

        def close_or_continue(added: int) -> str:
            enough = f"ge({count}, {min_count - added})" if min_count > added else "true"
            more = f"or(not({complete}), and({any_unused}, {has_room(added)}))"
            parameter = f"incr({count})" if added else "_"
            return f"{closing} %if and({complete}, {enough}) | {comma} {name}_member::{parameter} %if {more}"

        starts = [f"{opening} {name}_member::0x0"] * bool(members and (required or max_count != 0))
        yield f"{name}: {' | '.join(starts + [f'{opening} {closing}'] * (not required and not min_count))}"
        if starts:
            yield f"{name}_member::_ : {' | '.join(members)}"
            yield f"{after}::_ : {close_or_continue(0)}"
            if counting:
                yield f"{after_optional}::_ : {close_or_continue(1)}"

    def _member(self, key: str) -> str:
        return f"{self.keys.get(key) or self.syntax.key(key)} {self.syntax.colon} {self.properties[key]}"

    def _members(self, live: Container[str]) -> tuple[list[str], list[str], list[str]]:
        return (
            [key for key in self.properties if key in self.required],
            [key for key, rule in self.properties.items() if key not in self.required and rule in live],
            [f"{key} {self.syntax.colon} {value}" for key, value in self.others if key in live and value in live],
        )


def _all_set(start: int, stop: int) -> str:
    return f"is_ones([{start}:{stop}])" if start < stop else "true"


class Rules:
    """A builder for a grammar."""

    def __init__(self) -> None:
        self._productions: dict[str, list[Production]] = {}
        self._by_text: dict[str, str] = {}
        self._terminals = {name: f"/{each.replace('_', SPACE)}/" for name, each in _PUNCTUATION.items()}
        self._size = 0

    def add(self, *productions: Production) -> str:
        """Add a rule with these alternatives and return its name."""
        self._productions[name := f"r{len(self._productions)}"] = []
        self.extend(name, *productions)
        return name

    def extend(self, name: str, *productions: Production) -> None:
        self._productions[name] += productions
        self.charge(1 + sum(len(each.children()) for each in productions) // 8)

    def charge(self, size: int) -> None:
        """Charge `size` to the rule budget.

        A small schema can expand to a huge grammar, as its alternatives multiply.
        """
        self._size += size
        if self._size > MAX_RULES:
            raise UnenforceableSchema(f"its grammar would have over {MAX_RULES:,} rules.")

    def shared(self, text: str) -> str:
        """Return the deduplicated rule for an expression that uses no other rule."""
        if text not in self._by_text:
            self._by_text[text] = self.add(Expression(text))
        return self._by_text[text]

    def terminal(self, text: str) -> str:
        """Return the rule for an expression that the lexer matches as one terminal."""
        if text not in self._by_text:
            self._terminals[name := f"T{len(self._terminals)}"] = text
            self._by_text[text] = self.add(Expression(name))
        return self._by_text[text]

    def live(self) -> set[str]:
        """Return the names of the rules that some finite text matches."""
        users: dict[str, list[str]] = {name: [] for name in self._productions}
        for name, productions in self._productions.items():
            for child in {child for each in productions for child in each.children()}:
                users[child].append(name)
        live = set[str]()
        to_check = set(self._productions)
        while to_check:
            found = {name for name in to_check if any(each.possible(live) for each in self._productions[name])}
            live |= found
            to_check = {user for name in found for user in users[name]} - live
        return live

    def lark(self, start: str) -> str:
        """Return the grammar in Lark.

        Token forcing is off, because it would allow only one tokenization of fixed text.
        """
        if start not in (live := self.live()):
            raise UnenforceableSchema("no JSON value fits it.")
        lines = ['%llguidance {"no_forcing": true}', f"start: LEADING? {start}", "LEADING: /[ \\t\\r\\n]{1,128}/"]
        seen, path = set[str](), [iter([start])]
        while path:
            if (name := next(path[-1], None)) is None:
                path.pop()
            elif name in live and name not in seen:
                seen.add(name)
                possible = [each for each in self._productions[name] if each.possible(live)]
                names = [name] if len(possible) == 1 else [f"{name}a{at}" for at in range(len(possible))]
                lines += [line for own, each in zip(names, possible, strict=True) for line in each.lark(own, live)]
                if len(names) > 1:
                    lines.append(f"{name}: {' | '.join(names)}")
                path.append(iter([child for each in possible for child in each.children()]))
                if len(path) > MAX_NESTING:
                    raise UnenforceableSchema(f"its references are nested over {MAX_NESTING} deep.")
        return "\n".join(lines + [f"{name}: {text}" for name, text in self._terminals.items()])
