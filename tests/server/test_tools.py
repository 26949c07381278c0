import json

import jsonschema
import openai
import pytest

from serving import (
    HELLO,
    HERMES,
    TEMPLATE,
    calls_of,
    chat_model,
    prompts_of,
    script,
    serving,
    whole_and_streamed,
    with_schema,
)

PARAMETERS = {"type": "object", "properties": {"pet": {"enum": ["cat", "dog"]}}, "required": ["pet"]}
PARAMETERS["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": "feed", "parameters": PARAMETERS, "strict": True}}]
TOOLS += [{"type": "function", "function": {"name": "feed_all"}}]
NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
ONLY_ONE = "{{ raise_exception('one') if loop.index > 1 else '' }}"
# Each entry has the template for a call, the tokens that it adds, and whether they are special.
FORMS = {
    "hermes": (HERMES, ["<tool_call>", "</tool_call>"], False),
    "tags as text": (HERMES, [], False),
    "mistral": (f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}", ["[TOOL_CALLS]", "[ARGS]"], True),
    "llama": (f'{ONLY_ONE}{{"name": "{NAME}", "parameters": {ARGUMENTS}}}', [], False),
}


@pytest.fixture(scope="module", params=FORMS)
def server(request, tmp_path_factory):
    with serving(chat_model(tmp_path_factory.mktemp("model"), *FORMS[request.param])) as server:
        server.form = request.param
        yield server


def chat(server, messages=HELLO, **fields):
    return whole_and_streamed(server, messages, **{"tools": TOOLS} | fields)


def tool(parameters, **more):
    return [{"type": "function", "function": {"name": "feed", "parameters": parameters} | more}]


def raw(server, arguments):
    """Return a call of `feed` with exactly this spelling of its arguments."""
    return written(server, ("feed", "{}")).replace("{}", arguments)


def written(server, *calls, content=""):
    """Return a reply as transformers renders it."""
    calls = [{"function": {"name": name, "arguments": json.loads(arguments)}} for name, arguments in calls]
    reply = {"role": "assistant", "content": content, "tool_calls": calls}
    text = server.engine.tokenizer.apply_chat_template([reply], tokenize=False)
    return text.removeprefix("<s>assistant:").removesuffix("</s>").rstrip()


@pytest.mark.parametrize("seed", range(3))
def test_a_required_tool_call_is_enforced_on_a_random_model(server, seed):
    choice = chat(server, tool_choice="required", parallel_tool_calls=False, seed=seed)
    ((name, arguments),) = calls_of(choice)
    jsonschema.validate(json.loads(arguments), PARAMETERS if name == "feed" else {"const": {}})
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    named = chat(server, tool_choice={"type": "function", "function": {"name": "feed_all"}}, seed=seed)
    assert calls_of(named) == [("feed_all", "{}")]


def test_an_optional_tool_call_is_parsed_and_its_result_can_be_sent_back(server, monkeypatch):
    calls, content = [("feed", '{"pet": "dog"}'), ("feed_all", "{}")], "the dog "
    calls, content = (calls[:1], "") if server.form == "llama" else (calls, content)
    script(server.engine, monkeypatch, written(server, *calls, content=content))
    choice = chat(server)
    assert (calls_of(choice), choice.message.content, choice.finish_reason) == (calls, content or None, "tool_calls")
    assert calls_of(chat(server, tool_choice="none")) == []

    script(server.engine, monkeypatch, "a <big> {cat}")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "fed"}
    after = chat(server, [*HELLO, choice.message, result])
    assert (calls_of(after), after.message.content, after.finish_reason) == ([], "a <big> {cat}", "stop")


def test_a_stop_string_within_a_calls_markup_ends_the_sequence(server, monkeypatch):
    script(server.engine, monkeypatch, text := written(server, ("feed", '{"pet": "dog"}')))
    stop = "[ARGS]" if server.form == "mistral" else '"name'
    reply = server.client.chat.completions.create(model="tiny", messages=HELLO, tools=TOOLS, stop=stop)
    assert reply.usage.completion_tokens <= len(server.engine.encode(text[: text.index(stop) + len(stop)]))


def test_an_invalid_call_is_constrained_and_a_truncated_call_is_reported(server, monkeypatch):
    script(server.engine, monkeypatch, text := written(server, ("feed", '{"pet": "ant"}')))
    jsonschema.validate(json.loads(calls_of(chat(server, parallel_tool_calls=False))[0][1]), PARAMETERS)
    cut = chat(server, max_tokens=len(server.engine.encode(text[: text.index('": "ant')])))
    assert (calls_of(cut), cut.finish_reason) == ([("feed", '{"pet')], "length")


