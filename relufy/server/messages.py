"""Converts a request's messages and tools to the format that chat templates expect."""

import json
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from relufy.errors import UserError
from relufy.models.tokenizer.chat_template import Messages
from relufy.server.protocol import Call, Function, Message

_SCHEMA_REQUEST = "When you have all that you need, give your final answer as JSON alone, which must fit this schema:"


def message_text(message: Message) -> str:
    return "\n".join(part.text for part in message.content or [] if part.type != "thinking") or message.refusal


def template_message(message: Message, needs_objects: bool) -> dict[str, Any]:
    """Convert one message. The developer role becomes the system role, because templates do not know it.

    Content may be missing from a reply that was truncated and from a tool result that is empty. `needs_objects` says
    that the template cannot write a call's arguments from a string.
    """
    if message.content is None and message.role not in ("assistant", "tool"):
        raise UserError(f"A {message.role} message has no content.")
    parts = message.content or []
    found: dict[str, Any] = {"role": "system" if message.role == "developer" else message.role}
    found["content"] = message_text(message)
    if thinking := message.reasoning_content or "\n".join(part.text for part in parts if part.type == "thinking"):
        found["reasoning_content"] = thinking
    if message.tool_calls:
        found["tool_calls"] = [
            {"id": call.id, "type": "function", "function": _template_call(call.function, needs_objects)}
            for call in message.tool_calls
        ]
    return found | message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)


def template_tool(function: Function) -> dict[str, Any]:
    """Convert one tool. Templates expect a description and parameters, which are optional in the API."""
    parameters = function.parameters or {"type": "object", "properties": {}}
    described = {"name": function.name, "description": function.description or "", "parameters": parameters}
    return {"type": "function", "function": described}


def with_schema(messages: Messages, schema: dict[str, Any]) -> Messages:
    """Add the answer's JSON schema to the prompt. Without it, a model that has tools would not know how to finish.

    The schema is appended to the last user message. A new system prompt would replace the template's default one, which
    may explain the tools.
    """
    at = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=0)
    content = f"{messages[at]['content']}\n\n{_SCHEMA_REQUEST}\n{json.dumps(schema, ensure_ascii=False)}"
    return [*messages[:at], messages[at] | {"content": content}, *messages[at + 1 :]]


def _template_call(call: Call, needs_object: bool) -> dict[str, Any]:
    """Convert one tool call. Templates expect the arguments as a dict. Truncated ones remain a string if they can."""
    arguments = call.arguments or {}
    with suppress(ValueError):
        if isinstance(arguments, str):
            arguments = from_json(arguments, allow_partial="trailing-strings" if needs_object else False)
    return {"name": call.name, "arguments": arguments}
