"""The bodies of requests. A field that is not here is refused by name, and so is a value that cannot be honoured."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from relufy.engine.sampling_params import LONGEST_STOP, MOST_STOPS
from relufy.server.errors import ApiError

MOST_TOOLS = 128


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and isinstance(value[0], int) else _as_list(value)


Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,64}$")]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        """A null asks for nothing, whatever its field."""
        return {key: each for key, each in value.items() if each is not None} if isinstance(value, dict) else value


class Part(Strict):
    type: Literal["text"]
    text: str


class Call(Strict):
    name: str
    arguments: str
    parsed_arguments: Any = None  # The openai client adds this, and `index` and `parsed`, to what is then sent back.


class ToolCall(Strict):
    id: str
    type: Literal["function"] = "function"
    function: Call
    index: int | None = None


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_as_parts)] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    annotations: list[Any] = Field([], max_length=0)
    parsed: Any = None


class Function(Strict):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Strict):
    type: Literal["function"]
    function: Function


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False  # The schema is enforced either way.


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's, which load tools send
    include_obfuscation: Literal[False] = False


class Request(Strict):
    """What both endpoints take."""

    model: str
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=128)
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Stop], BeforeValidator(_as_list), Field(max_length=MOST_STOPS)] = []
    response_format: ResponseFormat | None = None
    user: str | None = None  # It is only a label.
    # OpenAI lacks these, but local servers have them.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=1e-3, le=1e3)
    ignore_eos: bool = False


class CompletionRequest(Request):
    prompt: Annotated[list[Any], BeforeValidator(_as_prompts), Field(min_length=1)]
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""


class ChatRequest(Request):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    # These are labels, or have a value that asks for what happens anyway.
    metadata: dict[str, str] = {}
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] = []


Kind = TypeVar("Kind", bound=Request)


def parse(kind: type[Kind], body: bytes) -> Kind:
    try:
        found = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from error
    if not isinstance(found, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        return kind.model_validate(found)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False)[0]) from error


def _refusal(error: Any) -> ApiError:
    place = error["loc"][: 1 if error["loc"][0] in ("tool_choice", "logit_bias") else None]
    param = "".join(f"[{each}]" if isinstance(each, int) else f".{each[:64]}" for each in place)[1:]
    if error["type"] == "missing":
        return ApiError(400, f"'{param}' is required.", param, "missing_required_parameter")
    if error["type"] == "extra_forbidden":
        return ApiError(400, f"'{param}' is not supported.", param, "unsupported_parameter")
    value = f" cannot be {given!r:.80}" if isinstance(given := error["input"], str | int | float) else " is not valid"
    return ApiError(400, f"'{param}'{value}. {error['msg']}.", param, "invalid_value")