def test_with_a_response_format_a_reply_is_json_or_a_tool_call(server, monkeypatch):
    wanted = with_schema(PARAMETERS)["response_format"]
    script(server.engine, monkeypatch, '{"pet": "cat"}')
    assert chat(server, response_format=wanted).message.content == '{"pet": "cat"}'
    script(server.engine, monkeypatch, written(server, ("feed_all", "{}")))
    assert calls_of(chat(server, response_format=wanted)) == [("feed_all", "{}")]


def test_with_a_response_format_the_prompt_has_the_schema_and_prose_is_replaced_by_json(server, monkeypatch):
    script(server.engine, monkeypatch, "the cat is fed")
    prompts, choice = prompts_of(server.engine, monkeypatch), chat(server, **with_schema(PARAMETERS))
    jsonschema.validate(json.loads(choice.message.content), PARAMETERS)
    assert not calls_of(choice) and json.dumps(PARAMETERS) in prompts[0]


def test_a_json_answer_may_quote_a_call(server, monkeypatch):
    script(server.engine, monkeypatch, text := json.dumps({"name": "Tom", "says": written(server, ("feed_all", "{}"))}))
    choice = chat(server, response_format={"type": "json_object"})
    assert (choice.message.content, calls_of(choice)) == (text, [])


@pytest.mark.parametrize(
    "arguments",
    [
        '{"city": "Krak\\u00f3w", "n": 1}',
        '{"n":2,"city":"Kraków"}',
        '{\n  "n": 1e-3,\n  "\\u0063ity": "Z\\u00FCrich"\n}',
        '{"note": "\\ud83d\\ude00 a\\/b } <tool_call>", "city": "Zürich"}',
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_valid_arguments_arrive_as_they_are_written(server, monkeypatch, arguments, strict):
    properties = {"city": {"enum": ["Kraków", "Zürich"]}, "n": {"minimum": 0}, "note": {"type": "string"}}
    tools = tool({"properties": properties, "required": ["city"], "additionalProperties": False}, strict=strict)
    script(server.engine, monkeypatch, raw(server, arguments))
    for choice in "auto", "required":
        assert calls_of(chat(server, tools=tools, tool_choice=choice)) == [("feed", arguments)]


def test_a_call_may_have_any_layout_and_order(server, monkeypatch):
    texts = {
        "mistral": '[TOOL_CALLS] feed[ARGS] {"pet":"cat"}',
        "llama": '\n{"type": "function", "name":"feed","parameters":{"pet":"cat"}}',
    }
    script(
        server.engine,
        monkeypatch,
        texts.get(server.form, '<tool_call>{"arguments":{"pet":"cat"},"name":"feed"}</tool_call>'),
    )
    choice = chat(server)
    assert (calls_of(choice), choice.message.content) == ([("feed", '{"pet":"cat"}')], None)


@pytest.mark.parametrize("text", ["Write <tool_call> and then JSON.", '{"name": "Tom", "age": 7}', "<tool_call>"])
def test_text_that_only_looks_like_the_start_of_a_call_stays_text(server, monkeypatch, text):
    script(server.engine, monkeypatch, text)
    choice = chat(server)
    assert (choice.message.content, calls_of(choice), choice.finish_reason) == (text, [], "stop")


@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}, with_schema(PARAMETERS)], ids=str)
def test_text_may_come_before_between_and_after_calls(server, monkeypatch, fields):
    if server.form == "llama":
        pytest.skip("Its call is the whole reply.")
    call = written(server, ("feed_all", "{}"))
    script(server.engine, monkeypatch, f"a cat\n{call} and\n{call} then")
    choice = chat(server, **fields)
    assert (choice.message.content, calls_of(choice)) == ("a cat\n and\n then", 2 * [("feed_all", "{}")])


@pytest.mark.parametrize("text", ["no", "a long reply " * 20])
def test_a_preamble_without_the_required_call_is_rolled_back(server, monkeypatch, text):
    fields = {"tool_choice": {"type": "function", "function": {"name": "feed"}}, "temperature": 0, "logprobs": True}
    script(server.engine, monkeypatch, text)
    found = chat(server, frequency_penalty=1, **fields)
    assert (found.message.content, len(calls_of(found)), found.finish_reason) == (None, 1, "tool_calls")
    monkeypatch.setattr("relufy.engine.grammar.constraint.MAX_PREAMBLE_TOKENS", 0)
    at_once = chat(server, frequency_penalty=1, **fields)
    assert (calls_of(found), found.logprobs) == (calls_of(at_once), at_once.logprobs)


