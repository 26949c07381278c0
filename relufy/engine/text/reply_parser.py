"""A streaming parser that splits a reply into thinking, answer text and tool calls."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import regex

from relufy.models.tokenizer.call_arguments import ParameterTypes
from relufy.models.tokenizer.call_format import CallFormat
from relufy.models.tokenizer.markup import SPACE, TAG, flexible_pattern
from relufy.models.tokenizer.thinking import ThinkingTags

_WHITESPACE = " \t\r\n"
_NEVER = "(?!)"


class Part(Enum):
    THINKING = auto()
    SKIPPED = auto()  # The thinking tags, and the whitespace between parts.
    TEXT = auto()
    MARKUP = auto()  # Everything in a tool call except its arguments.
    ARGUMENTS = auto()
    CALL_END = auto()  # Marks the end of a tool call and has no text.
    SPECIAL = auto()  # A special token, which is visible only to stop strings.


class Segment(NamedTuple):
    part: Part
    text: str


@dataclass(frozen=True)
class ReplyFormat:
    """Describes the parts that a reply may contain. By default, a reply is plain text."""

    thinking: ThinkingTags | None = None
    starts_thinking: bool = False  # The prompt ends inside an open thinking block.
    calls: CallFormat | None = None
    functions: Sequence[str] = ()
    must_call: bool = False
    json_answer: bool = False
    tag_tokens: dict[int, str] = field(default_factory=dict)
    parameter_types: Mapping[str, ParameterTypes] = field(default_factory=dict)  # By function.
    continues: bool = False  # The prompt ends with the start of the reply, which is thinking or text.

    @cached_property
    def call_start(self) -> str:
        """The regex that starts a tool call. A tag that is not followed by JSON is treated as ordinary text."""
        if not (form := self.calls):
            return _NEVER
        names = "|".join(map(regex.escape, self.functions))
        opening = r"\{" if form.keys else ""
        if not form.keys and (form.bare or self.must_call):
            opening = f"({names}){form.middle_pattern}" + r"\{" * (not form.arguments)
        # Any other JSON is an answer, so only a known function name identifies a tool call.
        elif form.keys and form.bare and not self.must_call:
            kind, name, arguments = (flexible_pattern(f'"{each}":') + SPACE for each in ("type", *form.keys))
            opening += f'{SPACE}({kind}"function"{SPACE},{SPACE})?{name}"({names})"{SPACE},{SPACE}{arguments}'
        head = form.head_pattern + SPACE * bool(form.head and opening)
        return f"(?P<head>{head}){opening}"

    @cached_property
    def patterns(self) -> dict[str, regex.Pattern[str]]:
        tags, form = self.thinking, self.calls
        answer = [regex.escape(each) for each in tags.answer] if tags and tags.answer else [_NEVER, _NEVER]
        header = (tags and tags.header) or _NEVER
        in_text = f"{SPACE}{answer[1]}" if tags and tags.answer else header
        sources = {
            "thinking_start": SPACE + regex.escape(tags.start) if tags else _NEVER,
            "thinking_end": SPACE + regex.escape(tags.end) if tags else _NEVER,
            "answer_start": answer[0],
            "header": header,
            "first_call": SPACE + self.call_start if form else _NEVER,
            "in_text": in_text + (f"|{self.call_start}" if form and not form.bare else ""),
            "after_call": _NEVER,
        }
        if form:
            sources["after_call"] = f"(?P<tail>{SPACE + flexible_pattern(form.tail) if form.tail.strip() else ''})"
            sources["after_call"] += f"|{SPACE}{form.separator}" if form.separator else ""
        if form and form.arguments:
            opening, closing = map(regex.escape, form.arguments.text_delimiters)
            sources["in_call"] = f"{opening}|(?P<end>{regex.escape(TAG.findall(form.tail)[0])})"
            sources["in_value"] = closing
        return {name: regex.compile(source) for name, source in sources.items()}


class Phase(Enum):
    START = auto()
    THINKING_START = auto()
    THINKING = auto()
    THINKING_END = auto()
    ANSWER_START = auto()  # Also the phase just after a block of tool calls.
    TEXT = auto()
    JSON = auto()  # A JSON answer, inside which nothing is treated as markup.
    CALL = auto()
    CALL_END = auto()


class ReplyParser:
    """Assigns every character of a reply to exactly one segment.

    Text that may be the start of a tag is held back until that is decided. All field values are immutable, so a shallow
    copy of the parser can try out a token.
    """

    def __init__(self, form: ReplyFormat) -> None:
        self._reply_format = form
        self.held = ""
        self.phase = Phase.THINKING_START if form.starts_thinking else Phase.START
        if form.continues:
            self.phase = Phase.THINKING if form.starts_thinking else Phase.TEXT
        self.blocks = 0  # The number of completed blocks of tool calls.
        self.after_block = 0  # The number of characters after the last block.
        self._depth = 0
        self._in_string = False
        self._escaped = False
        self._segments: tuple[Segment, ...] = ()

    @property
    def thinking(self) -> bool:
        return self.phase in (Phase.THINKING_START, Phase.THINKING)

    @property
    def calling(self) -> bool:
        return self.phase in (Phase.CALL, Phase.CALL_END)

    def push(self, text: str) -> tuple[Segment, ...]:
        self.held = self.held + text
        self._segments = ()
        while (self.held or self.phase is Phase.CALL_END) and _PHASE_HANDLERS[self.phase](self):
            pass
        return self._segments

    def flush(self) -> tuple[Segment, ...]:
        """Return the text that is still held back. Call this when the reply has ended."""
        self._segments = ()
        blank = not self.held.strip(_WHITESPACE)
        if self.thinking:
            self._emit(Part.THINKING, len(self.held.rstrip(_WHITESPACE)))
        skipped = self.thinking or (self.blocks and blank)
        self._emit(Part.MARKUP if self.calling else Part.SKIPPED if skipped else Part.TEXT, len(self.held))
        return self._segments

    # Each phase handler below consumes as much held text as it can, and returns whether parsing should continue.

    def _start(self) -> bool:
        if found := self._match("thinking_start"):
            return not found.partial and self._enter(Phase.THINKING_START, Part.SKIPPED, found.end())
        return self._enter(Phase.ANSWER_START)

    def _thinking_start(self) -> bool:
        return self._skip_whitespace() and self._enter(Phase.THINKING)

    def _thinking(self) -> bool:
        found = self._search("thinking_end", Part.THINKING)
        return found is not None and self._enter(Phase.THINKING_END, Part.SKIPPED, len(found[0]))

    def _thinking_end(self) -> bool:
        if not self._skip_whitespace():
            return False
        if found := self._match("answer_start"):
            return not found.partial and self._enter(Phase.THINKING_END, Part.SKIPPED, found.end())
        return self._enter(Phase.ANSWER_START)

    def _answer_start(self) -> bool:
        if found := self._match("first_call"):
            if found.partial:
                return False
            self._emit(Part.SKIPPED, found.start("head"))
            return self._enter(Phase.CALL, Part.MARKUP, len(found["head"]))
        if found := self._match("header"):
            return not found.partial and self._enter(Phase.ANSWER_START, Part.SKIPPED, found.end())
        if not (self._reply_format.json_answer and not self.blocks):
            return self._enter(Phase.TEXT)
        first = self.held.lstrip(_WHITESPACE)[:1]
        return bool(first) and self._enter(Phase.JSON if first in '{["' else Phase.TEXT)

    def _text(self) -> bool:
        if not (found := self._search("in_text", Part.TEXT)):
            return False
        if (head := found.groupdict().get("head")) is None:
            return self._enter(Phase.TEXT, Part.SKIPPED, len(found[0]))
        return self._enter(Phase.CALL, Part.MARKUP, len(head))

    def _json(self) -> bool:
        self._emit(Part.TEXT, len(self.held))
        return False

    def _call(self) -> bool:
        """Consume one character of a tool call.

        A grammar keeps the call well formed, so counting braces is enough to find its arguments and its end.
        """
        if self._reply_format.calls and self._reply_format.calls.arguments:
            return self._call_without_json()
        char, before = self.held[0], self._depth
        if self._in_string:
            self._in_string = self._escaped or char != '"'
            self._escaped = not self._escaped and char == "\\"
        else:
            self._in_string = char == '"' and self._depth > 0
            self._depth += (char == "{") - (char == "}" and self._depth > 0)
        arguments_depth = 2 if self._reply_format.calls and self._reply_format.calls.keys else 1
        self._emit(Part.ARGUMENTS if max(before, self._depth) >= arguments_depth else Part.MARKUP, 1)
        if before and not self._depth:
            self._segments = (*self._segments, Segment(Part.CALL_END, ""))
            self.phase = Phase.CALL_END
        return True

    def _call_without_json(self) -> bool:
        """The call ends at the first tag of its tail that is not inside a value. Its name counts as arguments."""
        if not (found := self._search("in_value" if self._in_string else "in_call", Part.ARGUMENTS)):
            return False
        if found.groupdict().get("end") is None:
            self._in_string = not self._in_string
            return self._enter(Phase.CALL, Part.ARGUMENTS, len(found[0]))
        self._segments = (*self._segments, Segment(Part.CALL_END, ""))
        return self._enter(Phase.CALL_END)

    def _call_end(self) -> bool:
        if not (found := self._match("after_call")) or found.partial:
            return False
        if found["tail"] is None:
            return self._enter(Phase.CALL, Part.MARKUP, found.end())
        self._enter(Phase.ANSWER_START, Part.MARKUP, found.end())
        self.blocks = self.blocks + 1
        self.after_block = len(self.held)
        return True

    def _match(self, name: str) -> regex.Match[str] | None:
        return self._reply_format.patterns[name].match(self.held, partial=True)

    def _search(self, name: str, before: Part) -> regex.Match[str] | None:
        """Emit the text before any full or partial match, and return the match if it is full."""
        found = self._reply_format.patterns[name].search(self.held, partial=True)
        self._emit(before, found.start() if found else len(self.held))
        return None if not found or found.partial else found

    def _skip_whitespace(self) -> bool:
        self._emit(Part.SKIPPED, len(self.held) - len(self.held.lstrip(_WHITESPACE)))
        return bool(self.held)

    def _enter(self, phase: Phase, part: Part = Part.SKIPPED, length: int = 0) -> bool:
        self._emit(part, length)
        self.phase = phase
        return True

    def _emit(self, part: Part, length: int) -> None:
        text = self.held[:length]
        self.held = self.held[length:]
        earlier = self._segments
        if text and earlier and earlier[-1].part is part:
            self._segments = (*earlier[:-1], Segment(part, earlier[-1].text + text))
        elif text:
            self._segments = (*earlier, Segment(part, text))


_PHASE_HANDLERS: dict[Phase, Callable[[ReplyParser], bool]] = {
    Phase.START: ReplyParser._start,
    Phase.THINKING_START: ReplyParser._thinking_start,
    Phase.THINKING: ReplyParser._thinking,
    Phase.THINKING_END: ReplyParser._thinking_end,
    Phase.ANSWER_START: ReplyParser._answer_start,
    Phase.TEXT: ReplyParser._text,
    Phase.JSON: ReplyParser._json,
    Phase.CALL: ReplyParser._call,
    Phase.CALL_END: ReplyParser._call_end,
}


class Call(NamedTuple):
    name: str
    arguments: str  # JSON text, exactly as the model wrote it if it wrote JSON.


class CallCollector:
    """Assembles tool calls from their segments."""

    def __init__(self, form: ReplyFormat) -> None:
        self._reply_format = form
        self.calls = list[Call]()
        self._markup = self._arguments = ""

    def add(self, segment: Segment) -> None:
        if segment.part is Part.MARKUP:
            self._markup += segment.text
        elif segment.part is Part.ARGUMENTS:
            self._arguments += segment.text
        elif segment.part is Part.CALL_END:
            self.calls += [Call(name, self._json(name))] if (name := self._name()) else []
            self._markup = self._arguments = ""

    def unfinished(self, ended: bool) -> Call | None:
        """Return the call that is being written, with the start of its arguments as JSON.

        Until the reply has `ended`, a call counts only once its arguments begin, since its name may still grow.
        """
        if not (self._arguments or ended) or not (name := self._name()):
            return None
        if not ((form := self._reply_format.calls) and form.arguments):
            return Call(name, self._arguments)
        if not (text := self._arguments.lstrip().removeprefix(name)):
            return Call(name, "") if ended else None
        return Call(name, form.arguments.json_prefix(text, self._reply_format.parameter_types.get(name, {})))

    def _json(self, name: str) -> str:
        if (form := self._reply_format.calls) and form.arguments:
            types = self._reply_format.parameter_types.get(name, {})
            return form.arguments.to_json(self._arguments.lstrip().removeprefix(name), types)
        return self._arguments or "{}"

    def _name(self) -> str | None:
        if not (form := self._reply_format.calls):
            return None
        names = "|".join(map(regex.escape, self._reply_format.functions))
        markup = regex.sub(r"\\u[0-9a-fA-F]{4}", lambda escape: json.loads(f'"{escape[0]}"'), self._markup)
        if form.arguments:
            found = regex.match(rf"{SPACE}({names})(?![\w.-])", self._arguments)
        elif form.keys:
            found = regex.search(flexible_pattern(f'"{form.keys[0]}":') + f'{SPACE}"({names})"', markup)
        else:
            openings = "|".join(filter(None, [form.head_pattern, form.separator]))
            found = regex.search(f"(?:{openings}){SPACE}({names}){form.middle_pattern}$", markup)
        return found[1] if found else None
