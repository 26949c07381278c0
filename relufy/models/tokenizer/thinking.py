"""The tags that delimit a model's thinking, and the chat template variables that turn thinking on and off."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from relufy.models.tokenizer.markup import TAG

# Matches tags such as <think>, <seed:think>, <thought> and [THINK], and their closing tags.
_TAG = re.compile(r"(?P<open><)/?(?P<name>(\w+:)?(think|thinking|thought|reasoning))>|\[/?THINK\]")
# Granite 3.3 and ERNIE 4.5 wrap the answer that follows the thinking in these tags.
_ANSWER_TAGS = "<response>", "</response>"
# Qwen3, SmolLM3, EXAONE 4 and GLM use the first variable. Granite 3 and DeepSeek use the second.
THINKING_VARIABLES = "enable_thinking", "thinking"
HARMONY_MARK = "<|channel|>final<|message|>"  # It shows the Harmony format of gpt-oss.


@dataclass(frozen=True)
class ThinkingTags:
    start: str
    end: str
    answer: tuple[str, str] | None = None
    in_template: bool = True  # False if only the tokenizer has the tags, as with some models that do not think.
    header: str | None = None  # The regex for the headers of Harmony's messages, which are not part of the answer.

    @property
    def tags(self) -> list[str]:
        return [*TAG.findall(f"{self.start} {self.end}"), *(self.answer or ()), *["<|constrain|>"] * bool(self.header)]

    @staticmethod
    def find(template: str, added_tokens: Iterable[str]) -> "ThinkingTags | None":
        if HARMONY_MARK in template:
            return _HARMONY
        if _GEMMA4.start in template:
            return _GEMMA4
        named = _TAG.search(template)
        if not (tag := named or next(filter(None, map(_TAG.fullmatch, added_tokens)), None)):
            return None
        start, end = (f"<{tag['name']}>", f"</{tag['name']}>") if tag["open"] else ("[THINK]", "[/THINK]")
        return ThinkingTags(start, end, _ANSWER_TAGS if _ANSWER_TAGS[0] in template else None, bool(named))

    def block(self, thinking: str) -> str:
        """Return `thinking` wrapped in the tags, as the model writes it before an answer."""
        if self.start == "<think>":
            return f"{self.start}\n{thinking}\n{self.end}\n\n"
        if self == _GEMMA4:
            return f"{self.start}\n{thinking}{self.end}"
        return f"{self.start}{thinking}{self.end}"


_GEMMA4 = ThinkingTags("<|channel>thought", "<channel|>")
_HARMONY = ThinkingTags(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    header=r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w{1,16})?<\|message\|>"
    r"|<\|end\|><\|start\|>assistant",
)


def thinking_variables(thinking: bool | None) -> dict[str, Any]:
    """Return the template variables that turn thinking on or off. Seed-OSS takes a token budget instead of a flag."""
    if thinking is None:
        return {}
    return dict.fromkeys(THINKING_VARIABLES, thinking) | ({} if thinking else {"thinking_budget": 0})
