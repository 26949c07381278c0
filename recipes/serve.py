"""serve: a model behind the OpenAI-style endpoints."""

import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from types import FrameType

import uvicorn

from relufy.engine.engine import Engine
from relufy.engine.options import RuntimeOptions
from relufy.engine.sampling.params import SamplingParams
from relufy.errors import JobStopped, UserError
from relufy.formats.storage import metadata_of
from relufy.models.checkpoint.location import public_name
from relufy.models.tokenizer.quick import QuickTokenizer
from relufy.server.app import Service, make_app
from relufy.server.guard import Access, host_name
from relufy.server.requests import default_params
from relufy.server.worker import Worker

KEPT_TOKENS = 8192  # The cache grows to this many before it forgets a conversation that may go on.
# A container reaches its host by the last two. No web page can have them, since .internal is reserved.
LOCAL_NAMES = "localhost", "127.0.0.1", "[::1]", "host.docker.internal", "host.containers.internal"


class Server:
    """Making one takes the port and loads the model. `run` then answers requests until `stop`."""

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
    ) -> None:
        if api_key is not None and not (api_key.strip() == api_key != "" and api_key.isascii()):
            raise UserError("--api-key is empty, or has spaces at an end or characters outside ASCII. Give another.")
        self._socket, local = _listen(host, port, api_key is not None)
        try:
            address, port = self._socket.getsockname()[:2]
            address = f"[{address}]" if ":" in address else address
            self.url, self.name = f"http://{address}:{port}/v1", name or public_name(model)
            self.engine = _load(model, options, speculate)
            defaults = default_params(self.engine.manifest.generation, speculate)
        except BaseException:
            self._socket.close()
            raise
        self.worker = Worker(self.engine, max_queue)
        allowed = [each.lower().rstrip("/") for each in origins]
        names = {*LOCAL_NAMES, address, host.lower(), *(host_name(each) for each in hosts)}
        access = Access(api_key, names if local else None, allowed)
        app = make_app(Service(self.engine, self.worker, [self.name, model], defaults), access)
        config = uvicorn.Config(
            app, log_level="error", access_log=False, lifespan="off", ws="none", proxy_headers=False
        )
        self._http = uvicorn.Server(config)

    def run(self) -> None:
        """The engine keeps this thread. On another it would start a second pool of threads, which is slower."""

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
        """Take no more requests, and let the replies finish. A second call does not wait for them."""
        self._http.force_exit, self._http.should_exit = self._http.should_exit, True


def _listen(host: str, port: int, keyed: bool) -> tuple[socket.socket, bool]:
    """Return the socket, and whether only this machine can reach it."""
    try:
        # Where a name has both kinds of address, IPv4 is the one that more clients try.
        family, *_, address = min(
            socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        )
        if not ((local := ip_address(address[0]).is_loopback) or keyed):
            raise UserError(f"Other machines can reach --host {host}, so give --api-key, or set RELUFY_API_KEY.")
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Or a token would wait for the last one's ACK.
    return listener, local


def _load(model: str, options: RuntimeOptions, speculate: str | None) -> Engine:
    metadata_of(model)  # These two refuse a wrong model before its weights load.
    tokenizer = QuickTokenizer(model)
    engine = Engine.from_options(model, options)
    engine.tokenizer = tokenizer
    engine.cache.keep_prefixes(KEPT_TOKENS)
    # All this loads on first use, much of it under the GIL, so that every client would wait for it.
    engine.new_sequences([0], SamplingParams(chat=bool(tokenizer.chat_template), speculate=speculate))
    with suppress(UserError):  # A request that needs a grammar is told why there is none.
        engine.grammars_for(SamplingParams(json_schema={}))
    if tokenizer.chat_template:
        engine.template.warm_up()
    return engine
