"""Tokenizes prompts and chat messages, and checks them against the context length."""

import reprlib
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from relufy.errors import UserError
from relufy.models.tokenizer.chat_template import ChatTemplate, Messages
from relufy.models.tokenizer.loading import leading_token
from relufy.models.tokenizer.thinking import thinking_variables

# No vocabulary averages more characters per token than this, so a longer prompt is rejected without tokenizing it.
MAX_CHARS_PER_TOKEN = 64
PIECE_CHARS = 1 << 15
TOKENS_PER_CUT = 64  # Splitting a text in two adds far fewer tokens than this.
_END_MARKER = secrets.token_hex(8)


def encode_prompt(tokenizer: Any, prompt: str, limit: int, add_special_tokens: bool = True) -> list[int]:
    """Tokenize a raw prompt as transformers does, except that a BOS token written in the prompt is not duplicated."""
    ids = encode_within(partial(tokenizer.encode, add_special_tokens=add_special_tokens, verbose=False), prompt, limit)
    return ids[1:] if add_special_tokens and ids[:2] == 2 * [leading_token(tokenizer)] else ids


def one_turn(message: str, system: str | None = None) -> Messages:
    system_messages = [] if system is None else [{"role": "system", "content": system}]
    return [*system_messages, {"role": "user", "content": message}]


def encode_chat(
    template: ChatTemplate,
    messages: Messages,
    limit: int,
    thinking: bool | None = None,
    tools: list[Any] | None = None,
    variables: dict[str, Any] | None = None,
    *,
    open_reply: bool = True,
    continued: str | None = None,
) -> list[int]:
    """Return the token ids of the messages, and with `open_reply`, of the generation prompt.

    `variables` go to the chat template. If `continued` names a field of the last message, the ids end with that field.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError(f"The messages are {reprlib.repr(messages)}. Give a list with at least one.")
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise UserError(f"Message {number} is {reprlib.repr(message)}. Give a dict with a str as role and content.")
        if not isinstance(message.get("reasoning_content"), str | None):
            raise UserError(f"The reasoning_content of message {number} is not a str.")
    check_text("".join(message["content"] for message in messages), limit)
    variables = thinking_variables(thinking) | (variables or {})
    if continued:
        messages = [*messages[:-1], messages[-1] | {continued: messages[-1][continued] + _END_MARKER}]
    text, encode = template.prepare(list(messages), open_reply=open_reply, tools=tools, variables=variables)
    if continued:
        text, found, _ = text.partition(_END_MARKER)
        if not found:
            raise UserError(f"The chat template omits the final message's {continued}, so it cannot be continued.")
    return encode_within(encode, text, limit)


def encode_within(encode: Callable[[str], list[int]], text: str, limit: int) -> list[int]:
    """Tokenize `text`, raising `PromptTooLong` early if it clearly exceeds `limit` tokens.

    Tokenization needs hundreds of bytes of memory per character, so a long text is first counted chunk by chunk.
    """
    check_text(text, limit)
    tokens = 0
    for start in range(0, len(text), PIECE_CHARS) if len(text) > max(limit, PIECE_CHARS) else ():
        tokens += len(encode(text[start : start + PIECE_CHARS])) - TOKENS_PER_CUT
        if tokens > limit:
            raise PromptTooLong(f"over {tokens:,} tokens", limit)
    return encode(text)


def check_text(text: str, limit: int) -> None:
    if len(text) > limit * MAX_CHARS_PER_TOKEN:
        raise PromptTooLong(f"{len(text):,} characters", limit)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"Character {error.start + 1:,} of the prompt, {text[error.start]!a}, is not valid Unicode. "
            "It may be half of an emoji, or a byte in another encoding."
        ) from error


def check_fits(ids: list[int], limit: int) -> None:
    if not ids:
        raise UserError("The prompt is empty. Give it some text.")
    if len(ids) > limit:
        raise PromptTooLong(f"{len(ids):,} tokens", limit)


class PromptTooLong(UserError):
    def __init__(self, length: str, limit: int) -> None:
        super().__init__(
            f"The prompt has {length}, past the context of {limit:,} tokens. "
            "Shorten it, or raise --max-context up to the model's limit."
        )
