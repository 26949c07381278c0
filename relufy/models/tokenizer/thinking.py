"""The tags that delimit a model's thinking, and the chat template variables that turn thinking on and off."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# Matches tags such as <think>, <seed:think>, <thought> and [THINK], and their closing tags.
_TAG = re.compile(r"(?P<open><)/?(?P<name>(\w+:)?(think|thinking|thought|reasoning))>|\[/?THINK\]")
# Granite 3.3 and ERNIE 4.5 wrap the answer that follows the thinking in these tags.
_ANSWER_TAGS = "<response>", "</response>"
# Qwen3, SmolLM3, EXAONE 4 and GLM use the first variable. Granite 3 and DeepSeek use the second.
THINKING_VARIABLES = "enable_thinking", "thinking"


@dataclass(frozen=True)
class ThinkingTags:
    start: str
    end: str
    answer: tuple[str, str] | None = None
    in_template: bool = True  # False if only the tokenizer has the tags, as with some models that do not think.

    @staticmethod
    def find(template: str, added_tokens: Iterable[str]) -> "ThinkingTags | None":
        named = _TAG.search(template)
        if not (tag := named or next(filter(None, map(_TAG.fullmatch, added_tokens)), None)):
            return None
        start, end = (f"<{tag['name']}>", f"</{tag['name']}>") if tag["open"] else ("[THINK]", "[/THINK]")
        return ThinkingTags(start, end, _ANSWER_TAGS if _ANSWER_TAGS[0] in template else None, bool(named))

    def block(self, thinking: str) -> str:
        """Return `thinking` wrapped in the tags, as the model writes it before an answer."""
        if self.start == "<think>":
            return f"{self.start}\n{thinking}\n{self.end}\n\n"
        return f"{self.start}{thinking}{self.end}"


def thinking_variables(thinking: bool | None) -> dict[str, Any]:
    """Return the template variables that turn thinking on or off. Seed-OSS takes a token budget instead of a flag."""
    if thinking is None:
        return {}
    return dict.fromkeys(THINKING_VARIABLES, thinking) | ({} if thinking else {"thinking_budget": 0})
