"""Truncates a reply at its first stop string."""

from collections.abc import Sequence

from relufy.engine.text.reply_parser import Part, Segment


class StopStrings:
    """Passes segments through up to the first stop string, holding back any suffix that could begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = list[Segment]()
        self.found = False

    def involves(self, special_token: str) -> bool:
        """Return whether a stop string contains the special token or is a prefix of it.

        Other special tokens do not count as part of the text.
        """
        return any(special_token in stop or special_token.startswith(stop) for stop in self._stops)

    def push(self, segment: Segment) -> list[Segment]:
        if self.found:
            return []
        self._held.append(segment)
        text = "".join(each.text for each in self._held)
        # The stop string that ends first wins, so the result does not depend on where the segments are split.
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        self.found = bool(matches)
        return self._take(
            min(matches)[1]
            if matches
            else min((_partial_match_start(text, stop) for stop in self._stops), default=len(text))
        )

    def flush(self) -> list[Segment]:
        return [] if self.found else self._take(sum(len(each.text) for each in self._held))

    def _take(self, length: int) -> list[Segment]:
        taken = []
        while self._held and len(self._held[0].text) <= length:
            taken.append(self._held.pop(0))
            length -= len(taken[-1].text)
        if length:
            part, text = self._held[0]
            taken.append(Segment(part, text[:length]))
            self._held[0] = Segment(part, text[length:])
        return [each for each in taken if each.part is not Part.SPECIAL]


def _partial_match_start(text: str, stop: str) -> int:
    """Return the start index of the longest suffix of `text` that is a prefix of `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
