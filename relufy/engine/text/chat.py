"""A multi-turn conversation. Earlier turns stay in the prefix cache, so each turn prefills little but new tokens."""

import logging
import sys
from collections.abc import Generator

from relufy.engine.engine import Engine
from relufy.engine.sampling.params import SamplingParams
from relufy.engine.sequence import Generation
from relufy.engine.text.prompts import encode_chat
from relufy.engine.text.reply import Reply
from relufy.engine.text.reply_parser import Segment

log = logging.getLogger(__name__)


class Conversation:
    def __init__(self, engine: Engine, params: SamplingParams, system: str | None = None) -> None:
        self._engine = engine
        self._params = params
        self._template = engine.template
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self.clear()

    def clear(self) -> None:
        """Clear the history, keeping the system prompt."""
        self._messages: list[dict[str, str]] = []
        self._last_turn: Generation | None = None

    def reply(self, message: str) -> Generator[Segment, None, None]:
        """Yield the thinking and text segments of the reply. An interrupted reply stays in the history as it is."""
        self._last_turn = self._engine.add_request(self._prompt_for(message), self._params, self._last_turn)
        pieces = []
        try:
            for piece in self._engine.segments(self._last_turn):
                pieces.append(piece)
                yield piece
        finally:
            self._engine.abort(self._last_turn)
            reply = Reply.of(pieces)
            thinking = {"reasoning_content": reply.reasoning_content} if reply.reasoning_content else {}
            self._messages.append({"role": "assistant", "content": reply.strip()} | thinking)

    def _prompt_for(self, message: str) -> list[int]:
        turn = {"role": "user", "content": message}
        limit = self._engine.max_context
        # This raises if the message does not fit in the context even without the history.
        self._engine.encode_chat([*self._system, turn], self._params.thinking)
        messages = [*self._messages, turn]
        prompt_budget = limit - min(self._params.max_new_tokens or limit, limit // 4)
        for dropped in range(0, len(messages), 2):
            prompt = encode_chat(self._template, self._system + messages[dropped:], sys.maxsize, self._params.thinking)
            if len(prompt) <= prompt_budget:
                break
        if dropped:
            log.warning(f"The context of {limit:,} tokens is full, so the oldest turns are forgotten.")
        self._messages = messages[dropped:]
        return prompt
