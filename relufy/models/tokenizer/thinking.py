"""How a model marks its thinking, and how its chat template switches that on and off."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# Such as <think>, <seed:think>, <thought> and [THINK], or the tags that close them.
_TAG = re.compile(r"(?P<open><)/?(?P<name>(\w+:)?(think|thinking|thought|reasoning))>|\[/?THINK\]")
# Granite 3.3 and ERNIE 4.5 wrap the answer that follows the thinking.
_ANSWER_TAGS = "<response>", "</response>"
# The variables of Qwen3, SmolLM3, EXAONE 4 and GLM; and of Granite 3 and DeepSeek.
SWITCHES = "enable_thinking", "thinking"


@dataclass(frozen=True)
class ThinkingTags:
    start: str
    end: str
    answer: tuple[str, str] | None = None
    in_template: bool = True  # Some tokenizers reserve the tags for a model that does not think.

    @staticmethod
    def find(template: str, added_tokens: Iterable[str]) -> "ThinkingTags | None":
        named = _TAG.search(template)
        if not (tag := named or next(filter(None, map(_TAG.fullmatch, added_tokens)), None)):
            return None
        start, end = (f"<{tag['name']}>", f"</{tag['name']}>") if tag["open"] else ("[THINK]", "[/THINK]")
        return ThinkingTags(start, end, _ANSWER_TAGS if _ANSWER_TAGS[0] in template else None, bool(named))

    def block(self, thinking: str) -> str:
        """Return the thinking as the model writes it before an answer."""
        if self.start == "<think>":
            return f"{self.start}\n{thinking}\n{self.end}\n\n"
        return f"{self.start}{thinking}{self.end}"


def switch_variables(thinking: bool | None) -> dict[str, Any]:
    """Return the template's variables for that choice. Seed-OSS has a budget of tokens in place of a switch."""
    if thinking is None:
        return {}
    return dict.fromkeys(SWITCHES, thinking) | ({} if thinking else {"thinking_budget": 0})
