"""`Output`: the choices of one request, which each API presents as a body or as server-sent events."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from relufy.engine.sequence import Sequence
from relufy.server.choice import Choice, Delta
from relufy.server.echo import TokenLogprobs
from relufy.server.errors import ApiError

Json = dict[str, Any]


class Usage(NamedTuple):
    prompt: int
    cached: int
    generated: int
    thinking: int


class Output(ABC):
    """Each prompt has `n` consecutive choices. `token_bytes` is None unless the request asks for log-probabilities."""

    ID_PREFIX: ClassVar[str]

    def __init__(self, choices: list[Choice], n: int, token_bytes: Callable[[int], bytes] | None) -> None:
        self.id = self.ID_PREFIX + secrets.token_hex(12)
        self.choices = choices
        self.sequences: list[Sequence] = [each.sequence for each in choices]
        self.sequences += [each.scoring for each in choices[::n] if each.scoring]
        self._prompts = [each.sequence for each in choices[::n]]
        self._token_bytes = token_bytes

    def usage(self) -> Usage:
        """Count the tokens that have been read from the choices so far."""
        return Usage(
            sum(each.prompt_length for each in self._prompts),
            sum(each.cached or 0 for each in self._prompts),
            sum(each.reader.tokens for each in self.choices),
            sum(each.reader.thinking_tokens for each in self.choices),
        )

    @abstractmethod
    def whole(self) -> Json:
        """Return the body, once all sequences have finished."""

    @abstractmethod
    def first_events(self) -> list[Json]:
        """Return the events that are sent before the first token."""

    @abstractmethod
    def events(self, index: int, delta: Delta) -> list[Json]:
        """Return the events for new output of the choice at `index`."""

    @abstractmethod
    def last_events(self) -> list[Json]: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> list[Json]: ...

    @abstractmethod
    def encode(self, events: list[Json], last: bool) -> str: ...


def new_call_id() -> str:
    """Mistral's templates require nine letters and digits when the client sends the id back."""
    return secrets.token_hex(5)[:9]


def token_text(token: bytes) -> str:
    return token.decode(errors="backslashreplace")


def chat_logprobs(tokens: list[TokenLogprobs], token_bytes: Callable[[int], bytes]) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        return {"token": token_text(data := token_bytes(token)), "logprob": logprob, "bytes": list(data)}

    return [
        entry(token, logprobs.chosen) | {"top_logprobs": [entry(*other) for other in logprobs.top]}
        for token, _, _, logprobs in tokens
        if logprobs
    ]
