"""Converts an API request to engine sequences. All validation happens here, before any sequence is queued."""

from dataclasses import replace
from typing import Any

from relufy.engine.engine import Engine
from relufy.engine.grammar import calls
from relufy.engine.grammar.constraint import Grammars
from relufy.engine.grammar.matcher import Matcher
from relufy.engine.sampling.params import SamplingParams
from relufy.engine.text.prompts import PromptTooLong, encode_chat
from relufy.engine.text.reply_parser import ReplyFormat
from relufy.errors import UserError
from relufy.models.tokenizer.thinking import THINKING_VARIABLES
from relufy.server.choice import Choice
from relufy.server.errors import ApiError, as_field_error
from relufy.server.messages import template_message, template_tool, with_schema
from relufy.server.protocol import AllowedTools, ChatRequest, CompletionRequest, Function, Request, Tool

COMPLETION_TOKENS = 16  # The default `max_tokens` of the OpenAI completions API.
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("stop", "stop_token_ids", "min_tokens", "seed", "ignore_eos"),
)


def default_params(generation: dict[str, Any], speculate: str | None) -> SamplingParams:
    """Return the sampling defaults from the model's generation config, falling back to the API's defaults."""
    given = {key: generation[key] for key in ("max_new_tokens", "top_p", "top_k", "min_p") if key in generation}
    temperature = generation.get("temperature", 1.0) if generation.get("do_sample", True) else 0.0
    try:
        return SamplingParams(temperature=temperature, speculate=speculate, **given)
    except UserError as error:
        raise UserError(f"The model's generation_config.json has invalid sampling defaults. {error}") from error


class Requests:
    def __init__(self, engine: Engine, defaults: SamplingParams) -> None:
        self._engine = engine
        self._defaults = defaults

    def completion(self, request: CompletionRequest) -> list[Choice]:
        engine, choices = self._engine, []
        if request.echo and request.logprobs is not None:
            raise ApiError(400, "'echo' is not supported together with logprobs.", "echo", "unsupported_value")
        params = self._params(request, COMPLETION_TOKENS)
        with as_field_error("response_format"):
            grammars = engine.grammars_for(params)
        for prompt in request.prompt:
            with as_field_error("prompt"):
                ids = engine.encode(prompt)
            echo = "" if not request.echo else prompt if isinstance(prompt, str) else engine.tokenizer.decode(ids)
            choices += self._choices(request.n, ids, params, grammars, ReplyFormat(), request.logprobs, echo)
        return choices

    def chat(self, request: ChatRequest) -> list[Choice]:
        if request.top_logprobs and not request.logprobs:
            raise ApiError(400, "'top_logprobs' needs logprobs to be true.", "top_logprobs")
        if 0 in (request.max_tokens, request.max_completion_tokens):
            param = "max_tokens" if request.max_tokens == 0 else "max_completion_tokens"
            raise ApiError(400, f"'{param}' cannot be 0. Give 1 or more, or -1 for no limit.", param, "invalid_value")
        params = self._params(request, self._defaults.max_new_tokens, chat=True, thinking=_thinking(request))
        functions, must_call = _callable_functions(request)
        if must_call:  # The reply is a tool call, so there is no answer for the schema to constrain.
            params = replace(params, json_schema=None)
        if functions or any(each.tool_calls for each in request.messages):
            # A template that does not support tools would silently drop them.
            with as_field_error("tools" if functions else "messages"):
                call_format = self._engine.template.call_format
        with as_field_error("response_format"):
            grammars = self._engine.grammars_for(params)
        ids = self._chat_prompt(request, params, bool(functions))
        form = ReplyFormat()
        if functions:
            parallel = request.parallel_tool_calls and not isinstance(request.tool_choice, Tool)
            parallel &= call_format.between is not None
            described = [calls.Function(each.name, each.parameters, each.strict) for each in functions]
            with as_field_error("tools"):
                lark, types = calls.call_grammar(call_format, described, parallel)
                matcher = Matcher(self._engine.vocabulary, lark, is_json=not call_format.arguments)
            names = [each.name for each in functions]
            form = ReplyFormat(calls=call_format, functions=names, must_call=must_call, parameter_types=types)
            grammars = Grammars(self._engine.vocabulary, grammars.answer if grammars else None, matcher, parallel)
        top = (request.top_logprobs or 0) if request.logprobs else None
        return self._choices(request.n, ids, params, grammars, form, top)

    def _chat_prompt(self, request: ChatRequest, params: SamplingParams, may_call: bool) -> list[int]:
        engine = self._engine
        variables = dict(request.chat_template_kwargs)
        for name in variables:
            if not engine.template.is_variable(name):
                raise ApiError(400, f"'chat_template_kwargs' cannot set {name!r:.80}.", "chat_template_kwargs")
        if request.reasoning_effort not in (None, "none", "default"):
            variables.setdefault("reasoning_effort", request.reasoning_effort)
        with as_field_error("messages"):
            if len(request.messages) > engine.max_context:
                raise PromptTooLong(f"{len(request.messages):,} messages", engine.max_context)
            messages = list(map(template_message, request.messages))
            if may_call and params.json_schema is not None:
                messages = with_schema(messages, params.json_schema)
            tools = [template_tool(each.function) for each in request.tools] or None
            ids = encode_chat(engine.template, messages, engine.max_context, params.thinking, tools, variables)
            return engine.checked(ids)

    def _params(self, request: Request, default_limit: int | None, **given: Any) -> SamplingParams:
        if request.best_of not in (None, request.n):
            raise ApiError(400, "'best_of' is not supported, unless it equals n.", "best_of", "unsupported_value")
        given |= {key: value for key in _SAMPLING if (value := getattr(request, key)) is not None}
        if request.repeat_last_n >= 0:
            given["repetition_window"] = request.repeat_last_n
        if request.top_k == -1:
            given["top_k"] = 0
        if request.top_p == 0:  # An empty nucleus means greedy decoding.
            given |= {"top_p": 1.0, "top_k": 1}
        bias = {int(token): value for token, value in request.logit_bias.items()}
        for param, ids in ("logit_bias", bias), ("stop_token_ids", request.stop_token_ids):
            if (last := max(ids, default=0)) >= self._engine.manifest.usable_ids:
                raise ApiError(400, f"'{param}' has the id {last}, which is outside the vocabulary.", param)
        limits = [each for each in (request.max_completion_tokens, request.max_tokens) if each is not None]
        limit = min((self._engine.max_context if each == -1 else each for each in limits), default=default_limit)
        return replace(self._defaults, max_new_tokens=limit, logit_bias=bias, json_schema=_schema(request), **given)

    def _choices(
        self,
        count: int,
        ids: list[int],
        params: SamplingParams,
        grammars: Grammars | None,
        form: ReplyFormat,
        top: int | None,
        echo: str = "",
    ) -> list[Choice]:
        if top is not None:
            # Log-probabilities need each token's bytes. Loading the vocabulary fails if it cannot read the tokenizer.
            with as_field_error("logprobs"):
                self._engine.vocabulary  # noqa: B018
        sequences = self._engine.new_sequences(ids, params, count, grammars, form)
        for sequence in sequences:
            sequence.top_logprobs = top
        return [Choice(each, self._engine.reader(each), echo) for each in sequences]


