"""`TextOptions`: which text a command reads. The command line imports this, so it needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

SELF = "self"  # The value of --data for text that is sampled from the model.


@dataclass(frozen=True)
class TextOptions:
    data: Sequence[str]
    text_column: str | None
    tokens: int
    seq_len: int | None
    seed: int

    @property
    def sampled(self) -> bool:
        """Whether all of the text is the model's own."""
        return list(self.data) == [SELF]
