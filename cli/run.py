"""relufy run"""

import sys
from contextlib import closing, nullcontext, suppress
from json import loads
from pathlib import Path
from typing import Annotated, Any

from typer import Option, secho

from relufy.cli import options
from relufy.cli.console import print_error, print_json, printable
from relufy.counts import size_text
from relufy.encoding import decode
from relufy.engine.options import RuntimeOptions
from relufy.engine.sampling.params import NEW_TOKENS, SamplingParams
from relufy.engine.text.reply_parser import Part, Segment
from relufy.errors import UserError

MOST_PROMPT_BYTES = 64_000_000


@options.with_runtime_options
def run(
    model: options.Runnable,
    prompt: Annotated[str | None, Option(help="The text to continue. Default: standard input.")] = None,
    prompt_file: Annotated[Path | None, Option(help="A text file with the prompt.")] = None,
    chat: Annotated[
        bool,
        Option("--chat", help="Use the chat template. On a terminal and with no prompt, start an interactive chat."),
    ] = False,
    system: Annotated[str | None, Option(help="A system prompt. It implies --chat.")] = None,
    thinking: Annotated[
        bool | None,
        Option(help="Enable a reasoning model's thinking. It implies --chat. Default: the chat template decides."),
    ] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="The token limit. Default: 64, or the whole reply with --chat or --json-schema.")
    ] = None,
    stop: Annotated[list[str] | None, Option(help="A stop string, which is not output. Can be repeated.")] = None,
    json_schema: Annotated[
        Path | None, Option(metavar="FILE", help="Constrain the output to this JSON schema.")
    ] = None,
    temperature: Annotated[float, Option(min=0, help="The sampling temperature. 0 is greedy.")] = 0.0,
    top_p: Annotated[
        float, Option(min=0, max=1, help="Sample from the top tokens with this cumulative probability.")
    ] = 1.0,
    top_k: Annotated[int, Option(min=0, help="Sample from the k most likely tokens. 0 disables it.")] = 0,
    min_p: Annotated[
        float, Option(min=0, max=1, help="Drop tokens below this fraction of the top token's probability.")
    ] = 0.0,
    repetition_penalty: Annotated[
        float | None, Option(help="1 disables it. Default: from the model's generation_config.json.")
    ] = None,
    presence_penalty: Annotated[float, Option(help="Subtracted from the logit of every generated token.")] = 0.0,
    frequency_penalty: Annotated[
        float, Option(help="Subtracted from a token's logit each time it is generated.")
    ] = 0.0,
    logit_bias: Annotated[
        list[str] | None, Option(metavar="ID=BIAS", help="Added to a token's logit. Can be repeated.")
    ] = None,
    logprobs: Annotated[
        int | None,
        Option(min=0, max=20, help="With --json, return each token's log-probability and this many top ones."),
    ] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Keep generating after the EOS token.")] = False,
    seed: options.Seed = None,
    speculate: options.Speculate = None,
    *,
    runtime: RuntimeOptions,
    revision: options.Revision = None,
    json: options.Json = False,
) -> None:
    """Continue a prompt, or chat."""
    chat = chat or system is not None or thinking is not None
    if logprobs is not None and not json:
        raise UserError("--logprobs only appear in the JSON output. Add --json.")
    conversing = chat and not json and prompt is None and prompt_file is None and sys.stdin.isatty()
    params = SamplingParams(
        max_new_tokens,
        temperature,
        top_p,
        top_k,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        logit_bias=dict(map(_parse_bias, logit_bias or ())),
        json_schema=None if json_schema is None else _read_schema(json_schema),
        stop=stop,
        seed=seed,
        ignore_eos=ignore_eos,
        chat=chat,
        thinking=thinking,
        speculate=speculate,
    )
    if conversing:
        return _converse(options.located(model, revision), system, params, runtime)
    text = read_prompt(prompt, prompt_file)
    from relufy.recipes.run import run

    result = run(
        options.located(model, revision),
        text,
        system,
        params,
        logprobs,
        runtime,
        on_segment=(lambda _: None) if json else _Printer().show,
    )
    if json:
        print_json(result)
        return
    print(flush=True)
    # The engine itself warns about a truncated reply and about a full context.
    if result["finish_reason"] == "length" and not chat and len(result["token_ids"]) == (max_new_tokens or NEW_TOKENS):
        print(f"Cut after {len(result['token_ids']):,} tokens (see --max-new-tokens).", file=sys.stderr)
    if placed := result["placement"]:
        neurons = ", ".join(map(str, placed["neurons"]))
        print(f"Neurons on the GPU, of up to {placed['layer_neurons']} per layer: {neurons}", file=sys.stderr)
        share, size = placed["firings_on_gpu"], size_text(placed["gpu_bytes"])
        print(f"They account for {share:.1%} of the firings. The GPU holds {size} in total.", file=sys.stderr)
    if shares := result["lazy"]:
        first, whole = shares["first_token_share"], shares["share"]
        print(
            f"Computed {first:.0%} of the prompt's token-layers for the first token, {whole:.0%} in total.",
            file=sys.stderr,
        )
    if result["drafted"]:
        print(f"{result['accepted']:,} of {result['drafted']:,} draft tokens were accepted.", file=sys.stderr)
    speed = f", then {rate:.1f} tokens/s" if (rate := result["decode_tokens_per_s"]) else ""
    print(f"{result['backend']} backend: first token in {result['ttft_s']:.2f} s{speed}", file=sys.stderr)


