"""Incremental detokenization."""

from typing import Any

# This many prompt tokens are enough to tell whether the first output token keeps its leading space.
CONTEXT_TOKENS = 32


class Detokenizer:
    """Returns the text that each new token adds to a prompt. Special tokens add no text.

    A token is decoded together with the preceding tokens, because its leading space depends on them, and its text is
    held back while it ends in an incomplete character. `DecodeStream` in the tokenizers library does the same, but it
    cannot flush the held text at the end of the stream.
    """

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        self._context = prompt[-CONTEXT_TOKENS:]
        self._pending = list[int]()

    def push(self, token: int) -> str:
        self._pending.append(token)
        piece = self._pending_text()
        return self._commit(piece) if piece and not piece.endswith("\ufffd") else ""

    def flush(self) -> str:
        return self._commit(piece) if self._pending and (piece := self._pending_text()) else ""

    def spelling(self, token: int) -> str:
        return self._decode([token], skip_special=False)

    def is_special(self, token: int) -> bool:
        return not self._decode([token]) and bool(self.spelling(token))

    def _commit(self, piece: str) -> str:
        self._context = self._pending
        self._pending = []
        return piece

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _decode(self, ids: list[int], skip_special: bool = True) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)
