"""The response bodies of completions and chat completions, both whole and streamed."""

import json
import time
from collections.abc import Callable

from relufy.engine.sampling.batched import Logprobs
from relufy.server.choice import CallDelta, Choice, Delta
from relufy.server.echo import TokenLogprobs
from relufy.server.errors import ApiError
from relufy.server.output import Json, Output, chat_logprobs, new_call_id, token_text
from relufy.server.protocol import Request, StreamOptions


class Completion(Output):
    ID_PREFIX = "cmpl-"
    RESPONSE_OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(
        self, model: str, choices: list[Choice], request: Request, token_bytes: Callable[[int], bytes] | None
    ) -> None:
        super().__init__(choices, request.n, token_bytes)
        self._options = request.stream_options or StreamOptions()
        self._shared = {"id": self.id, "created": int(time.time()), "model": model}

    def whole(self) -> Json:
        choices = [self._choice(index, each.whole(), streamed=False) for index, each in enumerate(self.choices)]
        return self._shared | {"object": self.RESPONSE_OBJECT, "choices": choices, "usage": self._usage()}

    def first_events(self) -> list[Json]:
        return []

    def events(self, index: int, delta: Delta) -> list[Json]:
        return [self._chunk([self._choice(index, delta, streamed=True)])]

    def last_events(self) -> list[Json]:
        return [self._chunk([]) | {"usage": self._usage()}] if self._options.include_usage else []

    def error_events(self, error: ApiError) -> list[Json]:
        return [error.body]

    def encode(self, events: list[Json], last: bool) -> str:
        return "".join(f"data: {json.dumps(each)}\n\n" for each in events) + "data: [DONE]\n\n" * last

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = self._shared | {"object": self.CHUNK_OBJECT, "choices": choices}
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return chunk

    def _usage(self) -> Json:
        prompt, cached, generated, thinking = self.usage()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": thinking},
        }

    def _choice(self, index: int, delta: Delta, streamed: bool) -> Json:
        logprobs = self._logprobs(delta.tokens, self._token_bytes) if self._token_bytes else None
        shared = {"index": index, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        return shared | self._content(delta, streamed)

    def _content(self, delta: Delta, streamed: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, tokens: list[TokenLogprobs], token_bytes: Callable[[int], bytes]) -> Json:
        def top(token: int, logprobs: Logprobs) -> Json:  # It lists the token itself too.
            return {token_text(token_bytes(each)): value for each, value in (*logprobs.top, (token, logprobs.chosen))}

        return {
            "tokens": [token_text(token_bytes(each.token)) for each in tokens],
            "token_logprobs": [each.logprobs and each.logprobs.chosen for each in tokens],
            "top_logprobs": [each.logprobs and top(each.token, each.logprobs) for each in tokens],
            "text_offset": [each.offset for each in tokens],
        }


class ChatCompletion(Completion):
    ID_PREFIX = "chatcmpl-"
    RESPONSE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def first_events(self) -> list[Json]:
        first = {
            "delta": {"role": "assistant", "content": "", "refusal": None},
            "logprobs": None,
            "finish_reason": None,
        }
        return [self._chunk([{"index": index} | first]) for index in range(len(self.choices))]

    def events(self, index: int, delta: Delta) -> list[Json]:
        """Split a delta into chunks. The finish reason is sent alone, since some clients skip the rest of its chunk."""
        parts = []
        if delta.thinking:
            parts.append(Delta(thinking=delta.thinking))
        if delta.text or delta.tokens or delta.calls:
            parts.append(Delta(delta.text, delta.tokens, delta.calls))
        if delta.finish_reason:
            parts.append(Delta(finish_reason=delta.finish_reason))
        return [self._chunk([self._choice(index, part, streamed=True)]) for part in parts]

    def _content(self, delta: Delta, streamed: bool) -> Json:
        if streamed:
            calls = [{"index": each.position} | _call(each) for each in delta.calls]
            parts = {"content": delta.text, "tool_calls": calls}
            parts["reasoning_content"] = delta.thinking
            return {"delta": {key: value for key, value in parts.items() if value}}
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None, "annotations": []}
        if delta.thinking:
            message["reasoning_content"] = delta.thinking
        if delta.calls:
            message |= {"content": delta.text or None, "tool_calls": list(map(_call, delta.calls))}
        return {"message": message}

    def _logprobs(self, tokens: list[TokenLogprobs], token_bytes: Callable[[int], bytes]) -> Json:
        return {"content": chat_logprobs(tokens, token_bytes), "refusal": None}


def _call(delta: CallDelta) -> Json:
    if not delta.name:
        return {"function": {"arguments": delta.arguments}}
    return {"id": new_call_id(), "type": "function", "function": {"name": delta.name, "arguments": delta.arguments}}
