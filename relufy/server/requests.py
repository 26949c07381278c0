"""Converts an API request to engine sequences. All validation happens here, before any sequence is queued."""

from dataclasses import replace
from typing import Any

from relufy.engine.engine import Engine
from relufy.engine.grammar import calls
from relufy.engine.grammar.constraint import Grammars
from relufy.engine.grammar.matcher import Matcher
from relufy.engine.sampling.params import SamplingParams
from relufy.engine.text.prompts import PromptTooLong, encode_chat, encode_prompt
from relufy.engine.text.reply_parser import ReplyFormat
from relufy.errors import UserError
from relufy.models.tokenizer.thinking import THINKING_VARIABLES
from relufy.server.choice import Choice
from relufy.server.echo import Echo
from relufy.server.errors import ApiError, as_field_error
from relufy.server.messages import message_text, template_message, template_tool, with_schema
from relufy.server.protocol import (
    AllowedTools,
    ChatRequest,
    CompletionRequest,
    Function,
    Message,
    Request,
    TokenizeRequest,
    Tool,
)

COMPLETION_TOKENS = 16  # The default `max_tokens` of the OpenAI completions API.
MAX_TOKENIZED = 1 << 18  # /tokenize takes this many tokens, or the context if that is longer.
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
        params = self._params(request, COMPLETION_TOKENS)
        with as_field_error("response_format"):
            grammars = engine.grammars_for(params)
        for prompt in request.prompt:
            with as_field_error("prompt"):
                ids = engine.encode(prompt)
            echo = Echo(engine, prompt, ids, request.logprobs) if request.echo else None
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
        form = self._continued_format(request)
        if form.continues and (must_call or params.json_schema is not None):
            param = "tool_choice" if must_call else "response_format"
            raise ApiError(400, f"'{param}' cannot constrain a continued message.", param, "unsupported_value")
        if not (request.add_generation_prompt or _continued(request)):
            param = "add_generation_prompt"
            raise ApiError(400, f"'{param}' can be false only with continue_final_message.", param, "unsupported_value")
        if must_call:  # The reply is a tool call, so there is no answer for the schema to constrain.
            params = replace(params, json_schema=None)
        if functions or any(each.tool_calls for each in request.messages):
            # A template that does not support tools would silently drop them.
            with as_field_error("tools" if functions else "messages"):
                call_format = self._engine.template.call_format
        with as_field_error("response_format"):
            grammars = self._engine.grammars_for(params)
        with as_field_error("messages"):
            ids = self._engine.checked(self._chat_prompt(request, self._engine.max_context))
        if functions:
            parallel = request.parallel_tool_calls and not isinstance(request.tool_choice, Tool)
            parallel &= call_format.between is not None
            described = [calls.Function(each.name, each.parameters, each.strict) for each in functions]
            with as_field_error("tools"):
                lark, types = calls.call_grammar(call_format, described, parallel)
                matcher = Matcher(self._engine.vocabulary, lark, is_json=not call_format.arguments)
            names = [each.name for each in functions]
            form = replace(form, calls=call_format, functions=names, must_call=must_call, parameter_types=types)
            grammars = Grammars(self._engine.vocabulary, grammars.answer if grammars else None, matcher, parallel)
        top = (request.top_logprobs or 0) if request.logprobs else None
        return self._choices(request.n, ids, params, grammars, form, top)

    def tokenize(self, request: TokenizeRequest) -> dict[str, Any]:
        """Return the ids that the other endpoints would give the model, even if they do not fit its context."""
        engine, limit = self._engine, max(self._engine.max_context, MAX_TOKENIZED)
        if (request.prompt is None) != bool(request.messages):
            raise ApiError(400, "Give either 'prompt' or 'messages'.", "prompt", "missing_required_parameter")
        with as_field_error("messages" if request.messages else "prompt"):
            try:
                if request.prompt is None:
                    ids = self._chat_prompt(request, limit)
                else:
                    ids = encode_prompt(engine.tokenizer, request.prompt, limit, request.add_special_tokens)
            except PromptTooLong as error:
                raise UserError(f"The text has over {limit:,} tokens. Tokenize it in parts.") from error
        names = engine.tokenizer.convert_ids_to_tokens(ids) if request.return_token_strs else None
        return {"count": len(ids), "max_model_len": engine.max_context, "tokens": ids, "token_strs": names}

    def _continued_format(self, request: ChatRequest) -> ReplyFormat:
        if not (field := _continued_field(request)):
            return ReplyFormat()
        tags, content = self._engine.template.thinking_tags, message_text(request.messages[-1])
        opened = bool(tags and content.lstrip().startswith(tags.start) and tags.end not in content)
        return ReplyFormat(continues=True, starts_thinking=opened or field == "reasoning_content")

    def _chat_prompt(self, request: ChatRequest, limit: int) -> list[int]:
        template = self._engine.template
        variables = dict(request.chat_template_kwargs)
        for name in variables:
            if not template.is_variable(name):
                raise ApiError(400, f"'chat_template_kwargs' cannot set {name!r:.80}.", "chat_template_kwargs")
        if request.reasoning_effort not in (None, "none", "default"):
            variables.setdefault("reasoning_effort", request.reasoning_effort)
        if len(request.messages) > limit:
            raise PromptTooLong(f"{len(request.messages):,} messages", limit)
        call_format = template.call_format_if_any if any(each.tool_calls for each in request.messages) else None
        messages = [template_message(each, bool(call_format and call_format.arguments)) for each in request.messages]
        functions, must_call = _callable_functions(request)
        if functions and not must_call and (schema := _schema(request)) is not None:
            messages = with_schema(messages, schema)
        open_reply, field = request.add_generation_prompt, _continued_field(request)
        if _continued(request):  # To continue an empty message is to start a reply.
            messages, open_reply = (messages, False) if field else (messages[:-1], True)
        tools = [template_tool(each.function) for each in request.tools] or None
        return encode_chat(
            template, messages, limit, _thinking(request), tools, variables, open_reply=open_reply, continued=field
        )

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
        echo: Echo | None = None,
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


def _continued(request: ChatRequest) -> Message | None:
    """Return the final message if the request asks to continue it."""
    *earlier, last = request.messages
    if not (request.continue_final_message or last.prefix):
        return None
    if last.role != "assistant" or last.tool_calls or not earlier:
        param = "continue_final_message" if request.continue_final_message else f"messages[{len(earlier)}].prefix"
        raise ApiError(400, f"'{param}' needs a final assistant message without tool calls, after another.", param)
    return last


def _continued_field(request: ChatRequest) -> str | None:
    """Return the field of the final message from whose end the model goes on."""
    message = template_message(last, False) if (last := _continued(request)) else {}
    return next(filter(message.get, ("content", "reasoning_content")), None)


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
