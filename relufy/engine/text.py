"""From a prompt's text, or a chat's messages, to ids."""

import reprlib
from typing import Any

from relufy.errors import UserError
from relufy.models.chat_template import ChatTemplate, Messages
from relufy.models.tokenizer import leading_token

# No vocabulary averages more characters to a token, so a longer prompt is refused without tokenizing it.
MOST_CHARS_PER_TOKEN = 64


def encode_prompt(tokenizer: Any, prompt: str, chat: bool, limit: int, system: str | None = None) -> list[int]:
    """A raw prompt gets the ids that transformers gives it, except that a BOS which it spells is not doubled."""
    if chat:
        first = [] if system is None else [{"role": "system", "content": system}]
        return encode_chat(ChatTemplate(tokenizer), [*first, {"role": "user", "content": prompt}], limit)
    check_text(prompt, limit)
    ids = tokenizer.encode(prompt, verbose=False)
    return ids[1:] if ids[:2] == 2 * [leading_token(tokenizer)] else ids


def encode_chat(template: ChatTemplate, messages: Messages, limit: int, tools: list[Any] | None = None) -> list[int]:
    """Return the ids of the messages, and of the start of a reply."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError(f"The messages are {reprlib.repr(messages)}. Give a list with at least one.")
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise UserError(f"Message {number} is {reprlib.repr(message)}. Give a dict with a str as role and content.")
    check_text("".join(message["content"] for message in messages), limit)
    text, encode = template.prepare(list(messages), open_reply=True, tools=tools)
    check_text(text, limit)
    return encode(text)


def check_text(text: str, limit: int) -> None:
    if len(text) > limit * MOST_CHARS_PER_TOKEN:
        raise TooLong(f"{len(text):,} characters", limit)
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
        raise TooLong(f"{len(ids):,} tokens", limit)


class TooLong(UserError):
    def __init__(self, length: str, limit: int) -> None:
        super().__init__(
            f"The prompt has {length}, past the context of {limit:,} tokens. "
            "Shorten it, or raise --max-context as far as the model allows."
        )
