"""Builds the response bodies, both complete and streamed."""

import secrets
import time
from collections.abc import Callable
from typing import Any

from relufy.server.choice import Choice, Delta, Scored

Json = dict[str, Any]


class Completion:
    """The response to one /v1/completions request.

    `spell` returns a token's bytes. It is None unless the request asks for log-probabilities.
    """

    PREFIX = "cmpl"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def __init__(self, model: str, choices: list[Choice], n: int, spell: Callable[[int], bytes] | None) -> None:
        self.choices = choices
        self._prompts = [each.sequence for each in choices[::n]]
        self._spell = spell
        self._shared = {"id": f"{self.PREFIX}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def whole(self) -> Json:
        choices = [self._choice(index, each.whole(), streamed=False) for index, each in enumerate(self.choices)]
        return self._shared | {"object": self.WHOLE, "choices": choices, "usage": self.usage()}

    def opening(self) -> list[Json]:
        """Return the chunks that are sent before the first token."""
        return []

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        return [self.chunk_of([self._choice(index, delta, streamed=True)])]

    def chunk_of(self, choices: list[Json]) -> Json:
        return self._shared | {"object": self.CHUNK, "choices": choices}

    def usage(self) -> Json:
        prompt = sum(each.prompt_length for each in self._prompts)
        made = sum(each.reader.tokens for each in self.choices)
        details = {"cached_tokens": sum(each.cached or 0 for each in self._prompts)}
        counts = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
        thinking = {"reasoning_tokens": sum(each.reader.thinking_tokens for each in self.choices)}
        return counts | {"prompt_tokens_details": details, "completion_tokens_details": thinking}

    def _choice(self, index: int, delta: Delta, streamed: bool) -> Json:
        logprobs = self._logprobs(delta.tokens, self._spell) if self._spell else None
        shared = {"index": index, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        return shared | self._content(delta, streamed)

    def _content(self, delta: Delta, streamed: bool) -> Json:
        return {"text": delta.text}

    def _logprobs(self, tokens: list[Scored], spell: Callable[[int], bytes]) -> Json:
        # The sampled token is listed even if it is not among the top tokens.
        tops = [[*each.logprobs.top, (each.token, each.logprobs.chosen)] for each in tokens]
        return {
            "tokens": [_shown(spell(each.token)) for each in tokens],
            "token_logprobs": [each.logprobs.chosen for each in tokens],
            "top_logprobs": [{_shown(spell(token)): value for token, value in top} for top in tops],
            "text_offset": [each.offset for each in tokens],
        }


class ChatCompletion(Completion):
    PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def opening(self) -> list[Json]:
        first = {
            "delta": {"role": "assistant", "content": "", "refusal": None},
            "logprobs": None,
            "finish_reason": None,
        }
        return [self.chunk_of([{"index": index} | first]) for index in range(len(self.choices))]

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        """Split a delta into chunks. The finish reason is sent alone, since some clients skip the rest of its chunk."""
        parts = [Delta(thinking=delta.thinking)] * bool(delta.thinking)
        parts += [Delta(delta.text, delta.tokens, delta.calls)] * bool(delta.text or delta.tokens or delta.calls)
        parts += [Delta(finish_reason=delta.finish_reason)] * bool(delta.finish_reason)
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
        message |= {"reasoning_content": delta.thinking} if delta.thinking else {}
        return {"message": message | ({"content": delta.text or None, "tool_calls": calls} if calls else {})}

    def _logprobs(self, tokens: list[Scored], spell: Callable[[int], bytes]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": _shown(spelled := spell(token)), "logprob": logprob, "bytes": list(spelled)}

        content = [
            entry(each.token, each.logprobs.chosen) | {"top_logprobs": [entry(*other) for other in each.logprobs.top]}
            for each in tokens
        ]
        return {"content": content, "refusal": None}


def _shown(token: bytes) -> str:
    return token.decode(errors="backslashreplace")
