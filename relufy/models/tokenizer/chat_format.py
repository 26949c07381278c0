"""`ChatFormat`: a chat template, plus the thinking and tool call formats that are inferred from it."""

import secrets
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import Any

from relufy.errors import UserError
from relufy.models.tokenizer.call_format import SAMPLE_CALL, SAMPLE_TOOLS, CallFormat
from relufy.models.tokenizer.chat_template import ChatTemplate, Messages
from relufy.models.tokenizer.thinking import THINKING_VARIABLES, ThinkingTags, thinking_variables

_USER = {"role": "user", "content": "Hello"}
_THOUGHT = "probe0thought"
_TEXT_MARKER = secrets.token_hex(8)  # Marks the tool call before which a message's text must be inserted.


class ChatFormat(ChatTemplate):
    """A chat template that restores the parts of earlier replies that the template itself would omit.

    Those parts are inserted into the message text as the model wrote them.
    """

    def __init__(self, tokenizer: Any, stop_ids: Collection[int] = ()) -> None:
        super().__init__(tokenizer)
        self._stop_ids = stop_ids

    @cached_property
    def stop_ids(self) -> set[int]:
        """The stop token ids. They include the template's end-of-turn token, which older manifests may lack."""
        return {token for token in (*self._stop_ids, self.turn_end()) if token is not None}

    @cached_property
    def thinking_tags(self) -> ThinkingTags | None:
        return ThinkingTags.find(str(self._tokenizer.chat_template), self._added)

    @cached_property
    def call_format(self) -> CallFormat:
        """The tool call format. Accessing it raises UserError if the model cannot call tools."""
        return CallFormat.of(self.render, [self._tokenizer.decode([each]) for each in self.stop_ids])

    def tag_tokens(self, with_calls: bool) -> dict[int, str]:
        """Return the added tokens that delimit the parts of a reply.

        They are decoded as text even if they are special.
        """
        thinking = self.thinking_tags
        tags = thinking.tags if thinking else []
        tags += self.call_format.tags if with_calls else []
        return {self._added[tag]: tag for tag in tags if tag in self._added and self._added[tag] not in self.stop_ids}

    def _render_masked(
        self, messages: Messages, open_reply: bool, tools: list[Any] | None, variables: dict[str, Any]
    ) -> str:
        omitted_texts: list[str] = []
        messages = [
            self._restore_reply(each, omitted_texts) if each["role"] == "assistant" else each for each in messages
        ]
        text, *following = self.render(messages, open_reply=open_reply, tools=tools, variables=variables).split(
            _TEXT_MARKER
        )
        parts = [text]
        for content, rest in zip(omitted_texts, following, strict=False):
            before, tag, call = parts.pop().rpartition(self.call_format.tags[0])
            parts += [before, content, tag, call, rest]
        text = "".join(parts)
        return self._without_thinking(text) if open_reply and variables.get(THINKING_VARIABLES[0]) is False else text

    def _restore_reply(self, reply: dict[str, Any], omitted_texts: list[str]) -> dict[str, Any]:
        content = reply["content"]
        calls = reply.get("tool_calls")
        thinking = reply.get("reasoning_content")
        if self.thinking_tags and self.thinking_tags.header:
            # Harmony's template has its own key for thinking, and takes only that beside a call.
            thinking = "\n\n".join(filter(None, [thinking, calls and content]))
            return reply | {"content": "" if calls else content or ""} | ({"thinking": thinking} if thinking else {})
        if thinking and self.thinking_tags and not self._writes_thinking:
            content = self.thinking_tags.block(thinking) + content
        if not calls:
            return reply | {"content": content or self._empty_reply}
        if not (form := self.call_format_if_any):
            return reply | {"content": content}
        if not form.in_template:
            if content and not content[-1].isspace():
                content += "\n"
            content += form.write(calls)
            return {key: value for key, value in reply.items() if key != "tool_calls"} | {"content": content}
        if content and not form.keeps_content and not form.bare and "function" in calls[0]:
            omitted_texts.append(content)
            marked = calls[0] | {
                "function": calls[0]["function"] | {"name": _TEXT_MARKER + calls[0]["function"]["name"]}
            }
            return reply | {"content": "", "tool_calls": [marked, *calls[1:]]}
        return reply | {"content": content}

    def _without_thinking(self, prompt: str) -> str:
        """Close the thinking block in the prompt, for a template that has no option to disable thinking."""
        if not ((tags := self.thinking_tags) and tags.in_template):
            return prompt
        if prompt.rstrip().endswith(tags.end) and not tags.header:  # Harmony opens every reply with that text.
            return prompt
        if prompt.rstrip().endswith(tags.start):
            return prompt.rstrip().removesuffix(tags.start) + tags.block("")
        return prompt if self._can_disable_thinking else prompt + tags.block("")

    @cached_property
    def _can_disable_thinking(self) -> bool:
        on, off = (self.render([_USER], open_reply=True, variables=thinking_variables(each)) for each in (True, False))
        return on != off

    @cached_property
    def _writes_thinking(self) -> bool:
        """Whether the template renders `reasoning_content`.

        Such a template decides which turns keep their thinking. Turns in a tool-calling loop always do.
        """
        reply = {"role": "assistant", "content": "Hello", "reasoning_content": _THOUGHT}
        for more, tools in ({}, None), ({"tool_calls": [SAMPLE_CALL]}, SAMPLE_TOOLS):
            with suppress(UserError):
                if _THOUGHT in self.render([_USER, reply | more], open_reply=False, tools=tools):
                    return True
        return False

    @cached_property
    def _empty_reply(self) -> str:
        """The content to use for an empty reply. Mistral's templates reject an empty string."""
        with suppress(UserError):
            self.render([_USER, {"role": "assistant", "content": ""}, _USER], open_reply=True)
            return ""
        return " "

    @cached_property
    def call_format_if_any(self) -> CallFormat | None:
        with suppress(UserError):
            return self.call_format
        return None
