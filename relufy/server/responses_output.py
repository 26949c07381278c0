"""The response of the Responses API. Its body is what its events add up to."""

import json
import secrets
import time
from collections.abc import Callable, Iterator
from itertools import count

from relufy.engine.sequence import LENGTH
from relufy.server.choice import Choice, Delta
from relufy.server.errors import ApiError
from relufy.server.output import Json, Output, chat_logprobs, new_call_id
from relufy.server.responses_input import ResponsesRequest

REASONING, MESSAGE, CALL = "reasoning", "message", "function_call"
_ID_PREFIXES = {REASONING: "rs_", MESSAGE: "msg_", CALL: "fc_"}
_TEXT_TYPES = {REASONING: "reasoning_text", MESSAGE: "output_text", CALL: "function_call_arguments"}


class _Item:
    """One item of the output, with a single text: the reasoning, the message's only part, or the call's arguments."""

    def __init__(self, kind: str, index: int, name: str) -> None:
        self.kind, self.status = kind, "in_progress"
        self.pieces, self.logprobs = list[str](), list[Json]()
        self._index, self._id = index, _ID_PREFIXES[kind] + secrets.token_hex(12)
        self._call = {"call_id": new_call_id(), "name": name} if kind == CALL else {}
        self._place: Json = {"item_id": self._id, "output_index": index} | (
            {} if kind == CALL else {"content_index": 0}
        )

    def body(self) -> Json:
        body: Json = {"id": self._id, "type": self.kind, "status": self.status}
        if self.kind == CALL:
            return body | self._call | {"arguments": "".join(self.pieces)}
        body["content"] = [] if self.status == "in_progress" else [self._part()]
        own: Json = {"role": "assistant"} if self.kind == MESSAGE else {"summary": []}
        return body | own

    def opened(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": self.body()}
        if self.kind != CALL:
            yield {"type": "response.content_part.added", **self._place, "part": self._part()}

    def extended(self, text: str, logprobs: list[Json]) -> Json:
        self.pieces.append(text)
        self.logprobs += logprobs
        return self._text_event("delta", logprobs) | {"delta": text}

    def closed(self, status: str) -> Iterator[Json]:
        self.status, text = status, "".join(self.pieces)
        yield self._text_event("done", self.logprobs) | (
            {"arguments": text, **self._call} if self._call else {"text": text}
        )
        if self.kind != CALL:
            yield {"type": "response.content_part.done", **self._place, "part": self._part()}
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.body()}

    def _text_event(self, stage: str, logprobs: list[Json]) -> Json:
        event = {"type": f"response.{_TEXT_TYPES[self.kind]}.{stage}", **self._place}
        return event | {"logprobs": logprobs} if self.kind == MESSAGE else event

    def _part(self) -> Json:
        part: Json = {"type": _TEXT_TYPES[self.kind], "text": "".join(self.pieces)}
        return part | {"annotations": [], "logprobs": list(self.logprobs)} if self.kind == MESSAGE else part


class ResponsesOutput(Output):
    ID_PREFIX = "resp_"

    def __init__(
        self, model: str, choices: list[Choice], request: ResponsesRequest, token_bytes: Callable[[int], bytes] | None
    ) -> None:
        super().__init__(choices, 1, token_bytes)
        self._items = list[_Item]()
        self._numbers = count()
        self._status = "in_progress"
        params = choices[0].sequence.params
        echoed = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "metadata"}
        self._shared = request.model_dump(include=echoed) | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "text": {"format": {"type": "text"} | request.text.format.model_dump(by_alias=True, exclude_unset=True)},
            "reasoning": {"effort": None if request.reasoning_effort == "default" else request.reasoning_effort},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "max_output_tokens": request.max_tokens,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }

    def whole(self) -> Json:
        for delta in self.choices[0].deltas():
            self.events(0, delta)
        return self._body()

    def first_events(self) -> list[Json]:
        return [{"type": f"response.{each}", "response": self._body()} for each in ("created", "in_progress")]

    def events(self, index: int, delta: Delta) -> list[Json]:
        events = list[Json]()
        if delta.thinking:
            events += self._write(REASONING, delta.thinking)
        for call in delta.calls:
            events += self._write(CALL, call.arguments, call.name)
        if delta.text:
            logprobs = chat_logprobs(delta.tokens, self._token_bytes) if self._token_bytes else []
            events += self._write(MESSAGE, delta.text, logprobs=logprobs)
        if delta.finish_reason:
            self._status = "incomplete" if delta.finish_reason == LENGTH else "completed"
            # Agent frameworks take a response without a message or a call as a reason to ask again.
            if self._status == "completed" and all(each.kind == REASONING for each in self._items):
                events += self._write(MESSAGE, "")
            events += self._items[-1].closed(self._status) if self._items else []
        return events

    def last_events(self) -> list[Json]:
        return [{"type": f"response.{self._status}", "response": self._body()}]

    def error_events(self, error: ApiError) -> list[Json]:
        self._status = "failed"
        failure = {"code": "server_error", "message": str(error)}
        return [{"type": "response.failed", "response": self._body() | {"error": failure}}]

    def encode(self, events: list[Json], last: bool) -> str:
        numbered = (each | {"sequence_number": next(self._numbers)} for each in events)
        return "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in numbered)

    def _write(self, kind: str, text: str, name: str = "", logprobs: list[Json] | None = None) -> Iterator[Json]:
        """Add text to the last item. A different kind, or the name of a function, starts a new item."""
        items = self._items
        if name or not items or items[-1].kind != kind:
            yield from items[-1].closed("completed") if items else ()
            items.append(_Item(kind, len(items), name))
            yield from items[-1].opened()
        if text:
            yield items[-1].extended(text, logprobs or [])

    def _body(self) -> Json:
        prompt, cached, generated, thinking = self.usage()
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": thinking},
            "total_tokens": prompt + generated,
        }
        return self._shared | {
            "status": self._status,
            "output": [each.body() for each in self._items],
            "usage": None if self._status == "in_progress" else usage,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
        }
