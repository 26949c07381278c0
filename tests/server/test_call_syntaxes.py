"""Tool calls and thinking in the syntaxes of Qwen3.5, GLM, Gemma 4 and gpt-oss."""

import json

import jsonschema
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relufy.engine.grammar.calls import Function, call_grammar
from relufy.engine.grammar.matcher import Matcher
from relufy.engine.text.reply_parser import CallCollector, ReplyFormat, ReplyParser
from serving import (
    HELLO,
    TEMPLATE,
    calls_of,
    chat_model,
    in_lockstep,
    prompts_of,
    script,
    serving,
    whole_and_streamed,
    with_schema,
)

EACH = "{% for k, v in c.function.arguments.items() %}"
QWEN = (
    f"<tool_call>\n<function={{{{ c.function.name }}}}>\n{EACH}"
    "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>\n"
)
GLM = (
    f"<tool_call>{{{{ c.function.name }}}}{EACH}<arg_key>{{{{ k }}}}</arg_key>\n"
    "<arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>"
)
GEMMA = "<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}<tool_call|>"
GEMMA_TEMPLATE = (
    '{# <|channel>thought #}{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k in v %}{{ k }}:{{ show(v[k]) }}{{ "" if loop.last else "," }}{% endfor %}}{% elif v is iterable %}['
    '{% for e in v %}{{ show(e) }}{{ "" if loop.last else "," }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}'
    "{% endmacro %}" + TEMPLATE
)
HARMONY_TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if m.tool_calls %} to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}</s>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}</s>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
FORMS = {
    "qwen": (QWEN, ["<tool_call>", "</tool_call>"], False),
    "glm": (GLM, ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"], True),
    "gemma": (GEMMA, ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"], True, GEMMA_TEMPLATE),
}
PROPERTIES = {
    "note": {"type": "string"},
    "pet": {"enum": ["cat", "dog"]},
    "count": {"type": "integer"},
    "now": {"type": "boolean"},
    "owner": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "meals": {"type": "array", "items": {"type": "object", "properties": {"food": {"type": "string"}}}},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "additionalProperties": False}
THOUGHT = "<|channel|>analysis<|message|>the cat<|end|><|start|>assistant"


def tools(parameters=PARAMETERS, **more):
    described = {"name": "feed", "parameters": parameters} | more, {"name": "feed_all"}
    return [{"type": "function", "function": each} for each in described]


@pytest.fixture(scope="module", params=FORMS)
def server(request, tmp_path_factory):
    with serving(chat_model(tmp_path_factory.mktemp("model"), *FORMS[request.param])) as server:
        server.form = request.param
        yield server


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    tags = [f"<|{name}|>" for name in ("start", "end", "channel", "message", "constrain")]
    with serving(chat_model(tmp_path_factory.mktemp("model"), "", tags, True, HARMONY_TEMPLATE)) as server:
        yield server


def written(server, *calls, content=""):
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    reply = {"role": "assistant", "content": content, "tool_calls": calls}
    text = server.engine.tokenizer.apply_chat_template([reply], tokenize=False)
    return text.removeprefix("<s>assistant:").removesuffix("</s>").rstrip()


def parsed_calls(choice):
    return [(name, json.loads(arguments)) for name, arguments in calls_of(choice)]


def test_calls_come_back_as_json_with_the_types_of_the_schema(server, monkeypatch):
    calls = [("feed", {"note": '12 "a\\', "count": 12, "now": True, "owner": None}), ("feed_all", {})]
    script(server.engine, monkeypatch, written(server, *calls, content="the dog "))
    choice = whole_and_streamed(server, tools=tools(strict=True))
    assert (parsed_calls(choice), choice.message.content, choice.finish_reason) == (calls, "the dog ", "tool_calls")
    prompts, result = prompts_of(server.engine, monkeypatch), {"role": "tool", "tool_call_id": "a", "content": "ok"}
    server.client.chat.completions.create(model="tiny", messages=[*HELLO, choice.message, result], max_tokens=1)
    assert written(server, *calls) in prompts[0]


def test_a_string_is_streamed_while_it_is_written_and_may_be_sent_back_truncated(server, monkeypatch):
    note = "the cat and the dog " * 6
    script(server.engine, monkeypatch, text := written(server, ("feed", {"count": 1, "note": note})))
    in_lockstep(server, monkeypatch)
    fields = {"model": "tiny", "messages": HELLO, "tools": tools()}
    chunks = server.client.chat.completions.create(stream=True, **fields)
    pieces = [call.function.arguments for each in chunks for call in each.choices[0].delta.tool_calls or ()]
    assert json.loads("".join(pieces)) == {"count": 1, "note": note} and sum("cat" in each for each in pieces) > 1
    limit = len(server.engine.encode(text[: text.rindex("the dog")]))
    choice = whole_and_streamed(server, tools=tools(), max_tokens=limit)
    assert choice.finish_reason == "length" and "".join(pieces).startswith(arguments := calls_of(choice)[0][1])
    prompts = prompts_of(server.engine, monkeypatch)
    server.client.chat.completions.create(model="tiny", messages=[*HELLO, choice.message, *HELLO], max_tokens=1)
    assert note[:60] in arguments and note[:60] in prompts[0]


TEXT = st.lists(
    st.sampled_from(["a", "1", "null", " ", "\n", '"', "\\", "é", "}", ":", "<", "</function>", "</tool_call>"])
)
VALUES = {"note": TEXT.map("".join), "pet": st.sampled_from(["cat", "dog"]), "count": st.integers(-99, 99)}
VALUES |= {"now": st.booleans(), "owner": st.sampled_from([None, "12", "true", ""])}
VALUES["meals"] = st.lists(st.fixed_dictionaries({"food": TEXT.map("".join), "more": st.just([1.5, None])}), max_size=2)


@settings(max_examples=60)
@given(arguments=st.fixed_dictionaries({}, optional=VALUES), step=st.integers(1, 9))
def test_the_grammar_and_the_parser_take_what_the_template_writes(server, arguments, step):
    text, call_format = written(server, ("feed", arguments)), server.engine.template.call_format
    lark, types = call_grammar(call_format, [Function("feed", PARAMETERS, True), Function("feed_all", None)], True)
    matcher = Matcher(server.engine.vocabulary, lark, is_json=False)
    assert matcher.consume(text.encode()) and matcher.may_end
    form = ReplyFormat(calls=call_format, functions=["feed_all", "feed"], parameter_types=types)
    parser, collector, partial = ReplyParser(form), CallCollector(form), []
    for start in range(0, len(text), step):
        for segment in parser.push(text[start : start + step]):
            collector.add(segment)
        partial += filter(None, [collector.unfinished(ended=False)])
    assert all(name == "feed" and collector.calls[0].arguments.startswith(start) for name, start in partial)
    assert [(name, json.loads(found)) for name, found in collector.calls] == [
        ("feed", arguments)
    ] and parser.blocks == 1


@pytest.mark.parametrize("seed", range(3))
def test_a_required_call_is_enforced_on_a_random_model(server, monkeypatch, seed):
    monkeypatch.undo()
    schema = PARAMETERS | {"properties": {key: PROPERTIES[key] for key in ("pet", "now")}, "required": ["pet", "now"]}
    named = {"type": "function", "function": {"name": "feed"}}
    ((_, arguments),) = parsed_calls(
        whole_and_streamed(server, tools=tools(schema, strict=True), tool_choice=named, seed=seed)
    )
    jsonschema.validate(arguments, schema)


def test_a_keyword_that_bare_strings_rule_out_is_refused_only_if_strict(server):
    schema = {"type": "object", "properties": {"note": {"type": "string", "maxLength": 3}}}
    whole_and_streamed(server, tools=tools(schema), max_tokens=1)
    with pytest.raises(openai.BadRequestError, match="maxLength"):
        whole_and_streamed(server, tools=tools(schema, strict=True))


@pytest.mark.parametrize("server", ["gemma"], indirect=True)
def test_gemma_thinks_in_a_channel(server, monkeypatch):
    script(server.engine, monkeypatch, "<|channel>thought\nthe cat\n<channel|>the dog")
    message = whole_and_streamed(server).message
    assert (message.reasoning_content, message.content) == ("the cat", "the dog")


@pytest.mark.parametrize(
    ("reply", "content"),
    [
        (f"{THOUGHT}<|channel|>commentary to=functions.feed <|constrain|>json<|message|>", None),
        (f"{THOUGHT} to=functions.feed<|channel|>commentary json<|message|>", None),
        (
            f"{THOUGHT}<|channel|>commentary<|message|>big<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.feed<|message|>",
            "big",
        ),
    ],
)
def test_harmony_calls(harmony, monkeypatch, reply, content):
    script(harmony.engine, monkeypatch, reply + '{"pet": "cat"}')
    choice = whole_and_streamed(harmony, tools=tools())
    message = choice.message
    assert (calls_of(choice), message.content, message.reasoning_content) == (
        [("feed", '{"pet": "cat"}')],
        content,
        "the cat",
    )
    prompts, result = prompts_of(harmony.engine, monkeypatch), {"role": "tool", "tool_call_id": "a", "content": "ok"}
    harmony.client.chat.completions.create(model="tiny", messages=[*HELLO, message, result], max_tokens=1)
    assert "<|channel|>analysis<|message|>the cat" in prompts[0] and "to=functions.feed" in prompts[0]


def test_harmony_answers(harmony, monkeypatch):
    script(harmony.engine, monkeypatch, f"{THOUGHT}<|channel|>final<|message|>the dog")
    message = whole_and_streamed(harmony).message
    assert (message.reasoning_content, message.content) == ("the cat", "the dog")
    message = whole_and_streamed(harmony, **with_schema({"const": {"a": 1}})).message
    assert (message.reasoning_content, json.loads(message.content)) == ("the cat", {"a": 1})
    assert calls_of(whole_and_streamed(harmony, tools=tools()[1:], tool_choice="required")) == [("feed_all", "{}")]
    script(harmony.engine, monkeypatch, "<|channel|>final<|message|>the dog")
    prompts = prompts_of(harmony.engine, monkeypatch)
    assert whole_and_streamed(harmony, reasoning_effort="none").message.content == "the dog"
    assert prompts[0].endswith("assistant<|channel|>analysis<|message|><|end|><|start|>assistant")