def _schema(request: Request) -> dict[str, Any] | None:
    if not (wanted := request.response_format) or wanted.type == "text":
        return None
    if wanted.json_schema and wanted.type == "json_schema":
        return wanted.json_schema.schema_
    if wanted.schema_ is None and wanted.type == "json_schema":
        raise ApiError(400, "'response_format' has the type json_schema, but no json_schema.", "response_format")
    return wanted.schema_ or {"type": "object"}


def _thinking(request: ChatRequest) -> bool | None:
    for switch in map(request.chat_template_kwargs.get, THINKING_VARIABLES):
        if isinstance(switch, bool):
            return switch
    return None if request.reasoning_effort in (None, "default") else request.reasoning_effort != "none"


def _callable_functions(request: ChatRequest) -> tuple[list[Function], bool]:
    """Return the functions that the model may call, and whether it must call one."""
    functions = {each.function.name: each.function for each in request.tools}
    choice = request.tool_choice
    if len(functions) < len(request.tools):
        raise ApiError(400, "'tools' has two functions with the same name.", "tools")
    if isinstance(choice, str):
        names = [] if choice == "none" else list(functions)
        must_call = choice in ("required", "any")
    elif isinstance(choice, AllowedTools):
        names = list(dict.fromkeys(each.function.name for each in choice.allowed_tools.tools))
        must_call = choice.allowed_tools.mode == "required"
    else:
        names = [choice.function.name]
        must_call = True
    if (must_call and not names) or set(names) - set(functions):
        raise ApiError(400, "'tool_choice' asks for a function that is not among the tools.", "tool_choice")
    return [functions[name] for name in names], must_call
