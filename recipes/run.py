"""run: continue a prompt and time it, or open a conversation."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from time import perf_counter
from typing import Any

from relufy.engine.chat import Conversation
from relufy.engine.engine import Engine
from relufy.engine.sampler import Sampler
from relufy.engine.text import check_fits, encode_prompt
from relufy.formats.storage import metadata_of
from relufy.models.chat_template import ChatTemplate
from relufy.models.tokenizer import load_tokenizer


def run(
    name: str,
    prompt: str,
    *,
    chat: bool,
    max_new_tokens: int | None,
    ignore_eos: bool,
    sampling: dict[str, Any],
    engine_options: dict[str, Any],
    on_text: Callable[[str], object],
) -> dict[str, Any]:
    """`sampling` goes to `Sampler`, and `engine_options` to `Engine.load`."""
    sampler = Sampler(**sampling)  # like the prompt, it is checked before the weights load
    limit = metadata_of(name).slots(engine_options.get("max_context"))
    tokenizer = load_tokenizer(name)
    ids = encode_prompt(tokenizer, prompt, chat, limit)
    check_fits(ids, limit)
    engine = Engine.load(name, **engine_options)
    engine._tokenizer = tokenizer
    shares: list[float] = []

    def tokens() -> Iterator[int]:
        for token in engine._continue(ids, max_new_tokens, sampler, ignore_eos, chat):
            if not shares:
                shares.append(engine._latest.share_computed())
            yield token

    timed = TimedTokens(tokens())
    text = ""
    for piece in engine._text_of(ids, timed, chat):
        on_text(piece)
        text += piece
    lazy = {"schedule": str(engine._schedule), "first_token_share": shares[0], "share": engine._latest.share_computed()}
    return {
        "text": text,
        "token_ids": timed.ids,
        "finish_reason": "stop" if not ignore_eos and timed.ids[-1] in engine._stops(chat) else "length",
        "prompt_tokens": len(ids),
        "backend": engine.backend,
        "placement": asdict(placement) if (placement := engine._loaded.placement) else None,
        "lazy": lazy if engine._schedule else None,
        "ttft_s": timed.ttft_s,
        "decode_tokens_per_s": timed.decode_tokens_per_s,
    }


def open_conversation(
    name: str, *, max_new_tokens: int | None, ignore_eos: bool, sampling: dict[str, Any], engine_options: dict[str, Any]
) -> Conversation:
    sampler = Sampler(**sampling)
    metadata_of(name)  # these two refuse a wrong model before its weights load
    ChatTemplate(load_tokenizer(name)).render([{"role": "user", "content": "Hello"}], open_reply=True)
    return Conversation(Engine.load(name, **engine_options), max_new_tokens, sampler, ignore_eos)


class TimedTokens:
    """Passes a stream of ids on, and notes when each came."""

    def __init__(self, tokens: Iterator[int]) -> None:
        self.ids: list[int] = []
        self._tokens, self._times = tokens, [perf_counter()]

    def __iter__(self) -> Iterator[int]:
        for token in self._tokens:
            self._times.append(perf_counter())
            self.ids.append(token)
            yield token

    @property
    def ttft_s(self) -> float | None:
        return self._times[1] - self._times[0] if self.ids else None

    @property
    def decode_tokens_per_s(self) -> float | None:
        """The first token belongs to the prefill."""
        return (len(self.ids) - 1) / (self._times[-1] - self._times[1]) if len(self.ids) > 1 else None
