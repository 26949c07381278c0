"""Detects the format in which a model writes tool calls.

transformers parses replies only for the few tokenizers that declare a format, so the format is inferred by rendering a
sample chat.
"""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from relufy.errors import UserError
from relufy.models.tokenizer.call_arguments import DelimitedArguments, XmlArguments
from relufy.models.tokenizer.markup import SPACE, TAG, any_of, escaped, flexible_pattern
from relufy.models.tokenizer.thinking import HARMONY_MARK

_NAME = "probe0function"
_REPLY = "probe0reply"
_ID = "call00000"
_ARGUMENTS = {"probe0key": 1}
_PARAMETERS = {"type": "object", "properties": {"probe0key": {"type": "integer", "description": "A number"}}}
SAMPLE_TOOLS = [
    {"type": "function", "function": {"name": _NAME, "description": "A function", "parameters": _PARAMETERS}}
]
SAMPLE_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_USER = {"role": "user", "content": "Hello"}
_XML_CALL = re.compile(
    rf"{_NAME}(?P<after_name>>?)\s*(?P<opening><[^<>]*[=>])probe0key(?P<middle>[^\d]*?>)(?P<padding>\n?)1(?P=padding)"
    r"(?P<closing></[^<>]+>)\s*"
)
_DELIMITED_CALL = re.compile(rf"{_NAME}\{{probe0key:1\}}")
_DELIMITER = '<|"|>'
_NAME_THEN_ARGUMENTS = re.compile(rf'{_NAME}([^{{]*?)\{{\s*"probe0key":\s*1\s*\}}')


@dataclass(frozen=True)
class CallFormat:
    """The syntax of a block of tool calls: `head`, the calls separated by `between`, and `tail`.

    A call is either a JSON object that has its name and arguments under `keys`, or a name followed by `middle` and the
    arguments.
    """

    head: str
    between: str | None  # None if the template allows only one call per turn.
    tail: str
    keys: tuple[str, str] | None = ("name", "arguments")
    middle: str = ""
    labels: tuple[str, ...] = ()  # Any other keys of a call, such as its id.
    in_template: bool = True  # False if the template describes the tools but does not render a message's calls.
    keeps_content: bool = True  # Whether the template renders a message's text along with its calls.
    arguments: XmlArguments | DelimitedArguments | None = None  # None for JSON.
    patterns: tuple[str, str] | None = (
        None  # Regexes for `head` and `middle`, if the model writes them in several ways.
    )

    @staticmethod
    def of(render: Callable[..., str], ends: Collection[str]) -> "CallFormat":
        """Infer the format from a chat template's `render`. `ends` are the texts of the tokens that end a reply."""
        if _NAME not in (prompt := render([_USER], open_reply=True, tools=SAMPLE_TOOLS)):
            raise UserError("This model's chat template has no place for tools.")

        def chat(**reply: Any) -> str:
            return render([_USER, {"role": "assistant"} | reply], open_reply=False, tools=SAMPLE_TOOLS)

        before, _, after = chat(content=_REPLY).partition(_REPLY)

        def written(count: int) -> str:
            text = chat(content="", tool_calls=count * [SAMPLE_CALL]).removeprefix(before.rstrip())
            return any_of(ends).split(text.removesuffix(after))[0].strip()

        if HARMONY_MARK in before:
            return HARMONY
        if _NAME not in (one := written(1)):
            return next((each for each in (HERMES, GRANITE) if each.tags[0] in prompt), BARE)
        if one.count(_NAME) > 1 or not (calls := _find_calls(one)):
            raise UserError("This model's chat template writes tool calls in a form that relufy cannot read.")
        start, stop, form = calls[0]
        if form.arguments and not (TAG.search(one[:start]) and TAG.search(one[stop:])):
            raise UserError("This model's chat template has no tags around its tool calls, so relufy cannot find them.")
        between = None
        with suppress(UserError):
            if len(calls := _find_calls(two := written(2))) == 2:
                between = two[calls[0][1] : calls[1][0]]
        keeps_content = _REPLY in chat(content=_REPLY, tool_calls=[SAMPLE_CALL])
        tail = one[stop:]
        if isinstance(form.arguments, DelimitedArguments):  # Gemma 4's template goes on to open the tool's turn.
            tail = "".join(TAG.findall(tail)[:1])
        return replace(form, head=one[:start], between=between, tail=tail, keeps_content=keeps_content)

    @cached_property
    def tags(self) -> list[str]:
        inner = self.arguments.markup if self.arguments else ""
        return TAG.findall(f"{self.head} {self.middle} {self.between or ''} {self.tail} {inner}")

    @cached_property
    def head_pattern(self) -> str:
        return self.patterns[0] if self.patterns else flexible_pattern(self.head)

    @property
    def bare(self) -> bool:
        """Whether no tag marks a call, in which case the call must be the entire answer."""
        return not TAG.search(self.head)

    @cached_property
    def separator(self) -> str | None:
        """The regex between the calls of one block, or None if each call is its own block."""
        between = "".join((self.between or "").split())
        tail = "".join(self.tail.split())
        return None if not between or between.startswith(tail) else flexible_pattern(self.between or "")

    @cached_property
    def middle_pattern(self) -> str:
        """The regex for `middle`. Some Mistral models write a call id there."""
        middle = self.patterns[1] if self.patterns else flexible_pattern(self.middle).replace(_ID, "[a-zA-Z0-9]{9}")
        return SPACE + middle + SPACE

    def write(self, calls: list[dict[str, Any]]) -> str:
        """Render a message's `tool_calls` as the model would write them, for a template that omits them."""
        assert self.keys
        written = []
        for function in (call.get("function", call) for call in calls):
            arguments = function.get("arguments", {})
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            written.append(f'{{"{self.keys[0]}": {json.dumps(function.get("name"))}, "{self.keys[1]}": {text}}}')
        return self.head + (self.between or "\n").join(written) + self.tail


