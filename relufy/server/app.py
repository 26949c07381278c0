"""The HTTP endpoints, and the handling of a request from its body to its last chunk."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from relufy.counts import size_text
from relufy.engine.engine import Engine
from relufy.engine.sampling.params import SamplingParams
from relufy.server.choice import Choice
from relufy.server.completions import ChatCompletion, Completion
from relufy.server.errors import ApiError, as_api_error
from relufy.server.guard import Access, Guard
from relufy.server.monitoring import Monitor, Observed, Trace, trace_of
from relufy.server.output import Json, Output
from relufy.server.protocol import ChatRequest, CompletionRequest, Kind, TokenizeRequest, parse
from relufy.server.requests import Requests
from relufy.server.responses_input import ResponsesRequest, as_chat, with_responses_names
from relufy.server.responses_output import ResponsesOutput
from relufy.server.worker import Worker

GenerationRequest = ChatRequest | CompletionRequest | ResponsesRequest
MAX_BODY_BYTES = 4_000_000
STALL_SECONDS = 60  # A client that takes longer than this to send its body or read a chunk is disconnected.
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Service:
    """Serves one model. Requests may use any of its `names`, and /v1/models lists the first."""

    def __init__(self, engine: Engine, worker: Worker, names: list[str], defaults: SamplingParams) -> None:
        self._engine = engine
        self._worker = worker
        self._names = names
        self._requests = Requests(engine, defaults)
        self.model = {"id": names[0], "object": "model", "created": int(time.time()), "owned_by": "relufy"}
        self.model["max_model_len"] = engine.max_context

    def check_model(self, name: str) -> None:
        if name not in self._names:
            message = f"The model {name!r:.80} does not exist. This server has '{self._names[0]}' (see --name)."
            raise ApiError(404, message, "model", "model_not_found")

    async def tokenize(self, request: TokenizeRequest) -> Response:
        self.check_model(request.model or self._names[0])
        with self._worker.reserve_slots(1):
            return await run_in_threadpool(lambda: JSONResponse(self._requests.tokenize(request)))

    async def answer(self, request: GenerationRequest, scope: Scope, receive: Receive, send: Send) -> None:
        self.check_model(request.model or self._names[0])
        trace = trace_of(scope)
        with self._worker.reserve_slots(
            request.n * (len(request.prompt) if isinstance(request, CompletionRequest) else 1)
        ):
            trace.output = output = await run_in_threadpool(self._prepare, request)
            with self._worker.running(output.sequences) as trace.listener:
                output_ready = trace.listener.output_ready
                if request.stream:
                    return await _stream(output, output_ready, send, trace)
                while not all(each.finish_reason for each in output.sequences):
                    await output_ready.wait()
                    output_ready.clear()
            await (await run_in_threadpool(lambda: JSONResponse(output.whole())))(scope, receive, send)

    def _prepare(self, request: GenerationRequest) -> Output:
        name = self._names[0]
        if isinstance(request, ResponsesRequest):
            with with_responses_names():
                choices = self._requests.chat(as_chat(request))
            return ResponsesOutput(name, choices, request, self._token_bytes(choices))
        if isinstance(request, ChatRequest):
            return ChatCompletion(name, choices := self._requests.chat(request), request, self._token_bytes(choices))
        return Completion(name, choices := self._requests.completion(request), request, self._token_bytes(choices))

    def _token_bytes(self, choices: list[Choice]) -> Callable[[int], bytes] | None:
        return None if choices[0].sequence.top_logprobs is None else self._engine.vocabulary.bytes_of


class _GenerationResponse(Response):
    """A response that is generated while it is sent.

    This lets a client's disconnect abort the request at once, even while the request is still queued.
    """

    def __init__(self, service: Service, request: GenerationRequest) -> None:
        super().__init__()
        self._service = service
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            try:
                await self._service.answer(self._request, scope, receive, send)
            except Exception as error:
                await as_api_error(error).response()(scope, receive, send)

        # The body has already been read, so the only message left to receive is the disconnect.
        answering = asyncio.create_task(answer())
        disconnect = asyncio.ensure_future(receive())
        disconnect.add_done_callback(lambda _: answering.cancel())
        try:
            with suppress(asyncio.CancelledError):
                await answering
        finally:
            disconnect.cancel()


async def _stream(output: Output, output_ready: asyncio.Event, send: Send, trace: Trace) -> None:
    async def write(events: list[Json], last: bool = False) -> None:
        async with asyncio.timeout(STALL_SECONDS):
            await send(
                {"type": "http.response.body", "body": output.encode(events, last).encode(), "more_body": not last}
            )

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    events = output.first_events()
    with suppress(TimeoutError):
        while not all(each.finished for each in output.choices):
            if events:
                await write(events)
            await output_ready.wait()
            output_ready.clear()
            events = []
            try:
                for index, choice in enumerate(output.choices):
                    for delta in choice.deltas():
                        events += output.events(index, delta)
            except Exception as error:  # The status code has already been sent, so report the error as an event.
                failure = as_api_error(error)
                trace.status = failure.status
                return await write(events + output.error_events(failure), last=True)
        await write(events + output.last_events(), last=True)


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"The body is too large. The limit is {size_text(MAX_BODY_BYTES)}.")
    body = bytearray()
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(STALL_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect) as error:
        raise ApiError(408, "The body was not received completely.") from error
    return bytes(body)


async def _parsed(kind: type[Kind], request: Request) -> Kind:
    return await run_in_threadpool(parse, kind, await _read_body(request))


def make_app(service: Service, access: Access, monitor: Monitor) -> FastAPI:
    # FastAPI's documentation pages would load external scripts, and its telemetry would record requests.
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    app.add_middleware(Guard, access=access)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=list(access.origins), allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(Observed, monitor=monitor)  # It is outermost, so that it sees rejected requests too.

    @app.exception_handler(ApiError)
    async def handle_api_error(request: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def handle_routing_error(request: Request, error: HTTPException) -> Response:
        known = "GET /health, /metrics and /v1/models, and POST /v1/chat/completions, /v1/completions, "
        known += "/v1/responses and /tokenize"
        return ApiError(error.status_code, f"{error.detail}. This server answers {known}.").response()

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(monitor.exposition(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [service.model]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return JSONResponse(service.model)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return _GenerationResponse(service, await _parsed(ChatRequest, request))

    @app.post("/v1/completions")
    async def completion(request: Request) -> Response:
        return _GenerationResponse(service, await _parsed(CompletionRequest, request))

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        with with_responses_names():
            return _GenerationResponse(service, await _parsed(ResponsesRequest, request))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await service.tokenize(await _parsed(TokenizeRequest, request))

    return app
