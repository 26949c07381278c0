"""Tests the formats inferred from a chat template, and the restoring of reply parts that a template omits."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from relufy.models.tokenizer.chat_format import ChatFormat
from relufy.models.tokenizer.markup import any_of
from relufy.models.tokenizer.thinking import ThinkingTags

USER = {"role": "user", "content": "a"}
CALL = {"id": "123456789", "function": {"name": "feed", "arguments": {"pet": "café"}}}
TOOLS = [{"type": "function", "function": {"name": "feed"}}]
NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
# As in Mistral Nemo, a list of calls with ids replaces the text, and an empty reply is rejected.
LISTING = (
    "{{ tools }}{% for m in messages %}{% if m.tool_calls %}[CALLS][{% for c in m.tool_calls %}"
    f'{{"name": "{NAME}", "arguments": {ARGUMENTS}, "id": "{{{{ c.id }}}}"}}'
    "{{ '' if loop.last else ', ' }}{% endfor %}]{% else %}{{ m.content or raise_exception('empty') }}{% endif %}</s>"
    "{% endfor %}"
)


def format_of(template, *special):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    return ChatFormat(tokenizer, [1])


def text_of(chat, *messages, tools=None):
    return chat.prepare([USER, *messages], open_reply=True, tools=tools)[0]


def test_a_list_of_calls_is_inferred_from_the_template():
    form = format_of(LISTING, "[CALLS]").call_format
    assert (form.head, form.between, form.tail, form.keys, form.labels) == (
        "[CALLS][",
        ", ",
        "]",
        ("name", "arguments"),
        ("id",),
    )


def test_text_that_a_template_drops_beside_calls_goes_before_them():
    replies = [{"role": "assistant", "content": text, "tool_calls": [CALL]} for text in ("one", "", "two")]
    call = '[CALLS][{"name": "feed", "arguments": {"pet": "café"}, "id": "123456789"}]</s>'
    assert text_of(format_of(LISTING, "[CALLS]"), *replies) == f"Nonea</s>one{call}{call}two{call}"


def test_an_empty_reply_renders_with_a_template_that_rejects_one():
    assert text_of(format_of(LISTING), {"role": "assistant", "content": ""}, USER) == "Nonea</s> </s>a</s>"


def test_tools_reach_a_template_that_expects_xml_tools():
    chat = format_of("{{ xml_tools }} <tool_call> {% for m in messages %}{{ m.content }}{% endfor %}")
    assert "feed" in text_of(chat, tools=TOOLS) and chat.call_format.head == "<tool_call>\n"


@pytest.mark.parametrize(
    ("template", "added", "expected"),
    [
        ("{{ content.split('</think>')[-1] }}", [], ("<think>", "</think>")),
        ("{% set end = '</seed:think>' %}", [], ("<seed:think>", "</seed:think>")),
        ("{{ '[THINK]' + thinking }}", ["<think>"], ("[THINK]", "[/THINK]")),
        ("<thought>\n", [], ("<thought>", "</thought>")),
        ("", ["<think_on>", "</think>"], ("<think>", "</think>")),
        ("think of <tools>", ["<think_on>"], None),
    ],
)
def test_the_tags_of_thinking_come_from_the_template_or_else_the_tokenizer(template, added, expected):
    tags = ThinkingTags.find(template, added)
    assert (tags and (tags.start, tags.end)) == expected


@given(st.lists(st.text("ab|<", min_size=1, max_size=4), max_size=6), st.text("ab|<", max_size=12))
def test_any_of_matches_the_longest_token(tokens, text):
    plain = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
    assert any_of(tokens).findall(text) == re.findall(plain, text)
