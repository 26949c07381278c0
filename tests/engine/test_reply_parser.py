from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relufy.engine.text.reply_parser import CallCollector, Part, ReplyFormat, ReplyParser
from relufy.models.tokenizer.call_format import GRANITE, HERMES, CallFormat
from relufy.models.tokenizer.thinking import ThinkingTags

TAGS = ThinkingTags("<think>", "</think>", ("<response>", "</response>"))
CALL = '{"name": "f", "arguments": {"a": "}\\""}}'
NAMED = CallFormat("<calls><call>", "</call>\n<call>", "</call></calls>", None, "<id>call00000\n```json\n")
PIECES = ["<think>", "</think>", "<response>", "</response>", "<tool_call>", "</tool_call>", CALL, "\n", " ", "<", "a"]


def parsed(pieces, form):
    parser = ReplyParser(form)
    segments = [*(each for piece in pieces for each in parser.push(piece)), *parser.flush()]
    return [(part, "".join(each.text for each in alike)) for part, alike in groupby(segments, lambda each: each.part)]


@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join), st.booleans())
def test_every_character_is_in_one_segment_for_any_chunking(text, opened):
    form = ReplyFormat(TAGS, opened, HERMES, ["f"])
    assert parsed(text, form) == parsed([text], form)
    assert "".join(each for _, each in parsed(text, form)) == text


@pytest.mark.parametrize(
    ("text", "thinking", "answer"),
    [
        ("\n<think>\na\n\nb\n</think>\n\nc\n", "a\n\nb", "c\n"),
        ("<think>a</think>\n<response>\nb\n</response>", "a", "b"),
        ("<think>a </thi", "a </thi", ""),
        (" a <think>b</think>", "", " a <think>b</think>"),
        ("<thi", "", "<thi"),
    ],
)
def test_thinking_is_only_at_the_start(text, thinking, answer):
    segments = parsed(text, ReplyFormat(TAGS))
    assert ["".join(each for own, each in segments if own is part) for part in (Part.THINKING, Part.TEXT)] == [
        thinking,
        answer,
    ]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, f'<tool_call>{CALL}</tool_call>\n<tool_call>\n{{"name": "f\\u0067"}}\n</tool_call>\n'),
        (GRANITE, f'<|tool_call|> [{CALL},{{"arguments": {{}}, "name": "fg"}}]'),
        (NAMED, '<calls><call>f<id>abcde1234```json {"a": "}\\""}</call><call>fg<id>abcde1235```json{}</call></calls>'),
    ],
    ids=["blocks", "list", "named"],
)
def test_calls_are_collected_and_leave_no_text(form, text):
    parser, collector = ReplyParser(form := ReplyFormat(calls=form, functions=["f", "fg"])), CallCollector(form)
    for segment in [*parser.push(text), *parser.flush()]:
        assert segment.part is not Part.TEXT
        collector.add(segment)
    assert collector.calls == [("f", '{"a": "}\\""}'), ("fg", "{}")] and not collector.unfinished(ended=True)
