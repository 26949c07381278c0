"""Converts chat messages to token ids.

Message content is always encoded as text, even if it contains special tokens.
"""

import inspect
import json
import re
import secrets
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from tokenizers import Tokenizer

from relufy.counts import common_prefix
from relufy.errors import UserError, first_line
from relufy.models.tokenizer.markup import any_of
from relufy.models.tokenizer.quick import encode_without_gil

Messages = list[dict[str, Any]]
# Some templates print the date. Datasets use this fixed date, so that they render identically every day.
DATA_DATE = datetime(2025, 1, 1)
# A random string that no message can contain, so that token names built from it cannot be injected.
_SECRET = secrets.token_hex(8)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_REPLY = "REPLY0GOES0HERE"


class ChatTemplate:
    """A tokenizer's chat template. `date` is the date that the template prints, if any, and defaults to today."""

    def __init__(self, tokenizer: Any, date: datetime | None = None) -> None:
        self._tokenizer = tokenizer
        self._date = date
        self._added = {each.content: token for token, each in tokenizer.added_tokens_decoder.items()}

    def render(
        self,
        messages: Messages,
        *,
        open_reply: bool,
        tools: list[Any] | None = None,
        variables: dict[str, Any] | None = None,
    ) -> str:
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            raise UserError(
                f"{tokenizer.name_or_path} has no chat template. Give it plain text, or use an instruct model."
            )
        try:
            source = tokenizer.get_chat_template(tools=tools)
            # transformers cannot pass a function into a template, so the calls are replaced in its source.
            if date := self._date:
                source = _TODAY.sub(lambda call: json.dumps(date.strftime(call[2])), source)
            options: dict[str, Any] = {"chat_template": source, "tokenize": False, "add_generation_prompt": open_reply}
            if tools and "xml_tools" in source:  # SmolLM3's first template accepts tools only under this name.
                options["xml_tools"] = tools
            return tokenizer.apply_chat_template(messages, tools=tools, **options, **variables or {})
        except Exception as error:  # A template is a program and can raise any exception.
            roles = ", ".join(str(message["role"]) for message in messages[:8])
            raise UserError(f"The chat template refuses a chat with the roles {roles}: {first_line(error)}") from error

    def encode(self, messages: Messages, *, open_reply: bool) -> list[int]:
        text, encode = self.prepare(messages, open_reply=open_reply)
        return encode(text)

    def prepare(
        self,
        messages: Messages,
        *,
        open_reply: bool,
        tools: list[Any] | None = None,
        variables: dict[str, Any] | None = None,
    ) -> tuple[str, Callable[[str], list[int]]]:
        """Return the rendered chat and a function that encodes it, either whole or in chunks.

        Special tokens that appear inside messages are masked while the template renders. The template's own special
        tokens are then replaced by secret names, which a copy of the tokenizer recognizes instead of the usual names.
        `sanitize_control_tokens` in transformers is not used, because it works only on a whole chat and would treat
        `<think>` in a reply as text.
        """
        masks: dict[str, str] = {}

        def masked(value: Any, pattern: re.Pattern[str]) -> Any:
            if isinstance(value, str):
                return pattern.sub(lambda match: masks.setdefault(match[0], f"{_SECRET}m{len(masks)}m"), value)
            if isinstance(value, dict):
                return {masked(key, pattern): masked(each, pattern) for key, each in value.items()}
            return [masked(each, pattern) for each in value] if isinstance(value, list) else value

        reserved_in_replies, reserved_elsewhere = self._reserved
        messages = [
            masked(each, reserved_in_replies if each["role"] == "assistant" else reserved_elsewhere)
            for each in messages
        ]
        text = self._render_masked(
            messages, open_reply, masked(tools, reserved_elsewhere), masked(variables or {}, reserved_elsewhere)
        )
        if not masks:
            return text, partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
        # Match all added tokens, so that a long token is not mistaken for a shorter one inside it.
        text = self._any_added.sub(lambda match: self._secret_names.get(match[0], match[0]), text)
        unmasked = {mask: token for token, mask in masks.items()}
        return any_of(unmasked).sub(lambda match: unmasked[match[0]], text), self._encode_renamed

    def is_variable(self, name: str) -> bool:
        """Return whether transformers would pass the keyword `name` to the template instead of consuming it."""
        from transformers.utils.chat_template_utils import render_jinja_template

        functions = self._tokenizer.apply_chat_template, render_jinja_template
        own = {"self", "messages", *(each for function in functions for each in inspect.signature(function).parameters)}
        return name == "documents" or name not in own

    def warm_up(self) -> None:
        """Create the tokenizer copy now. Doing so holds the GIL, which would later stall a server's other requests."""
        with suppress(UserError):
            self._encode_renamed("")

    def reply_spans(self, ids: list[int], stop_ids: Collection[int]) -> list[range]:
        """Return the spans of a chat's earlier replies, each between its generation prompt and its stop token."""
        generation_prompt = self._generation_prompt
        replies = []
        start = None
        for at, token in enumerate(ids):
            if start is not None and token in stop_ids:
                replies.append(range(start, at))
                start = None
            elif (
                token == generation_prompt[-1]
                and ids[max(0, at + 1 - len(generation_prompt)) : at + 1] == generation_prompt
            ):
                start = at + 1
        return replies

    def turn_end(self) -> int | None:
        """Return the added token that ends a reply. Some model configs omit it from their stop token ids."""
        for text in self._sample_chats:
            if match := self._any_added.match(text.partition(_REPLY)[2].lstrip()):
                return self._added[match[0]]
        return None

    def _render_masked(
        self, messages: Messages, open_reply: bool, tools: list[Any] | None, variables: dict[str, Any]
    ) -> str:
        """Render masked messages. Any special token that an override inserts counts as one of the template's own."""
        return self.render(messages, open_reply=open_reply, tools=tools, variables=variables)

    @cached_property
    def _any_added(self) -> re.Pattern[str]:
        return any_of(self._added)

    @cached_property
    def _generation_prompt(self) -> list[int]:
        """The token ids of the generation prompt, or the last token of the user's turn if the template adds none."""
        closed, opened = (
            self.encode([{"role": "user", "content": "Hello"}], open_reply=each) for each in (False, True)
        )
        return opened[common_prefix(closed, opened) :] or opened[-1:]

    @cached_property
    def _sample_chats(self) -> list[str]:
        """The rendered sample chats that the template accepts: one turn, two turns, and two with a system prompt."""
        user = {"role": "user", "content": "Hello"}
        reply = {"role": "assistant", "content": _REPLY}
        texts = []
        for chat in [user, reply], [user, reply, user], [{"role": "system", "content": "Hello"}, user, reply, user]:
            with suppress(UserError):
                texts.append(self.render(chat, open_reply=False))
        return texts

    @cached_property
    def _reserved(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        """The regexes for the tokens to encode as plain text in assistant messages, and in all other messages.

        They differ because an assistant message may use tokens such as `<think>`.
        """
        special = [each.content for each in self._tokenizer.added_tokens_decoder.values() if each.special]
        special += [
            token for token in getattr(self._tokenizer, "chat_control_tokens", None) or () if token in self._added
        ]
        visible = [token for token in self._added if token.strip()]
        source = str(self._tokenizer.chat_template)
        turn_delimiters = [token for token in visible if any(token in text for text in self._sample_chats[1:])]
        named = [token for token in visible if token in source]
        return any_of([*special, *turn_delimiters]), any_of([*special, *turn_delimiters, *named])

    @cached_property
    def _secret_names(self) -> dict[str, str]:
        reserved = self._reserved[1]
        return {token: f"<{_SECRET}t{index}>" for token, index in self._added.items() if reserved.fullmatch(token)}

    @cached_property
    def _encode_renamed(self) -> Callable[[str], list[int]]:
        """The encode function of the tokenizer copy. It knows every secret name, so one copy serves all chats."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise UserError("A message contains a special token, which this tokenizer cannot encode as plain text.")
        names = self._secret_names
        spec = json.loads(self._tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        own_ids = {}
        for added in spec["added_tokens"]:
            added["content"] = names.get(added["content"], added["content"])
            own_ids[added["content"]] = added["id"]
        if spec["model"]["type"] == "Unigram":  # A Unigram model would still find the reserved tokens among its pieces.
            spec["model"]["vocab"] = [
                [_SECRET + piece if piece in names else piece, score] for piece, score in spec["model"]["vocab"]
            ]
        copy = Tokenizer.from_str(json.dumps(spec))
        # Loading the copy renumbers the added tokens, so map them back to their original ids.
        original_ids = {copy.token_to_id(token): index for token, index in own_ids.items()}
        return lambda text: [original_ids.get(token, token) for token in encode_without_gil(copy, text, False)]
