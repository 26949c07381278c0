"""/v1/responses through the openai client, whose own types validate every body and event."""

import json
from contextlib import closing

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from serving import HELLO, TEMPLATE, ask, begin, chat_model, in_lockstep, prompts_of, script, serving

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer")
PATH = "/v1/responses"
PARAMETERS = {"type": "object", "properties": {"pet": {"type": "string"}}, "required": ["pet"]}
FEED = {"name": "feed", "parameters": PARAMETERS}
TOOLS = [{"type": "function"} | FEED, {"type": "function", "name": "feed_all"}]
CALLS = "".join(
    f'<tool_call>\n{{"name": "feed", "arguments": {{"pet": "the {pet}"}}}}\n</tool_call>\n' for pet in ("cat", "dog")
)
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tags = "<tool_call>", "</tool_call>", "<think>", "</think>"
    with serving(chat_model(tmp_path_factory.mktemp("m"), added=tags, template="{# <think> #}" + TEMPLATE)) as server:
        yield server


def events_of(server, body):
    with closing(begin(server.url, json.dumps(body | {"stream": True}), PATH)) as connection:
        blocks = [each.split("\n") for each in connection.getresponse().read().decode().strip().split("\n\n")]
    events = [EVENT.validate_json(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {each.type}" for each in events]
    assert [each.sequence_number for each in events] == list(range(len(events)))
    return events


def contents(response):
    return [
        (each.name, each.arguments) if each.type == "function_call" else (each.type, each.content[0].text)
        for each in response.output
    ]


def respond(server, **fields):
    """Return the response, after checking that the stream's deltas and its last event give the same."""
    body = {"input": "the cat", "temperature": 0} | fields
    status, found = ask(server.url, json.dumps(body), PATH)
    assert status == 200, found
    response, events = Response.model_validate(found), events_of(server, body)
    assert events[-1].type == f"response.{response.status}" and contents(events[-1].response) == contents(response)
    for item, (_, text) in zip(events[-1].response.output, contents(response), strict=True):
        assert "".join(each.delta for each in events if hasattr(each, "delta") and each.item_id == item.id) == text
    return response


def test_the_text_and_the_counts_are_those_of_chat_completions(server):
    messages = [{"role": "system", "content": "a dog"}, *HELLO]
    chat = server.client.chat.completions.create(
        model="tiny", messages=messages, max_tokens=12, seed=1, temperature=0.9, logprobs=True, top_logprobs=2
    )
    response = respond(server, instructions="a dog", max_output_tokens=12, seed=1, temperature=0.9, top_logprobs=2)
    assert response.output_text == chat.choices[0].message.content
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    found, expected = response.output[0].content[0].logprobs, chat.choices[0].logprobs.content
    assert [each.logprob for each in found] == pytest.approx([each.logprob for each in expected], abs=1e-4)


def test_reasoning_text_and_calls_are_items_that_go_back_as_one_message(server, monkeypatch):
    script(server.engine, monkeypatch, f"<think>\nthe cat\n</think>\n\nthe dog {CALLS}")
    response = respond(server, tools=TOOLS)
    calls = [("feed", '{"pet": "the cat"}'), ("feed", '{"pet": "the dog"}')]
    assert contents(response) == [("reasoning", "the cat"), ("message", "the dog "), *calls]
    assert response.usage.output_tokens_details.reasoning_tokens > 0
    prompts, ids = prompts_of(server.engine, monkeypatch), [each.call_id for each in response.output[2:]]
    results = [{"type": "function_call_output", "call_id": each, "output": "fed"} for each in ids]
    server.client.responses.create(input=[*HELLO, *response.output, *results], tools=TOOLS, max_output_tokens=1)
    chat_tools = [{"type": "function", "function": each} for each in (FEED, {"name": "feed_all"})]
    chat = {"model": "tiny", "tools": chat_tools}
    reply = server.client.chat.completions.create(messages=HELLO, **chat).choices[0].message
    results = [{"role": "tool", "tool_call_id": each, "content": "fed"} for each in ids]
    server.client.chat.completions.create(messages=[*HELLO, reply, *results], max_tokens=1, **chat)
    assert prompts[0] == prompts[2] and "<think>\nthe cat" in prompts[0]


def test_text_after_a_call_follows_it(server, monkeypatch):
    script(server.engine, monkeypatch, f"{CALLS}the dog")
    assert [kind for kind, _ in contents(respond(server, tools=TOOLS))] == ["feed", "feed", "message"]


def test_the_clients_stream_helper_follows_arguments_as_they_are_written(server, monkeypatch):
    script(server.engine, monkeypatch, f"<think>\nthe cat\n</think>\n\nthe dog {CALLS}")
    in_lockstep(server, monkeypatch)
    with server.client.responses.stream(model="tiny", input="the cat", tools=TOOLS) as stream:
        snapshots = [each.snapshot for each in stream if each.type == "response.function_call_arguments.delta"]
        assert len(stream.get_final_response().output) == 4
    assert len(snapshots) > 4 and snapshots[-1] == '{"pet": "the dog"}'


def test_structured_output_and_tool_choice_are_enforced(server, monkeypatch):
    class Answer(pydantic.BaseModel):
        fed: bool

    script(server.engine, monkeypatch, "the dog")
    parsed = server.client.responses.parse(model="tiny", input="the cat", text_format=Answer, temperature=0)
    assert isinstance(parsed.output_parsed, Answer) and parsed.text.format.name == "Answer"
    assert json.loads(respond(server, text={"format": {"type": "json_object"}}).output_text) == {}
    named = {"type": "function", "name": "feed_all"}
    for choice in named, {"type": "allowed_tools", "mode": "required", "tools": [named]}:
        assert ("feed_all", "{}") in contents(respond(server, tools=TOOLS, tool_choice=choice))


def test_instructions_join_a_leading_developer_message_and_effort_switches_thinking(server, monkeypatch):
    script(server.engine, monkeypatch, "</s>")
    prompts = prompts_of(server.engine, monkeypatch)
    given = [{"role": "developer", "content": [{"type": "input_text", "text": "b"}]}, *HELLO]
    response = respond(server, instructions="a", input=given, reasoning={"effort": "none"})
    assert prompts[0] == "<s>system:a\nb</s><s>user:the cat</s><s>assistant:<think>\n\n</think>\n\n"
    assert contents(response) == [("message", "")]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"previous_response_id": "resp_1", "input": None}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"input": None}, "input"),
        ({"input": "cat " * 999}, "input"),
        ({"input": [{"type": "reasoning", "summary": []}]}, "input"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"reasoning": {"effort": "much"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "cat"}}}}, "text.format"),
        ({"n": 2}, "n"),
    ],
)
def test_a_refusal_names_the_field(server, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        server.client.responses.create(model="tiny", input="the cat", extra_body=fields)
    assert caught.value.param == param and f"'{param}'" in caught.value.body["message"]


def test_a_failure_during_a_stream_is_its_last_event(server, monkeypatch):
    monkeypatch.setattr(server.engine.runner, "run", lambda *_: 1 / 0)
    last = events_of(server, {"input": "the cat"})[-1]
    assert last.type == "response.failed" and "ZeroDivisionError" in last.response.error.message
