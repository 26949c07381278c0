"""The request schemas. A field is rejected, by name, only if ignoring it would change the reply."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from relufy.engine.sampling.params import MAX_STOP_CHARS, MAX_STOPS
from relufy.server.dialects import check_extra_fields, to_openai_fields
from relufy.server.errors import ApiError

MAX_TOOLS = 128
_STATEFUL = "previous_response_id", "conversation"


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and isinstance(value[0], int) else _as_list(value)


def _none_if_false(value: Any) -> Any:
    return None if value is False else value


Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,64}$")]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "default"]


class Body(BaseModel):
    """Base class that validates types strictly and ignores undeclared fields."""

    model_config = ConfigDict(strict=True, extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        """Treat a null field as if it were absent."""
        return {key: each for key, each in value.items() if each is not None} if isinstance(value, dict) else value


class Part(Body):
    type: Literal["text", "input_text", "output_text", "refusal", "thinking"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal", "thinking"))


Parts = Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_as_parts)]


class Call(Body):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: Call


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts | None = None
    reasoning_content: str = Field(
        default="", validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    refusal: str = ""
    name: str | None = None
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None
    prefix: bool = False  # Mistral's and DeepSeek's name for `continue_final_message`.
    # These fields are rejected, since they hold content that the model would not see.
    function_call: None = None
    audio: None = None
    images: list[Any] = Field(default=[], max_length=0)


class Function(Body):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ToolSubset(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field(max_length=MAX_TOOLS)


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class JsonSchema(Body):
    description: str | None = None
    schema_: dict[str, Any] = Field(
        default={}, alias="schema"
    )  # The schema is enforced whether or not `strict` is set.


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")  # llama.cpp clients put the schema here.


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # A vLLM extension that load-testing tools send.


class Request(Body):
    """The fields that every endpoint accepts."""

    model: str = ""
    max_tokens: int | None = Field(None, ge=-1)  # -1 means no limit.
    max_completion_tokens: int | None = Field(None, ge=-1)
    n: int = Field(1, ge=1, le=128)
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Stop], BeforeValidator(_as_list), Field(max_length=MAX_STOPS)] = []
    response_format: ResponseFormat | None = None
    # These are not in the OpenAI API, but local inference servers support them.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=1e-3, le=1e3)
    repeat_last_n: int = Field(-1, ge=-1)  # -1 means all tokens.
    min_tokens: int = Field(0, ge=0)
    stop_token_ids: list[Annotated[int, Field(ge=0)]] = Field([], max_length=MAX_STOPS)
    ignore_eos: bool = False


class CompletionRequest(Request):
    prompt: Annotated[list[Any], BeforeValidator(_as_prompts), Field(min_length=1)]
    logprobs: Annotated[Annotated[int, Field(ge=0, le=20)] | None, BeforeValidator(_none_if_false)] = None
    echo: bool = False
    suffix: Literal[""] = ""


class ChatSettings(Request):
    """The fields that chat completions and the Responses API share."""

    top_logprobs: int | None = Field(None, ge=0, le=20)
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field({}, max_length=64)


class ChatRequest(ChatSettings):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required", "any"] | Tool | AllowedTools = "auto"
    modalities: list[Literal["text"]] = []
    continue_final_message: bool = False
    add_generation_prompt: bool = True


class TokenizeRequest(ChatRequest):
    """A raw prompt, or the body of a chat completion."""

    messages: list[Message] = Field([], fail_fast=True)
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))  # The second is llama.cpp's.
    add_special_tokens: bool = True
    return_token_strs: bool = False


Kind = TypeVar("Kind", bound=Request)


def parse(kind: type[Kind], body: bytes) -> Kind:
    try:
        found = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from error
    if not isinstance(found, dict):
        raise ApiError(400, "The body must be a JSON object.")
    check_extra_fields(found := to_openai_fields(found), kind.model_fields)
    try:
        return kind.model_validate(found)
    except ValidationError as error:
        raise _rejection(error.errors(include_url=False)[0]) from error


def _rejection(error: Any) -> ApiError:
    place = error["loc"][: 1 if error["loc"][0] in ("tool_choice", "logit_bias") else None]
    if place[0] == "input":  # pydantic puts an item's type after its index.
        place = *place[:2], *place[3:]
    param = "".join(f"[{each}]" if isinstance(each, int) else f".{each[:64]}" for each in place)[1:]
    if error["type"] == "missing":
        return ApiError(400, f"'{param}' is required.", param, "missing_required_parameter")
    if error["type"] == "none_required":
        advice = " The server stores nothing, so send the whole conversation in 'input'." * (param in _STATEFUL)
        return ApiError(400, f"'{param}' is not supported.{advice}", param, "unsupported_parameter")
    value = f" cannot be {given!r:.80}" if isinstance(given := error["input"], str | int | float) else " is not valid"
    return ApiError(400, f"'{param}'{value}. {error['msg']}.", param, "invalid_value")
