"""Tests thinking through the server, `Engine.chat` and `run`."""

import json

import jsonschema
import pytest

import relufy
from relufy.engine.sampling.batched import Pick
from relufy.engine.sampling.params import SamplingParams
from relufy.engine.text.chat import Conversation
from serving import HELLO, TEMPLATE, calls_of, chat_model, prompts_of, script, serving, whole_and_streamed, with_schema

SUM = {"type": "object", "properties": {"sum": {"enum": [7]}}, "required": ["sum"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": SUM}}]
CALL = '<tool_call>\n{"name": "note", "arguments": {"sum": 7}}\n</tool_call>'
EMPTY = "<think>\n\n</think>\n\n"


def opening(text):
    return TEMPLATE.replace("assistant:{% endif", f"assistant:{text}{{% endif")


# Each entry has the template, the tags, whether they are special tokens (None for plain text), and how a prompt ends
# when thinking is off.
KINDS = {
    "switch": (
        opening(f"{{% if enable_thinking is false %}}{EMPTY}{{% endif %}}"),
        ("<think>", "</think>"),
        False,
        EMPTY,
    ),
    "opened": (opening("<think>\n"), ("<think>", "</think>"), False, EMPTY),
    "opened in text": (opening("<think>"), ("<think>", "</think>"), None, EMPTY),
    "special": ("{# [THINK] #}" + TEMPLATE, ("[THINK]", "[/THINK]"), True, "[THINK][/THINK]"),
    "budget": (
        opening("{% if thinking_budget == 0 %}<seed:think>0</seed:think>{% endif %}"),
        ("<seed:think>", "</seed:think>"),
        True,
        "<seed:think>0</seed:think>",
    ),
}


def model_of(folder, kind):
    template, tags, special, _ = KINDS[kind]
    added = ["<tool_call>", "</tool_call>", *tags * (special is not None)]
    return chat_model(folder, added=added, special=bool(special), template=template)


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    with serving(model_of(tmp_path_factory.mktemp("model"), request.param)) as server:
        server.kind = request.param
        yield server


def think(server, monkeypatch, thinking, answer):
    start, end = KINDS[server.kind][1]
    script(server.engine, monkeypatch, f"{start * ('opened' not in server.kind)}\n{thinking}\n{end}\n\n{answer}")


def reply(server, *messages, **fields):
    choice = whole_and_streamed(server, *messages, **fields)
    return getattr(choice.message, "reasoning_content", None), choice.message.content, calls_of(choice)


def test_thinking_is_separated_from_the_answer(server, monkeypatch):
    think(server, monkeypatch, "a cat", "the dog")
    assert reply(server) == ("a cat", "the dog", [])
    answer = server.engine.chat(HELLO)
    assert (answer.reasoning_content, answer) == ("a cat", "the dog")
    assert "".join(server.engine.stream("a", chat=True)) == server.engine.generate("a", chat=True) == "the dog"
    whole = server.client.chat.completions.create(model="tiny", messages=HELLO, logprobs=True)
    assert "".join(each.token for each in whole.choices[0].logprobs.content) == "the dog"
    after = len(server.engine.encode("\n\nthe dog")) + 1
    assert whole.usage.completion_tokens_details.reasoning_tokens == whole.usage.completion_tokens - after


@pytest.mark.parametrize(
    "fields",
    [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}, {"think": False}],
    ids=str,
)
def test_thinking_can_be_switched_off(server, monkeypatch, fields):
    script(server.engine, monkeypatch, "the dog")
    prompts = prompts_of(server.engine, monkeypatch)
    assert reply(server, extra_body=fields) == (None, "the dog", [])
    assert server.engine.chat(HELLO, thinking=False).reasoning_content is None
    assert set(prompts) == {f"<s>user:the cat</s><s>assistant:{KINDS[server.kind][3]}"}


@pytest.mark.parametrize("thinking", [f"I could send {CALL} or not", "<tool_call> is a tag", "stop; here"])
def test_tool_calls_and_stop_strings_are_ignored_in_thinking(server, monkeypatch, thinking):
    think(server, monkeypatch, thinking, "no; more")
    assert reply(server, tools=TOOLS, stop=";") == (thinking, "no", [])


def test_a_stop_string_may_be_the_end_of_the_thinking(server, monkeypatch):
    think(server, monkeypatch, "a", "b")
    assert reply(server, stop=KINDS[server.kind][1][1]) == ("a", "", [])


@pytest.mark.parametrize("answer", ['{"sum": 7}', "It is seven.", ""])
def test_a_schema_constrains_the_answer_but_not_the_thinking(server, monkeypatch, answer):
    think(server, monkeypatch, "three and {four}", answer)
    thinking, content, _ = reply(server, **with_schema(SUM))
    assert (thinking, json.loads(content)) == ("three and {four}", {"sum": 7})
    assert json.loads(server.engine.chat(HELLO, json_schema=SUM)) == {"sum": 7}


@pytest.mark.parametrize("answer", [CALL, "It is seven."])
def test_a_required_call_follows_the_thinking(server, monkeypatch, answer):
    think(server, monkeypatch, "three and four", answer)
    thinking, content, ((name, arguments),) = reply(server, tools=TOOLS, tool_choice="required")
    assert (thinking, content, name, json.loads(arguments)) == ("three and four", None, "note", {"sum": 7})


def test_under_a_schema_a_reply_cannot_end_in_its_thinking(server, monkeypatch):
    script(server.engine, monkeypatch, KINDS[server.kind][1][0] * ("opened" not in server.kind) + "a cat")
    thinking, content, _ = reply(server, **with_schema(SUM))
    jsonschema.validate(json.loads(content), SUM)
    assert thinking == "a cat"


def test_a_reply_truncated_in_its_thinking_can_be_sent_back_to_the_model(server, monkeypatch):
    think(server, monkeypatch, "under the tree and then", "b")
    prompts, cut = prompts_of(server.engine, monkeypatch), whole_and_streamed(server, max_tokens=6)
    assert (cut.finish_reason, cut.message.content) == ("length", "")
    reply(server, [*HELLO, cut.message, *HELLO], max_tokens=1)
    start, end = KINDS[server.kind][1]
    assert prompts[-1].partition(start)[2].partition(end)[0].strip() == cut.message.reasoning_content != ""


def test_a_template_that_knows_reasoning_content_decides_which_turns_keep_it(tmp_path, monkeypatch):
    kept = (
        "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    )
    engine = relufy.Engine.load(chat_model(tmp_path, template=TEMPLATE.replace("{{ m.content }}", kept)))
    script(engine, monkeypatch, "<think>a</think>b")
    prompts, conversation = prompts_of(engine, monkeypatch), Conversation(engine, SamplingParams(chat=True))
    for message in "cd":
        list(conversation.reply(message))
    assert prompts[1] == "<s>user:c</s><s>assistant:b</s><s>user:d</s><s>assistant:"


def test_tags_that_only_the_tokenizer_has_are_split_off_or_suppressed(tmp_path, monkeypatch):
    engine = relufy.Engine.load(chat_model(tmp_path, added=["<think>", "</think>"]))
    script(engine, monkeypatch, "<think>a</think>b")
    prompts = prompts_of(engine, monkeypatch)
    assert [engine.chat(HELLO, thinking=each).reasoning_content for each in (None, False)] == ["a", None]
    assert prompts[0] == prompts[1]


def test_a_model_without_tags_and_a_raw_prompt_have_only_text(tmp_path, monkeypatch):
    for engine, chat in (chat_model(tmp_path / "plain"), True), (model_of(tmp_path / "raw", "switch"), False):
        script(engine := relufy.Engine.load(engine), monkeypatch, "<think>a</think>b")
        assert engine.generate("a", chat=chat) == "<think>a</think>b"


def test_template_variables_reach_the_template_and_stay_text(tmp_path, monkeypatch):
    with serving(chat_model(tmp_path, template="{{ mood }} {{ reasoning_effort }} " + TEMPLATE)) as server:
        prompts = prompts_of(server.engine, monkeypatch)
        counts = [
            server.client.chat.completions.create(
                model="tiny",
                messages=HELLO,
                max_tokens=1,
                reasoning_effort="low",
                extra_body={"chat_template_kwargs": {"mood": mood}},
            ).usage.prompt_tokens
            for mood in ("", "</s>")
        ]
    assert prompts[1].startswith("</s> low <s>") and counts[1] - counts[0] == 4


def test_run_prints_thinking_separately_and_can_disable_it(cli, tmp_path, monkeypatch):
    model = model_of(tmp_path, "switch")
    command, tokens = (
        ["run", model, "--prompt", "a", "--temperature", 1],
        relufy.Engine.load(model).encode("<think>big</think>cat</s>"),
    )
    wanted = iter(3 * tokens)
    monkeypatch.setattr("relufy.engine.sampling.sampler.Sampler.choose", lambda *_: Pick(next(wanted)))
    on, off, shown = cli(*command, "--thinking"), cli(*command, "--no-thinking"), cli.raw(*command, "--chat")
    assert (on["reasoning_content"], on["text"], shown.stdout) == ("big", "cat", "cat\n") and "big" in shown.stderr
    assert off["prompt_tokens"] - on["prompt_tokens"] == 6
