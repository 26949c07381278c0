"""A conversation, in which each turn computes only what the cache does not hold yet."""

import logging
from collections.abc import Generator, Iterator

from relufy.engine.engine import Engine
from relufy.engine.sampler import Sampler
from relufy.engine.text import check_text
from relufy.errors import UserError
from relufy.models.chat_template import ChatTemplate

log = logging.getLogger(__name__)


class Conversation:
    """It must have the engine to itself."""

    def __init__(self, engine: Engine, max_new_tokens: int | None, sampler: Sampler, ignore_eos: bool = False) -> None:
        self._engine, self._count, self._sampler, self._ignore_eos = engine, max_new_tokens, sampler, ignore_eos
        self._template = ChatTemplate(engine._tokenizer)
        self._messages: list[dict[str, str]] = []
        self._cached: list[int] = []

    def reply(self, message: str) -> Generator[str, None, None]:
        """Pieces of text. A reply that is broken off counts as far as it came."""
        prompt, pieces = self._prompt_for(message), []
        try:
            for piece in self._engine._text_of(prompt, self._tokens(prompt), chat=True):
                pieces.append(piece)
                yield piece
        finally:
            self._messages.append({"role": "assistant", "content": "".join(pieces).strip()})

    def _prompt_for(self, message: str) -> list[int]:
        turn, limit = {"role": "user", "content": message}, self._engine.max_context
        check_text(message, limit)
        if len(self._template.encode([turn], open_reply=True)) > limit:
            raise UserError(f"That message is past the context of {limit:,} tokens. Shorten it.")
        messages, room = [*self._messages, turn], limit - min(self._count or limit, limit // 4)
        for dropped in range(0, len(messages), 2):
            if len(prompt := self._template.encode(messages[dropped:], open_reply=True)) <= room:
                break
        if dropped:
            log.warning(f"The context of {limit:,} tokens is full, so the oldest turns are forgotten.")
        self._messages = messages[dropped:]
        return self._engine._checked(prompt)

    def _tokens(self, prompt: list[int]) -> Iterator[int]:
        # Ids are compared, since a template may rewrite earlier turns, and a reply may come back as other tokens.
        same = [old == new for old, new in zip(self._cached, prompt[:-1], strict=False)]
        shared = [*same, False].index(False)
        self._cached, made = [], list[int]()  # a prefill that is broken off leaves nothing to rely on
        for token in self._engine._continue(prompt, self._count, self._sampler, self._ignore_eos, True, shared):
            self._cached = prompt + made  # the newest token has not been through the model
            made.append(token)
            yield token
