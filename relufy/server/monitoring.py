"""Prometheus metrics and the request log. Neither holds any text that a client sent or received."""

import json
import logging
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from relufy.engine.engine import Engine
from relufy.errors import UserError
from relufy.server.output import Json, Output
from relufy.server.worker import Listener

DISCONNECTED = 499  # nginx's status for a client that left before the response ended.
_POLLED = "/health", "/metrics"
_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500
_TOKEN_COUNTS = "prompt_tokens", "cached_tokens", "generation_tokens"
log = logging.getLogger(__name__)


@dataclass
class Trace:
    """What is known of a request while it is handled."""

    start_time: float = field(default_factory=monotonic)
    status: int = 500
    complete: bool = False
    output: Output | None = None
    listener: Listener | None = None

    def summary(self, endpoint: str) -> Json:
        found: Json = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "endpoint": endpoint}
        found |= {
            "status": self.status if self.complete else DISCONNECTED,
            "duration_s": self._since_start(monotonic()),
        }
        if output := self.output:
            sequences, usage = [each.sequence for each in output.choices], output.usage()
            counts = usage.prompt, usage.cached, sum(len(each.output_ids) for each in sequences)
            found |= {"id": output.id, "finish_reasons": [each.finish_reason for each in sequences]}
            found |= dict(zip(_TOKEN_COUNTS, counts, strict=True))
        if self.listener and self.listener.first_token_time:
            found["ttft_s"] = self._since_start(self.listener.first_token_time)
        return found

    def _since_start(self, time: float) -> float:
        return round(time - self.start_time, 4)


def trace_of(scope: Scope) -> Trace:
    return scope[__name__]


class RequestLog:
    """The file is opened for each line, so that it can be rotated."""

    def __init__(self, path: Path) -> None:
        self._path, self._failing = path, False
        try:
            path.open("a").close()
        except OSError as error:
            raise UserError(f"Cannot write --request-log {path}: {error.strerror}.") from error

    def write(self, entry: Json) -> None:
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry) + "\n")
            self._failing = False
        except OSError as error:  # A full disk is no reason to stop serving.
            if not self._failing:
                log.warning(f"Requests are not being logged to {self._path}: {error.strerror}.")
            self._failing = True


class Monitor:
    def __init__(self, engine: Engine, request_log: RequestLog | None) -> None:
        self._log = request_log
        self._registry = registry = CollectorRegistry()
        self._requests = Counter("relufy_requests", "Finished requests.", ["endpoint", "status"], registry=registry)
        self._tokens = {
            key: Counter(f"relufy_{key}", f"The {key.replace('_', ' ')} of finished requests.", registry=registry)
            for key in _TOKEN_COUNTS
        }
        self._times = {
            key: Histogram(f"relufy_{name}_seconds", description, buckets=_SECONDS, registry=registry)
            for key, name, description in (
                ("ttft_s", "time_to_first_token", "From a request's arrival to its first token."),
                ("duration_s", "request_duration", "From the arrival of a request that generates to its end."),
            )
        }
        running = Gauge("relufy_sequences_running", "Sequences in the batch.", registry=registry)
        running.set_function(lambda: len(engine.scheduler.running))
        waiting = Gauge("relufy_sequences_waiting", "Sequences in the queue.", registry=registry)
        waiting.set_function(lambda: engine.waiting)

    def record(self, summary: Json) -> None:
        self._requests.labels(summary["endpoint"], summary["status"]).inc()
        if "id" in summary:
            for key, counter in self._tokens.items():
                counter.inc(summary[key])
            for key in self._times.keys() & summary.keys():
                self._times[key].observe(summary[key])
        if self._log:
            self._log.write(summary)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)


class Observed:
    """Middleware that gives each request a `Trace`, and records it at the end."""

    def __init__(self, app: ASGIApp, monitor: Monitor) -> None:
        self._app, self._monitor = app, monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        trace = scope[__name__] = Trace()

        async def observed_send(message: Message) -> None:
            await send(message)
            trace.status = message.get("status", trace.status)
            trace.complete = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            await self._app(scope, receive, observed_send)
        except Exception:
            trace.status, trace.complete = 500, True
            raise
        finally:
            # A path is the client's text, so only the route that it matched is recorded.
            if (endpoint := getattr(scope.get("route"), "path", "other")) not in _POLLED:
                self._monitor.record(trace.summary(endpoint))
