"""Builds the response bodies, both complete and streamed."""

import secrets
import time
from collections.abc import Callable
from typing import Any

from relufy.server.choice import Choice, Delta, TokenLogprobs

Json = dict[str, Any]


class Completion:
    """The response to one /v1/completions request.

    `token_bytes` returns a token's bytes. It is None unless the request asks for log-probabilities.
    """

    ID_PREFIX = "cmpl"
    RESPONSE_OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, model: str, choices: list[Choice], n: int, token_bytes: Callable[[int], bytes] | None) -> None:
        self.choices = choices
        self._prompts = [each.sequence for each in choices[::n]]
        self._token_bytes = token_bytes
        self._shared = {"id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def full_response(self) -> Json:
        choices = [self._choice(index, each.whole(), streamed=False) for index, each in enumerate(self.choices)]
        return self._shared | {"object": self.RESPONSE_OBJECT, "choices": choices, "usage": self.usage()}

    def initial_chunks(self) -> list[Json]:
        """Return the chunks that are sent before the first token."""
        return []

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        return [self.chunk_of([self._choice(index, delta, streamed=True)])]

    def chunk_of(self, choices: list[Json]) -> Json:
        return self._shared | {"object": self.CHUNK_OBJECT, "choices": choices}

    def usage(self) -> Json:
        prompt = sum(each.prompt_length for each in self._prompts)
        generated = sum(each.reader.tokens for each in self.choices)
        details = {"cached_tokens": sum(each.cached or 0 for each in self._prompts)}
        counts = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        thinking = {"reasoning_tokens": sum(each.reader.thinking_tokens for each in self.choices)}
        return counts | {"prompt_tokens_details": details, "completion_tokens_details": thinking}

    def _choice(self, index: int, delta: Delta, streamed: bool) -> Json:
        logprobs = self._logprobs(delta.tokens, self._token_bytes) if self._token_bytes else None
        shared = {"index": index, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        return shared | self._content(delta, streamed)

    def _content(self, delta: Delta, streamed: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, tokens: list[TokenLogprobs], token_bytes: Callable[[int], bytes]) -> Json:
        # The sampled token is listed even if it is not among the top tokens.
        tops = [[*each.logprobs.top, (each.token, each.logprobs.chosen)] for each in tokens]
        return {
            "tokens": [_token_text(token_bytes(each.token)) for each in tokens],
            "token_logprobs": [each.logprobs.chosen for each in tokens],
            "top_logprobs": [{_token_text(token_bytes(token)): value for token, value in top} for top in tops],
            "text_offset": [each.offset for each in tokens],
        }


class ChatCompletion(Completion):
    ID_PREFIX = "chatcmpl"
    RESPONSE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def initial_chunks(self) -> list[Json]:
        first = {
            "delta": {"role": "assistant", "content": "", "refusal": None},
            "logprobs": None,
            "finish_reason": None,
        }
        return [self.chunk_of([{"index": index} | first]) for index in range(len(self.choices))]

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        """Split a delta into chunks. The finish reason is sent alone, since some clients skip the rest of its chunk."""
        parts = []
        if delta.thinking:
            parts.append(Delta(thinking=delta.thinking))
        if delta.text or delta.tokens or delta.calls:
            parts.append(Delta(delta.text, delta.tokens, delta.calls))
        if delta.finish_reason:
            parts.append(Delta(finish_reason=delta.finish_reason))
        return [self.chunk_of([self._choice(index, part, streamed=True)]) for part in parts]

    def _content(self, delta: Delta, streamed: bool) -> Json:
        # Mistral's templates require a tool call id of nine letters and digits when the client sends it back.
        calls = [
            {"id": secrets.token_hex(5)[:9], "type": "function", "function": each._asdict()} for each in delta.calls
        ]
        if streamed:
            parts = {"content": delta.text, "tool_calls": [{"index": at} | each for at, each in enumerate(calls)]}
            parts["reasoning_content"] = delta.thinking
            return {"delta": {key: value for key, value in parts.items() if value}}
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None, "annotations": []}
        if delta.thinking:
            message["reasoning_content"] = delta.thinking
        return {"message": message | ({"content": delta.text or None, "tool_calls": calls} if calls else {})}

    def _logprobs(self, tokens: list[TokenLogprobs], token_bytes: Callable[[int], bytes]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": _token_text(data := token_bytes(token)), "logprob": logprob, "bytes": list(data)}

        content = [
            entry(each.token, each.logprobs.chosen) | {"top_logprobs": [entry(*other) for other in each.logprobs.top]}
            for each in tokens
        ]
        return {"content": content, "refusal": None}


def _token_text(token: bytes) -> str:
    return token.decode(errors="backslashreplace")
