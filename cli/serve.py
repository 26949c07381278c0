"""relufy serve"""

import gc
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from relufy.cli import options
from relufy.cli.console import print_json, printable
from relufy.engine.options import RuntimeOptions


@options.with_runtime_options
def serve(
    model: options.Runnable,
    host: Annotated[
        str, Option(help="The address to listen on. A non-loopback address needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="RELUFY_API_KEY", help="The key that clients must send. Or set RELUFY_API_KEY.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="An allowed CORS origin, such as http://localhost:3000. Can be repeated.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(help="Another host name that clients may use, such as a proxy's. Can be repeated."),
    ] = None,
    name: Annotated[str | None, Option(help="The served model name. Default: its Hub id or its folder's name.")] = None,
    max_sequences: Annotated[int, Option(min=1, max=1024, help="The maximum number of concurrent sequences.")] = 32,
    max_queue: Annotated[int, Option(min=0, help="The maximum queue length. Further requests get status 429.")] = 128,
    request_log: Annotated[
        Path | None, Option(help="Append a line of JSON for each request to this file: counts and times, but no text.")
    ] = None,
    speculate: options.Speculate = None,
    *,
    runtime: RuntimeOptions,
    revision: options.Revision = None,
    json: options.Json = False,
) -> None:
    """Serve an OpenAI-compatible API."""
    from relufy.recipes.serve import Server

    server = Server(
        options.located(model, revision),
        replace(runtime, max_sequences=max_sequences),
        host=host,
        port=port,
        api_key=api_key,
        origins=allow_origin or [],
        hosts=allow_host or [],
        name=name,
        max_queue=max_queue,
        speculate=speculate,
        request_log=request_log,
    )
    # Requests leave reference cycles behind. Freezing everything loaded so far makes frequent collections cheap.
    gc.freeze()
    gc.collect()
    gc.set_threshold(700)
    # A step reacquires the GIL hundreds of times, and would wait the default 5 ms each time while a request is parsed.
    sys.setswitchinterval(2e-4)
    before = {each: signal.signal(each, server.stop) for each in (signal.SIGINT, signal.SIGTERM)}
    if json:
        print_json({"url": server.url, "model": server.name})
        sys.stdout.flush()
    print(f"Serving {printable(server.name)} at {server.url}", file=sys.stderr)
    try:
        server.run()
    finally:
        gc.unfreeze()  # Otherwise libraries would report the frozen objects as leaked at exit.
        for each, handler in before.items():
            signal.signal(each, handler)
