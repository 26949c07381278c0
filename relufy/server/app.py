"""The HTTP endpoints, and the handling of a request from its body to its last chunk."""

import asyncio
import json
import time
from contextlib import suppress

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from relufy.counts import size_text
from relufy.engine.engine import Engine
from relufy.engine.sampling.params import SamplingParams
from relufy.server.errors import ApiError, as_api_error
from relufy.server.guard import Access, Guard
from relufy.server.protocol import ChatRequest, CompletionRequest, StreamOptions, parse
from relufy.server.requests import Requests
from relufy.server.responses import ChatCompletion, Completion, Json
from relufy.server.worker import Worker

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

    async def answer(
        self, request: ChatRequest | CompletionRequest, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.check_model(request.model or self._names[0])
        with self._worker.reserve_slots(
            request.n * (len(request.prompt) if isinstance(request, CompletionRequest) else 1)
        ):
            completion = await run_in_threadpool(self._prepare, request)
            with self._worker.running([each.sequence for each in completion.choices]) as output_ready:
                if request.stream:
                    return await _stream(completion, request.stream_options or StreamOptions(), output_ready, send)
                while not all(each.sequence.finish_reason for each in completion.choices):
                    await output_ready.wait()
                    output_ready.clear()
            await (await run_in_threadpool(lambda: JSONResponse(completion.full_response())))(scope, receive, send)

    def _prepare(self, request: ChatRequest | CompletionRequest) -> Completion:
        chat = isinstance(request, ChatRequest)
        choices = (
            self._requests.chat(request) if isinstance(request, ChatRequest) else self._requests.completion(request)
        )
        token_bytes = None if choices[0].sequence.top_logprobs is None else self._engine.vocabulary.bytes_of
        return (ChatCompletion if chat else Completion)(self._names[0], choices, request.n, token_bytes)


class _GenerationResponse(Response):
    """A response that is generated while it is sent.

    This lets a client's disconnect abort the request at once, even while the request is still queued.
    """

    def __init__(self, service: Service, request: ChatRequest | CompletionRequest) -> None:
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


async def _stream(completion: Completion, options: StreamOptions, output_ready: asyncio.Event, send: Send) -> None:
    async def write(chunks: list[Json], last: bool = False) -> None:
        body = "".join(f"data: {json.dumps(each)}\n\n" for each in chunks)
        if last:
            body += "data: [DONE]\n\n"
        async with asyncio.timeout(STALL_SECONDS):
            await send({"type": "http.response.body", "body": body.encode(), "more_body": not last})

    def with_usage(chunks: list[Json]) -> list[Json]:
        usage = completion.usage() if options.continuous_usage_stats else None
        return [each | {"usage": usage} for each in chunks] if options.include_usage else chunks

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    chunks = with_usage(completion.initial_chunks())
    with suppress(TimeoutError):
        while not all(each.finished for each in completion.choices):
            if chunks:
                await write(chunks)
            await output_ready.wait()
            output_ready.clear()
            try:
                deltas = ((at, delta) for at, choice in enumerate(completion.choices) for delta in choice.deltas())
                chunks = [chunk for each in deltas for chunk in with_usage(completion.chunks(*each))]
            except Exception as error:  # The status code has already been sent, so report the error as an event.
                return await write([as_api_error(error).body], last=True)
        if options.include_usage:
            chunks.append(completion.chunk_of([]) | {"usage": completion.usage()})
        await write(chunks, last=True)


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


def make_app(service: Service, access: Access) -> FastAPI:
    # FastAPI's documentation pages would load external scripts, and its telemetry would record requests.
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    app.add_middleware(Guard, access=access)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=list(access.origins), allow_methods=["*"], allow_headers=["*"])

    @app.exception_handler(ApiError)
    async def handle_api_error(request: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def handle_routing_error(request: Request, error: HTTPException) -> Response:
        known = "GET /health, GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
        return ApiError(error.status_code, f"{error.detail}. This server answers {known}.").response()

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [service.model]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return JSONResponse(service.model)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return _GenerationResponse(service, await run_in_threadpool(parse, ChatRequest, await _read_body(request)))

    @app.post("/v1/completions")
    async def completion(request: Request) -> Response:
        return _GenerationResponse(
            service, await run_in_threadpool(parse, CompletionRequest, await _read_body(request))
        )

    return app
