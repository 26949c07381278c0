"""Finds the assistant's replies among a chat's token ids, for a loss on those alone.

A token that is only context is stored as the bitwise complement of its id, which is negative. The loss mask thus
travels with the ids through packing, batching and resuming.
"""

from contextlib import suppress

import torch

from relufy.counts import common_prefix
from relufy.data.documents import Chat
from relufy.errors import UserError
from relufy.models.tokenizer.chat_template import ChatTemplate, Messages


def token_ids(marked: torch.Tensor) -> torch.Tensor:
    return marked.maximum(~marked)


def is_target(marked: torch.Tensor) -> torch.Tensor:
    """Return whether the loss covers each prediction, which is every position but a window's first."""
    return marked[..., 1:] >= 0


class ReplyMarker:
    """A reply is what the model would generate: all from the generation prompt through the token that ends its turn.

    Few templates mark replies with `{% generation %}`, and searching for a role's header would also find it inside
    messages. So the chat is compared with renderings of its own beginning.
    """

    def __init__(self, template: ChatTemplate, eos: int | None) -> None:
        self._template, self._turn_end, self._eos = template, template.turn_end(), eos

    def mark(self, chat: Chat, ids: list[int]) -> list[int]:
        """Return the chat's `ids` and the EOS that ends a document, with all but the replies complemented."""
        marked = [~token for token in ids]
        for index, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                span = self._span(chat, index, ids)
                marked[span] = ids[span]
        if self._eos is not None:  # It is a target only if no other token teaches the model to end its reply.
            marked.append(self._eos if self._turn_end is None and marked[-1] >= 0 else ~self._eos)
        return marked

    def _span(self, chat: Chat, index: int, ids: list[int]) -> slice:
        start = self._prefix_length(chat, index, ids, open_reply=True)
        end = len(ids) if index + 1 == len(chat.messages) else self._prefix_length(chat, index + 1, ids, False)
        if start is None or (end is None and self._turn_end is None):
            differing = self._differing(chat, index, ids)
            start = differing.start if start is None else start
            end = differing.stop if end is None and self._turn_end is None else end
        stops = (at + 1 for at in range(start, end or len(ids)) if ids[at] in (self._turn_end, self._eos))
        return slice(start, next(stops, end))

    def _prefix_length(self, chat: Chat, count: int, ids: list[int], open_reply: bool) -> int | None:
        """Return the number of tokens of the first `count` messages, or None if the chat does not begin with those.

        Templates drop the thinking of earlier turns, or move the system prompt to the last one.
        """
        with suppress(UserError):  # A template may refuse part of a chat that it accepts whole.
            prefix = self._encode(chat, chat.messages[:count], open_reply)
            if prefix == ids[: len(prefix)]:
                return len(prefix)
        return None

    def _differing(self, chat: Chat, index: int, ids: list[int]) -> slice:
        """Return the tokens that change when the reply is replaced. Two are tried, since it may begin like one."""
        messages = chat.messages
        next_turn = next((at for at in range(index, len(messages)) if messages[at]["role"] == "user"), len(messages))
        others = [
            self._encode(chat, [*messages[:index], {"role": "assistant", "content": text}, *messages[next_turn:]])
            for text in ("A", "B")
        ]
        before = min(common_prefix(ids, other) for other in others)
        after = min(common_prefix(reversed(ids), reversed(other)) for other in others)
        return slice(before, len(ids) - after)

    def _encode(self, chat: Chat, messages: Messages, open_reply: bool = False) -> list[int]:
        text, encode = self._template.prepare(messages, open_reply=open_reply, tools=chat.tools)
        return encode(text)