HERMES = CallFormat("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", in_template=False)
GRANITE = CallFormat("<|tool_call|>[", ", ", "]", in_template=False)
BARE = CallFormat("", None, "", in_template=False)
# gpt-oss names the recipient before or after the channel, and may leave out the content type.
_CHANNEL = escaped("<|channel|>") + "(?:commentary|analysis)"
HARMONY = CallFormat(
    "<|channel|>commentary to=functions.",
    None,
    "",
    keys=None,
    middle=" <|constrain|>json<|message|>",
    patterns=(
        rf"(?:{_CHANNEL} )?to=functions\.",
        f"(?:{_CHANNEL})? ?(?:(?:{escaped('<|constrain|>')})? ?(?:json|code))?{escaped('<|message|>')}",
    ),
)


def _find_calls(text: str) -> list[tuple[int, int, CallFormat]]:
    """Return the start, the end and the format of each sample call in `text`."""
    found = []
    for start in (each.start() for each in re.finditer("{", text)):
        with suppress(ValueError):
            call, stop = json.JSONDecoder().raw_decode(text, start)
            keys = [key for wanted in (_NAME, _ARGUMENTS) for key, value in call.items() if value == wanted]
            if len(keys) == 2:
                labels = tuple(key for key in call if key not in keys)
                found.append((start, stop, CallFormat("", None, "", (keys[0], keys[1]), labels=labels)))
    named = CallFormat("", None, "", None)
    found = found or [(*each.span(), replace(named, middle=each[1])) for each in _NAME_THEN_ARGUMENTS.finditer(text)]
    for each in () if found else _XML_CALL.finditer(text):
        arguments = XmlArguments(*each.group("opening", "middle", "closing", "padding"))
        found.append((*each.span(), replace(named, middle=each["after_name"], arguments=arguments)))
    delimited = replace(named, arguments=DelimitedArguments(_DELIMITER))
    return found or [(*each.span(), delimited) for each in _DELIMITED_CALL.finditer(text)]
