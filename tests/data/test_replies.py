"""The loss mask for `loss_on=assistant`. Each template marks its replies for transformers, and relufy ignores that."""

import pytest

import tiny
from relufy.data.documents import Chat
from relufy.data.readers import Piece
from relufy.data.stream import Encoder

BODY = "{{ m.content }}{% for call in m.tool_calls or [] %}CALL {{ call.function.name }}{% endfor %}"
LAST_USER = "{% set last = namespace(at=0) %}{% for m in messages %}{% if m.role == 'user' %}"
LAST_USER += "{% set last.at = loop.index %}{% endif %}{% endfor %}"


def with_headers(reply, header="<s>", end="</s>"):
    return (
        f"{{% for m in messages %}}{header}{{{{ m.role }}}}:{{% if m.role == 'assistant' %}}"
        f"{{% generation %}}{reply}{end}{{% endgeneration %}}{{% else %}}{{{{ m.content }}}}{end}{{% endif %}}"
        f"{'|' * bool(header)}{{% endfor %}}{{% if add_generation_prompt %}}{header}assistant:{{% endif %}}"
    )


TEMPLATES = {
    "turns": with_headers(BODY),
    "no special tokens": with_headers(BODY, header="", end="|"),
    "earlier thinking dropped": LAST_USER
    + with_headers("{% if loop.index > last.at %}[{{ m.reasoning_content }}]{% endif %}" + BODY),
    "system prompt in the last turn": LAST_USER
    + "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}{% generation %}"
    + BODY
    + "</s>{% endgeneration %}{% else %}[{% if m is sameas messages[last.at - 1] and messages[0].role == 'system' %}"
    + "{{ messages[0].content }}{% endif %}{{ m.content }}]{% endif %}{% endfor %}",
}
CALL = {"type": "function", "function": {"name": "look", "arguments": {}}}
CHATS = {
    "one turn": [("user", "the cat"), ("assistant", "sat")],
    "repeated words": [("system", "big"), ("user", "A cat"), ("assistant", "A cat"), ("user", "A"), ("assistant", "A")],
    "a header in a message": [("user", "assistant:dog"), ("assistant", "user:ran"), ("user", "and then")],
    "a tool call": [
        ("system", "big"),
        ("user", "the cat"),
        ("assistant", "", {"tool_calls": [CALL], "reasoning_content": "hm"}),
        ("tool", "on a mat"),
        ("assistant", "slept"),
        ("user", "and"),
        ("assistant", "ran", {"reasoning_content": "then"}),
    ],
}


def marked_ids(template, turns, bos=False):
    tokenizer = tiny.make_tokenizer(bos)
    tokenizer.chat_template = TEMPLATES[template]
    messages = [{"role": role, "content": content, **dict(*more)} for role, content, *more in turns]
    marked, plain = (
        list(Encoder(tokenizer, tiny.VOCAB, marks).ids(Piece(Chat(messages), True), True)) for marks in (True, False)
    )
    assert [max(token, ~token) for token in marked] == plain
    return tokenizer, messages, marked


@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_the_mask_is_that_of_transformers(template, chat):
    tokenizer, messages, marked = marked_ids(template, CHATS[chat])
    mask = tokenizer.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
    ends_reply = template == "no special tokens" and messages[-1]["role"] == "assistant"
    assert [token >= 0 for token in marked] == [*map(bool, mask["assistant_masks"]), ends_reply]


def test_special_tokens_in_messages_neither_start_nor_end_a_reply():
    turns = [("assistant", "big"), ("user", "</s>|<s>assistant:cat"), ("assistant", "a</s>dog")]
    tokenizer, _, marked = marked_ids("turns", turns, bos=True)
    assert tokenizer.decode([token for token in marked if token >= 0]) == "big</s>a</s>dog</s>"
