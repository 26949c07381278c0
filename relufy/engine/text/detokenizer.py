"""From tokens to text as they are made."""

from typing import Any

CONTEXT_TOKENS = 32  # of the prompt, which is enough to tell whether the first new token keeps its leading space


class Detokenizer:
    """Gives the text that tokens add to a prompt. Special tokens add none.

    Each is decoded behind those before it, since its leading space depends on them, and held back while it ends in half
    a character. tokenizers' `DecodeStream` does that too, but cannot give up what it holds when the tokens end.
    """

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer, self._before, self._pending = tokenizer, prompt[-CONTEXT_TOKENS:], list[int]()

    def push(self, token: int) -> str:
        self._pending.append(token)
        piece = self._added()
        return self._passed(piece) if piece and not piece.endswith("\ufffd") else ""

    def flush(self) -> str:
        return self._passed(piece) if self._pending and (piece := self._added()) else ""

    def spelling(self, token: int) -> str:
        return self._decode([token], skip_special=False)

    def is_special(self, token: int) -> bool:
        return not self._decode([token]) and bool(self.spelling(token))

    def _passed(self, piece: str) -> str:
        self._before, self._pending = self._pending, []
        return piece

    def _added(self) -> str:
        return self._decode(self._before + self._pending)[len(self._decode(self._before)) :]

    def _decode(self, ids: list[int], skip_special: bool = True) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False)
