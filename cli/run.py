"""relufy run"""

import sys
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from relufy.cli import options
from relufy.cli.console import print_error, print_json, printable
from relufy.counts import size_text
from relufy.encoding import decode
from relufy.engine.options import RuntimeOptions
from relufy.engine.sampling_params import NEW_TOKENS, SamplingParams
from relufy.errors import UserError

MOST_PROMPT_BYTES = 64_000_000


@options.with_runtime_options
def run(
    model: options.Runnable,
    prompt: Annotated[str | None, Option(help="The text to continue. Default: standard input.")] = None,
    prompt_file: Annotated[Path | None, Option(help="A text file with the prompt.")] = None,
    chat: Annotated[
        bool, Option("--chat", help="Use the chat template. On a terminal and with no prompt, hold a conversation.")
    ] = False,
    max_new_tokens: Annotated[int | None, Option(min=1, help="Default: 64, or with --chat the whole reply.")] = None,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(min=0, max=1, help="Sample from the likeliest tokens with this much mass.")] = 1.0,
    top_k: Annotated[int, Option(min=0, help="Sample from this many of the likeliest tokens. 0 is all.")] = 0,
    repetition_penalty: Annotated[
        float | None, Option(help="1 is none. Default: that of the model's generation_config.json.")
    ] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Carry on past the end of the text.")] = False,
    seed: options.Seed = None,
    *,
    runtime: RuntimeOptions,
    json: options.Json = False,
) -> None:
    """Continue a prompt, or chat."""
    conversing = chat and not json and prompt is None and prompt_file is None and sys.stdin.isatty()
    params = SamplingParams(max_new_tokens, temperature, top_p, top_k, repetition_penalty, seed, ignore_eos, chat)
    if conversing:
        return _converse(model, params, runtime)
    text = read_prompt(prompt, prompt_file)
    from relufy.recipes.run import run

    result = run(model, text, params, runtime, on_text=(lambda _: None) if json else _show)
    if json:
        print_json(result)
        return
    print(flush=True)
    # The engine itself warns of a reply that is cut, and of a full context.
    if result["finish_reason"] == "length" and not chat and len(result["token_ids"]) == (max_new_tokens or NEW_TOKENS):
        print(f"Cut after {len(result['token_ids']):,} tokens (see --max-new-tokens).", file=sys.stderr)
    if placed := result["placement"]:
        neurons = ", ".join(map(str, placed["neurons"]))
        print(f"Neurons on the GPU, of {placed['layer_neurons']} in each layer: {neurons}", file=sys.stderr)
        share, size = placed["firings_on_gpu"], size_text(placed["gpu_bytes"])
        print(f"They serve {share:.1%} of the firings. The GPU holds {size} in all.", file=sys.stderr)
    if shares := result["lazy"]:
        first, whole = shares["first_token_share"], shares["share"]
        print(
            f"Computed {first:.0%} of the prompt's token-layers for the first token, {whole:.0%} in all.",
            file=sys.stderr,
        )
    speed = f", then {rate:.1f} tokens/s" if (rate := result["decode_tokens_per_s"]) else ""
    print(f"{result['backend']} backend: first token in {result['ttft_s']:.2f} s{speed}", file=sys.stderr)


def _show(piece: str) -> None:
    """A terminal would obey the control characters that a model writes. A pipe gets the text as it is."""
    print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)


def _converse(model: str, params: SamplingParams, runtime: RuntimeOptions) -> None:
    from relufy.recipes.run import open_conversation

    conversation = open_conversation(model, params, runtime)
    with suppress(ImportError):  # Windows has none
        import readline  # noqa: F401  # gives input() editing keys, and lines of any length
    print("Ctrl-C stops a reply, and Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if not (message := input("> ").strip()):
                continue
            try:
                with suppress(KeyboardInterrupt), closing(conversation.reply(read_prompt(message, None))) as pieces:
                    for piece in pieces:
                        _show(piece)
                print("\n")
            except UserError as error:
                print_error(error)
    print()


def read_prompt(prompt: str | None, file: Path | None) -> str:
    if prompt is not None and file is not None:
        raise UserError("Give --prompt or --prompt-file, not both.")
    if prompt is None and file is None and sys.stdin.isatty():
        raise UserError("There is no prompt. Give --prompt or --prompt-file, or pipe text in.")
    text = (_read(file) if prompt is None else prompt.removeprefix("\ufeff")).replace("\r\n", "\n").replace("\r", "\n")
    if not text:
        raise UserError(f"{file or 'The prompt'} is empty. Give some text to continue.")
    return text


def _read(file: Path | None) -> str:
    name = file or "The prompt"
    try:
        with file.open("rb") if file else nullcontext(sys.stdin.buffer) as source:
            content = source.read(MOST_PROMPT_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read --prompt-file {file}: {error.strerror}.") from error
    if len(content) > MOST_PROMPT_BYTES:
        raise UserError(f"{name} is over {size_text(MOST_PROMPT_BYTES)}, past any context. Shorten it.")
    return decode(content, str(name))