def test_a_stop_string_inside_the_arguments_leaves_the_call_whole(server, monkeypatch):
    script(server.engine, monkeypatch, raw(server, '{"q": "pizza"}'))
    choice = chat(server, tools=tool({"type": "object"}), stop=["zz"])
    assert (calls_of(choice), choice.finish_reason) == ([("feed", '{"q": "pizza"}')], "tool_calls")


def test_a_reply_truncated_anywhere_can_be_sent_back_to_the_model(server, monkeypatch):
    script(server.engine, monkeypatch, text := written(server, ("feed", '{"pet": "dog"}')))
    prompts, create = prompts_of(server.engine, monkeypatch), server.client.chat.completions.create
    for count in range(1, len(server.engine.encode(text)), 3):
        (cut,) = create(model="tiny", messages=HELLO, tools=TOOLS, max_tokens=count).choices
        results = [{"role": "tool", "tool_call_id": each.id, "content": ""} for each in cut.message.tool_calls or ()]
        create(model="tiny", messages=[*HELLO, cut.message, *results, *HELLO], tools=TOOLS, max_tokens=1)
        assert cut.finish_reason == "length"
        assert all(("pe" in arguments) == ("pe" in prompts[-1]) for _, arguments in calls_of(cut))


@pytest.mark.parametrize(
    "field",
    [
        {"type": "string", "pattern": r"^(?!\.)[a-z]+$"},
        {"type": "string", "format": "pet-name"},
        {"type": "str"},
        {"$ref": "#/$defs/gone"},
        {"not": {"type": "null"}},
        {"uniqueItems": True},
    ],
    ids=str,
)
def test_unenforceable_keywords_are_ignored_or_rejected_by_name_when_strict(server, monkeypatch, field):
    parameters = {"type": "object", "properties": {"pet": field}}
    script(server.engine, monkeypatch, raw(server, '{"pet": "cat"}'))
    assert calls_of(chat(server, tools=tool(parameters))) == [("feed", '{"pet": "cat"}')]
    with pytest.raises(openai.BadRequestError, match=r"function \\?'feed"):
        chat(server, tools=tool(parameters, strict=True))


def test_allowed_tools_narrow_the_calls_but_not_the_prompt(server, monkeypatch):
    script(server.engine, monkeypatch, written(server, ("feed", '{"pet": "dog"}')))
    prompts, subset = prompts_of(server.engine, monkeypatch), {"mode": "required", "tools": TOOLS[1:]}
    choice = chat(server, tool_choice={"type": "allowed_tools", "allowed_tools": subset}, parallel_tool_calls=False)
    assert calls_of(choice) == [("feed_all", "{}")] and prompts[0].startswith("feed feed_all")


@pytest.mark.parametrize(
    ("tag", "special", "call"),
    [
        ("<tool_call>", False, '<tool_call>\n{"name": "feed", "arguments": {"pet": "cat"}}\n</tool_call>'),
        ("<|tool_call|>", True, '<|tool_call|>[{"name": "feed", "arguments": {"pet": "cat"}}]'),
    ],
)
def test_earlier_calls_are_restored_when_the_template_omits_them(tmp_path, monkeypatch, tag, special, call):
    template = f"{{% if tools %}}Call with {tag}: {{% endif %}}{TEMPLATE}"
    with serving(chat_model(tmp_path, "", [tag], special, template)) as server:
        script(server.engine, monkeypatch, f"a cat\n{call}")
        first, added, add = chat(server), [], server.engine.add
        monkeypatch.setattr(server.engine, "add", lambda sequence: added.append(sequence) or add(sequence))
        chat(server, [*HELLO, first.message, {"role": "tool", "content": "fed"}], max_tokens=1)
        turns = f"<s>user:the cat</s><s>assistant:a cat\n{call}</s><s>tool:fed</s><s>assistant:"
        expected = f"Call with {tag}: feed feed_all {turns}"
        assert added[0].ids[: added[0].prompt_length] == server.engine.encode(expected)


def test_tools_are_rejected_if_the_template_lacks_tools_or_json_calls(checkpoint, tmp_path):
    xml = chat_model(tmp_path, f"<f={NAME}>{{% for key in c.function.arguments %}}<p={{{{ key }}}}>{{% endfor %}}")
    for model, cause in (checkpoint(), "no place for tools"), (xml, "cannot read"):
        with serving(model) as server, pytest.raises(openai.BadRequestError, match=cause):
            chat(server)