class _Printer:
    """Prints one reply. Its thinking goes to stderr, so that a pipe gets only the answer."""

    def __init__(self) -> None:
        self._thinking = False

    def show(self, segment: Segment) -> None:
        """Escape control characters on a terminal, which would interpret them. A pipe gets the raw text."""
        thinking = segment.part is Part.THINKING
        if self._thinking and not thinking:
            print("\n", file=sys.stderr, flush=True)
        self._thinking = thinking
        if thinking:
            secho(printable(segment.text), nl=False, err=True, dim=True)
        elif segment.part is Part.TEXT:
            print(printable(segment.text) if sys.stdout.isatty() else segment.text, end="", flush=True)


def _converse(model: str, system: str | None, params: SamplingParams, runtime: RuntimeOptions) -> None:
    from relufy.cli.prompt import typed_messages
    from relufy.recipes.run import open_conversation

    conversation = open_conversation(model, system, params, runtime)
    print("Alt-Enter adds a line, /clear resets the chat, Ctrl-C stops a reply, and Ctrl-D exits.", file=sys.stderr)
    for message in typed_messages():
        if message == "/clear":
            conversation.clear()
            print("The conversation was cleared.", file=sys.stderr)
            continue
        try:
            with suppress(KeyboardInterrupt), closing(conversation.reply(read_prompt(message, None))) as pieces:
                printer = _Printer()
                for piece in pieces:
                    printer.show(piece)
            print("\n", flush=True)
        except UserError as error:
            print_error(error)


def read_prompt(prompt: str | None, file: Path | None) -> str:
    if prompt is not None and file is not None:
        raise UserError("Give --prompt or --prompt-file, not both.")
    if prompt is None and file is None and sys.stdin.isatty():
        raise UserError("There is no prompt. Give --prompt or --prompt-file, or pipe text in.")
    text = (
        (_read(file, "--prompt-file") if prompt is None else prompt.removeprefix("\ufeff"))
        .replace("\r\n", "\n")
        .replace("\r", "\n")
    )
    if not text:
        raise UserError(f"{file or 'The prompt'} is empty. Give some text to continue.")
    return text


def _parse_bias(given: str) -> tuple[int, float]:
    token, _, bias = given.partition("=")
    try:
        return int(token), float(bias)
    except ValueError as error:
        raise UserError(f"--logit-bias is {given!r}. Give a token id and a number, such as 504=-100.") from error


def _read_schema(file: Path) -> dict[str, Any]:
    text = _read(file, "--json-schema")
    try:
        schema = loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"--json-schema {file} is not JSON: {error}.") from error
    if not isinstance(schema, dict):
        raise UserError(f"--json-schema {file} does not hold a JSON object.")
    return schema


def _read(file: Path | None, option: str) -> str:
    name = file or "The prompt"
    try:
        with file.open("rb") if file else nullcontext(sys.stdin.buffer) as source:
            content = source.read(MOST_PROMPT_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {option} {file}: {error.strerror}.") from error
    if len(content) > MOST_PROMPT_BYTES:
        raise UserError(f"{name} is over {size_text(MOST_PROMPT_BYTES)}, which exceeds any context. Shorten it.")
    return decode(content, str(name))
