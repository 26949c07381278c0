"""From tokens to text as they are made, up to a stop string."""

from collections.abc import Collection, Sequence
from typing import Any


class StopStrings:
    """Passes pieces of a text on, up to the first of some strings. An end that may be the start of one is held back."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self.found = stops, False
        self.held = ""  # Once a string is found, this starts with it.

    def push(self, piece: str) -> str:
        self.held += piece
        if self.found:
            return ""
        # The string that ends first counts, so that it does not matter where the pieces are cut.
        text = self.held
        whole = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        self.found = bool(whole)
        cut = min(whole)[1] if whole else min((_begun(text, stop) for stop in self._stops), default=len(text))
        self.held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        text, self.held = ("", self.held) if self.found else (self.held, "")
        return text


def _begun(text: str, stop: str) -> int:
    """Return where the longest end of the text that `stop` begins with starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start


class Detokenizer:
    """Gives the text that tokens add to a prompt.

    Each is decoded behind those before it, since its leading space depends on them, and held back while it ends in half
    a character. tokenizers' `DecodeStream` does that too, but cannot give up what it holds when the tokens end.
    """

    def __init__(
        self,
        tokenizer: Any,
        prompt: list[int],
        stops: Sequence[str] = (),
        hidden: Collection[int] = (),
        skip_special: bool = True,
    ) -> None:
        self._tokenizer, self._hidden, self._skip_special = tokenizer, hidden, skip_special
        self._before, self._pending, self._stops = prompt, list[int](), StopStrings(stops)
        self.length = 0  # of the text so far, with what is held back for a stop string

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._pending.append(token)
        piece = self._added()
        return self._passed(piece) if piece and not piece.endswith("\ufffd") else ""

    def flush(self) -> str:
        return (self._passed(self._added()) if self._pending else "") + self._stops.flush()

    def _passed(self, piece: str) -> str:
        self._before, self._pending, self.length = self._pending, [], self.length + len(piece)
        return self._stops.push(piece)

    def _added(self) -> str:
        known, whole = (
            self._tokenizer.decode(ids, skip_special_tokens=self._skip_special, clean_up_tokenization_spaces=False)
            for ids in (self._before, self._before + self._pending)
        )
        return whole[len(known) :]
