"""The `serve` command: serves a model over an OpenAI-compatible HTTP API."""

import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from types import FrameType

import uvicorn

from relufy.engine.engine import Engine
from relufy.engine.options import RuntimeOptions
from relufy.engine.sampling.params import SamplingParams
from relufy.errors import JobStopped, UserError
from relufy.formats.storage import metadata_of
from relufy.models.checkpoint.location import public_name, snapshot_of
from relufy.models.tokenizer.quick import QuickTokenizer
from relufy.server.app import Service, make_app
from relufy.server.guard import Access, host_name
from relufy.server.monitoring import Monitor, RequestLog
from relufy.server.requests import default_params
from relufy.server.worker import Worker

# The KV cache grows to this many tokens before it evicts the prefix of a conversation that may continue.
PREFIX_CACHE_TOKENS = 8192
# A container reaches its host by the last two names. No website can use them, because .internal is reserved.
LOCAL_NAMES = "localhost", "127.0.0.1", "[::1]", "host.docker.internal", "host.containers.internal"


class Server:
    """The constructor binds the port and loads the model. `run` then serves requests until `stop` is called."""

    def __init__(
        self,
        model: str,
        options: RuntimeOptions,
        *,
        host: str,
        port: int,
        api_key: str | None,
        origins: Sequence[str],
        hosts: Sequence[str] = (),
        name: str | None,
        max_queue: int,
        speculate: str | None,
        request_log: Path | None = None,
    ) -> None:
        if api_key is not None and not (api_key.strip() == api_key != "" and api_key.isascii()):
            raise UserError("--api-key is empty, or has surrounding spaces or non-ASCII characters. Give another.")
        self._socket, local = _listen(host, port, api_key is not None)
        try:
            address, port = self._socket.getsockname()[:2]
            address = f"[{address}]" if ":" in address else address
            self.url = f"http://{address}:{port}/v1"
            self.name = name or public_name(model)
            log = RequestLog(request_log) if request_log else None
            self.engine = _load(model, options, speculate)
            defaults = default_params(self.engine.manifest.generation, speculate)
        except BaseException:
            self._socket.close()
            raise
        self.worker = Worker(self.engine, max_queue)
        allowed = [each.lower().rstrip("/") for each in origins]
        names = {*LOCAL_NAMES, address, host.lower(), *(host_name(each) for each in hosts)}
        access = Access(api_key, names if local else None, allowed)
        given_name = public_name(model) if snapshot_of(model) else model
        service = Service(self.engine, self.worker, [self.name, given_name], defaults)
        app = make_app(service, access, Monitor(self.engine, log))
        config = uvicorn.Config(
            app, log_level="error", access_log=False, lifespan="off", ws="none", proxy_headers=False
        )
        self._http = uvicorn.Server(config)

    def run(self) -> None:
        """Serve until stopped, running the engine on the calling thread.

        On another thread the engine would start a second thread pool, which is slower.
        """

        def answer() -> None:
            try:
                self._http.run([self._socket])
            finally:
                self.worker.stop()

        threading.Thread(target=answer, name="http", daemon=True).start()
        self.worker.run()
        if not self._http.should_exit:
            raise JobStopped("The HTTP server has failed.")

    def stop(self, signal: int = 0, frame: FrameType | None = None) -> None:
        """Stop accepting requests and let running replies finish. A second call exits without waiting for them."""
        self._http.force_exit = self._http.should_exit
        self._http.should_exit = True


def _listen(host: str, port: int, has_api_key: bool) -> tuple[socket.socket, bool]:
    """Return the listening socket, and whether it is bound to a loopback address."""
    try:
        # If a name resolves to both IPv4 and IPv6, prefer IPv4, which more clients try.
        family, *_, address = min(
            socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        )
        if not ((local := ip_address(address[0]).is_loopback) or has_api_key):
            raise UserError(f"Other machines can reach --host {host}, so give --api-key, or set RELUFY_API_KEY.")
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from error
    # Without TCP_NODELAY, each token would wait for the ACK of the previous one.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener, local


def _load(model: str, options: RuntimeOptions, speculate: str | None) -> Engine:
    metadata_of(model)  # Reading the metadata and the tokenizer rejects a bad model before its weights load.
    tokenizer = QuickTokenizer(model)
    engine = Engine.from_options(model, options, tokenizer)
    engine.cache.keep_prefixes(PREFIX_CACHE_TOKENS)
    # Warm up everything that loads on first use. Much of it holds the GIL, so every client would have to wait for it.
    engine.new_sequences([0], SamplingParams(chat=bool(tokenizer.chat_template), speculate=speculate))
    with suppress(UserError):  # A request that needs a grammar gets this error later.
        engine.grammars_for(SamplingParams(json_schema={}))
    if tokenizer.chat_template:
        engine.template.warm_up()
    return engine
