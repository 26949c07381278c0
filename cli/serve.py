"""relufy serve"""

import gc
import signal
import sys
from dataclasses import replace
from typing import Annotated

from typer import Option

from relufy.cli import options
from relufy.cli.console import print_json, printable
from relufy.engine.options import RuntimeOptions


@options.with_runtime_options
def serve(
    model: options.Runnable,
    host: Annotated[
        str, Option(help="The address to listen on. One that others can reach needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="RELUFY_API_KEY", help="The key that clients must send. Or set RELUFY_API_KEY.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(help="A web page that may call the server, like http://localhost:3000. May repeat.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(help="Another name by which clients reach this machine, as through a proxy. May repeat."),
    ] = None,
    name: Annotated[
        str | None, Option(help="What clients call the model. Default: its hub id, or its folder's name.")
    ] = None,
    max_sequences: Annotated[int, Option(min=1, max=1024, help="How many replies are made at once.")] = 32,
    max_queue: Annotated[int, Option(min=0, help="How many more may wait. Further requests get status 429.")] = 128,
    speculate: options.Speculate = None,
    *,
    runtime: RuntimeOptions,
    json: options.Json = False,
) -> None:
    """Answer requests in the form of OpenAI's API."""
    from relufy.recipes.serve import Server

    server = Server(
        model,
        replace(runtime, max_sequences=max_sequences),
        host=host,
        port=port,
        api_key=api_key,
        origins=allow_origin or [],
        hosts=allow_host or [],
        name=name,
        max_queue=max_queue,
        speculate=speculate,
    )
    # Requests leave cycles behind. With all that was loaded set aside, collecting those often costs little.
    gc.freeze()
    gc.collect()
    gc.set_threshold(700)
    # A step takes the GIL back hundreds of times. While a request is being parsed, each would wait Python's 5 ms.
    sys.setswitchinterval(2e-4)
    before = {each: signal.signal(each, server.stop) for each in (signal.SIGINT, signal.SIGTERM)}
    if json:
        print_json({"url": server.url, "model": server.name})
        sys.stdout.flush()
    print(f"Serving {printable(server.name)} at {server.url}", file=sys.stderr)
    try:
        server.run()
    finally:
        gc.unfreeze()  # Or libraries would report its objects as leaked at the exit.
        for each, handler in before.items():
            signal.signal(each, handler)
