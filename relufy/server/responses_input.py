"""The request schema of the Responses API, and its translation to a chat completion."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from relufy.server.errors import ApiError
from relufy.server.messages import message_text
from relufy.server.protocol import (
    MAX_TOOLS,
    AllowedTools,
    Body,
    Call,
    ChatRequest,
    ChatSettings,
    Function,
    JsonSchema,
    Message,
    Parts,
    ResponseFormat,
    Tool,
    ToolCall,
    ToolSubset,
)

_NAMES = {
    "messages": "input",
    "response_format": "text.format",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
}


def _with_types(value: Any) -> Any:
    """A string stands for one user message, and a message may omit its type."""
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [each | {"type": each.get("type") or "message"} if isinstance(each, dict) else each for each in items]


class MessageItem(Body):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class ReasoningText(Body):
    text: str


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: list[ReasoningText] = Field([], fail_fast=True)
    summary: list[ReasoningText] = Field([], fail_fast=True)


class CallItem(Call):
    type: Literal["function_call"]
    call_id: str = ""


class CallOutputItem(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: Parts = Field([])


Item = Annotated[MessageItem | ReasoningItem | CallItem | CallOutputItem, Field(discriminator="type")]


class FunctionType(Body):
    type: Literal["function"] = "function"


class FunctionTool(Function, FunctionType):
    """`type` is validated first, so that a hosted tool is refused for its type, and not for lacking a name."""


class AllowedFunctions(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool] = Field(max_length=MAX_TOOLS)


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    strict: bool | None = None


class TextConfig(Body):
    format: TextFormat = TextFormat()


class ResponsesRequest(ChatSettings):
    # These come first, so that their error is the one that is reported.
    previous_response_id: None = None
    conversation: None = None
    prompt: None = None
    background: Literal[False] = False
    n: Literal[1] = 1
    input: Annotated[list[Item], Field(min_length=1, fail_fast=True), BeforeValidator(_with_types)]
    instructions: str | None = None
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | AllowedFunctions = "auto"
    text: TextConfig = TextConfig()
    include: list[str] = Field([], max_length=64)
    metadata: dict[str, Any] = Field({}, max_length=16)


def as_chat(request: ResponsesRequest) -> ChatRequest:
    choice, wanted = request.tool_choice, request.text.format
    tool_choice: Any = Tool(function=choice) if isinstance(choice, FunctionTool) else choice
    if isinstance(choice, AllowedFunctions):
        subset = ToolSubset(mode=choice.mode, tools=[Tool(function=each) for each in choice.tools])
        tool_choice = AllowedTools(type="allowed_tools", allowed_tools=subset)
    settings = {name: getattr(request, name) for name in ChatSettings.model_fields}
    if wanted.type != "text":
        settings["response_format"] = ResponseFormat(type=wanted.type, json_schema=wanted)
    return ChatRequest.model_construct(
        **settings,
        messages=_messages(request),
        tools=[Tool(function=each) for each in request.tools],
        tool_choice=tool_choice,
        logprobs=bool(request.top_logprobs) or "message.output_text.logprobs" in request.include,
    )


@contextmanager
def with_responses_names() -> Iterator[None]:
    """Make an error that names a field of chat completions name the Responses API's field."""
    try:
        yield
    except ApiError as error:
        if not (name := _NAMES.get(error.param or "")):
            raise
        raise ApiError(
            error.status, str(error).replace(f"'{error.param}'", f"'{name}'", 1), name, error.code
        ) from error


def _messages(request: ResponsesRequest) -> list[Message]:
    """The API splits a reply into items for its reasoning, its text and each call. A template wants one message."""
    messages = (
        [Message.model_validate({"role": "system", "content": request.instructions})] if request.instructions else []
    )
    functions = dict[str, str]()  # By call id.

    def reply(continues: bool) -> Message:
        if not (continues and messages and messages[-1].role == "assistant"):
            messages.append(Message(role="assistant"))
        return messages[-1]

    for item in request.input:
        last = messages[-1] if messages else None
        if isinstance(item, ReasoningItem):
            if thinking := "\n".join(each.text for each in item.content or item.summary):
                reply(continues=False).reasoning_content = thinking
        elif isinstance(item, CallItem):
            functions[item.call_id] = item.name
            reply(continues=True).tool_calls.append(ToolCall(id=item.call_id, function=item))
        elif isinstance(item, CallOutputItem):
            name = functions.get(item.call_id)
            messages.append(Message(role="tool", content=item.output, tool_call_id=item.call_id, name=name))
        elif item.role == "assistant":
            message = reply(continues=bool(last and (last.tool_calls or not message_text(last))))
            message.content = message.content or []
            message.content += item.content
        elif last and last.content and len(messages) == 1 and {last.role, item.role} <= {"system", "developer"}:
            last.content += item.content  # Many templates take only one system message.
        else:
            messages.append(Message(role=item.role, content=item.content))
    if not messages:
        raise ApiError(400, "'input' has no message.", "input", "invalid_value")
    return messages
