"""run: continue a prompt and time it, or open a conversation."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from time import perf_counter
from typing import Any

from relufy.engine.chat import Conversation
from relufy.engine.engine import Engine
from relufy.engine.lazy_prefill import LazyRunner
from relufy.engine.options import RuntimeOptions
from relufy.engine.sampling_params import SamplingParams
from relufy.engine.text import check_fits, encode_prompt
from relufy.formats.storage import metadata_of
from relufy.models.quick_tokenizer import QuickTokenizer


def run(
    name: str,
    prompt: str,
    system: str | None,
    params: SamplingParams,
    top_logprobs: int | None,
    options: RuntimeOptions,
    on_text: Callable[[str], object],
) -> dict[str, Any]:
    limit, tokenizer = metadata_of(name).context(options.max_context), QuickTokenizer(name)
    check_fits(ids := encode_prompt(tokenizer, prompt, params.chat, limit, system), limit)  # before the weights load
    engine = Engine.from_options(name, options)
    engine.tokenizer = tokenizer
    sequence, lazy = engine.add_request(ids, params), dict[str, Any]()
    sequence.top_logprobs = top_logprobs

    def tokens() -> Iterator[int]:
        for token in engine.tokens(sequence):
            if isinstance(engine.runner, LazyRunner):
                lazy.update(schedule=str(engine.runner.schedule), share=engine.runner.share_computed(sequence))
                lazy.setdefault("first_token_share", lazy["share"])
            yield token

    timed, text = TimedTokens(tokens()), ""
    for piece in engine.text(sequence, timed):
        on_text(piece)
        text += piece
    return {
        "text": text,
        "token_ids": timed.ids,
        "finish_reason": sequence.finish_reason,
        "logprobs": None if top_logprobs is None else [each._asdict() for each in sequence.logprobs],
        "drafted": sequence.drafted,
        "accepted": sequence.accepted,
        "prompt_tokens": len(ids),
        "backend": engine.backend,
        "placement": asdict(placement) if (placement := engine.model.placement) else None,
        "lazy": lazy or None,
        "ttft_s": timed.ttft_s,
        "decode_tokens_per_s": timed.decode_tokens_per_s,
    }


def open_conversation(name: str, system: str | None, params: SamplingParams, options: RuntimeOptions) -> Conversation:
    limit = metadata_of(name).context(options.max_context)  # These two refuse a wrong model before its weights load.
    encode_prompt(tokenizer := QuickTokenizer(name), "Hello", True, limit, system)
    engine = Engine.from_options(name, options)
    engine.tokenizer = tokenizer
    return Conversation(engine, params, system)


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
