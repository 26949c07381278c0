"""run: continue a prompt and time it, or open a conversation."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from time import perf_counter
from typing import Any

from relufy.engine.engine import Engine
from relufy.engine.extras.lazy_prefill import LazyRunner
from relufy.engine.options import RuntimeOptions
from relufy.engine.sampling.params import SamplingParams
from relufy.engine.text.chat import Conversation
from relufy.engine.text.prompts import check_fits, encode_chat, encode_prompt, one_turn
from relufy.engine.text.reply import Reply
from relufy.engine.text.reply_parser import Segment
from relufy.formats.storage import metadata_of
from relufy.models.tokenizer.chat_format import ChatFormat
from relufy.models.tokenizer.quick import QuickTokenizer


def run(
    name: str,
    prompt: str,
    system: str | None,
    params: SamplingParams,
    top_logprobs: int | None,
    options: RuntimeOptions,
    on_segment: Callable[[Segment], object],
) -> dict[str, Any]:
    engine, ids = _load(name, prompt, system, params, options)
    sequence, lazy = engine.add_request(ids, params), dict[str, Any]()
    sequence.top_logprobs = top_logprobs

    def tokens() -> Iterator[int]:
        for token in engine.tokens(sequence):
            if isinstance(engine.runner, LazyRunner):
                lazy.update(schedule=str(engine.runner.schedule), share=engine.runner.share_computed(sequence))
                lazy.setdefault("first_token_share", lazy["share"])
            yield token

    timed, segments = TimedTokens(tokens()), []
    for segment in engine.segments(sequence, timed):
        on_segment(segment)
        segments.append(segment)
    reply = Reply.of(segments)
    return {
        "text": reply,
        "reasoning_content": reply.reasoning_content,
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
    return Conversation(_load(name, "Hello", system, params, options)[0], params, system)


def _load(
    name: str, prompt: str, system: str | None, params: SamplingParams, options: RuntimeOptions
) -> tuple[Engine, list[int]]:
    """Return the engine and the prompt's ids. An invalid model or prompt is rejected before the weights load."""
    limit, tokenizer = metadata_of(name).context(options.max_context), QuickTokenizer(name)
    if params.chat:
        ids = encode_chat(ChatFormat(tokenizer), one_turn(prompt, system), limit, params.thinking)
    else:
        ids = encode_prompt(tokenizer, prompt, limit)
    check_fits(ids, limit)
    return Engine.from_options(name, options, tokenizer), ids


class TimedTokens:
    """Wraps a stream of token ids and records when each one arrives."""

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
