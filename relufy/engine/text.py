"""Text in, and text out as it is made."""

import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

from relufy.errors import UserError
from relufy.models.chat_template import ChatTemplate, Messages
from relufy.models.tokenizer import leading_token

# No vocabulary averages more characters to a token, so a longer prompt is refused without tokenizing it.
MOST_CHARS_PER_TOKEN = 64


def encode_prompt(tokenizer: Any, prompt: str, chat: bool, limit: int) -> list[int]:
    """A raw prompt gets the ids that transformers gives it, except that a BOS which it spells is not doubled."""
    if chat:
        return encode_chat(ChatTemplate(tokenizer), [{"role": "user", "content": prompt}], limit)
    check_text(prompt, limit)
    ids = tokenizer.encode(prompt, verbose=False)
    return ids[1:] if ids[:2] == 2 * [leading_token(tokenizer)] else ids


def encode_chat(template: ChatTemplate, messages: Messages, limit: int) -> list[int]:
    """Return the ids of the messages, and of the start of a reply."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError(f"The messages are {reprlib.repr(messages)}. Give a list with at least one.")
    for number, message in enumerate(messages, 1):
        if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise UserError(f"Message {number} is {reprlib.repr(message)}. Give a dict with a str as role and content.")
    check_text("".join(message["content"] for message in messages), limit)
    return template.encode(list(messages), open_reply=True)


def check_text(text: str, limit: int) -> None:
    if len(text) > limit * MOST_CHARS_PER_TOKEN:
        raise too_long(f"{len(text):,} characters", limit)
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
        raise too_long(f"{len(ids):,} tokens", limit)


def too_long(length: str, limit: int) -> UserError:
    return UserError(
        f"The prompt has {length}, past the context of {limit:,} tokens. "
        "Shorten it, or raise --max-context as far as the model allows."
    )


def stream_text(tokenizer: Any, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text that `tokens` add to `prompt`.

    Each is decoded behind those before it, since a token's leading space depends on them, and held back while it ends
    in half a character.
    """

    def added(before: list[int], pending: list[int]) -> str:
        known, whole = (
            tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (before, before + pending)
        )
        return whole[len(known) :]

    before, pending = prompt, list[int]()
    for token in tokens:
        pending.append(token)
        piece = added(before, pending)
        if piece and not piece.endswith("\ufffd"):
            yield piece
            before, pending = pending, []
    if piece := added(before, pending):
        yield piece
