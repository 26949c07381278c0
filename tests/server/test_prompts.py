"""Scoring, tokenizing and continuing a prompt."""

import json

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from serving import HELLO, TEMPLATE, ask, chat_model, prompts_of, script, serving, whole_and_streamed, with_schema

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
PROMPT = "the cat é and the dog " * 4
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tags = "<tool_call>", "</tool_call>", "<think>", "</think>"
    return chat_model(tmp_path_factory.mktemp("model"), added=tags, template="{# <think> #}" + TEMPLATE)


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as server:
        yield server


def complete(server, prompt=PROMPT, **fields):
    return server.client.completions.create(model="tiny", prompt=prompt, echo=True, logprobs=1, temperature=0, **fields)


def tokenize(server, **body):
    return ask(server.url, json.dumps(body), "/tokenize")


@pytest.mark.parametrize("new_tokens", [0, 3])
def test_echo_has_the_log_probabilities_of_transformers(server, model, new_tokens):
    ids = AutoTokenizer.from_pretrained(model).encode(PROMPT)
    with torch.no_grad():
        rows = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([ids])).logits[0, :-1]
    rows = rows.log_softmax(1)[:, : server.engine.manifest.usable_ids]
    for choice in complete(server, max_tokens=new_tokens, n=2).choices + complete(server, ids, max_tokens=0).choices:
        found = choice.logprobs
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert found.token_logprobs[1 : len(ids)] == pytest.approx(rows[range(len(rows)), ids[1:]].tolist(), abs=1e-4)
        best = [max(each.values()) for each in found.top_logprobs[1 : len(ids)]]
        assert best == pytest.approx(rows.amax(1).tolist(), abs=1e-4)


def test_offsets_point_into_the_echoed_text_and_a_stream_gives_the_same(server, monkeypatch):
    script(server.engine, monkeypatch, " the dog")
    (choice,) = complete(server, "the cat</s>a dog", max_tokens=9).choices
    found = choice.logprobs
    # lm-eval drops the last entry as the generated token, so a stop token needs one too.
    assert choice.finish_reason == "stop" and found.tokens[-1] == "</s>"
    assert all(map(choice.text.startswith, found.tokens[:-1], found.text_offset))
    chunks = [each.choices[0] for each in complete(server, "the cat</s>a dog", max_tokens=9, stream=True)]
    assert [token for each in chunks for token in each.logprobs.tokens] == found.tokens


def test_tokenize_gives_the_ids_of_transformers_even_past_the_context(server, model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    _, found = tokenize(server, prompt=PROMPT * 40, return_token_strs=True)
    assert found["tokens"] == tokenizer.encode(PROMPT * 40) and found["count"] > found["max_model_len"] == 400
    assert found["token_strs"] == tokenizer.tokenize(PROMPT * 40)
    assert tokenize(server, content="")[1]["tokens"] == []
    for opened in True, False:
        expected = tokenizer.apply_chat_template(HELLO, add_generation_prompt=opened)["input_ids"]
        assert tokenize(server, messages=HELLO, add_generation_prompt=opened)[1]["tokens"] == expected
    for body in {}, {"prompt": "a", "messages": HELLO}, {"prompt": "a " * 400_000}:
        status, found = tokenize(server, **body)
        assert (status, found["error"]["param"]) == (400, "prompt")


@pytest.mark.parametrize(("fields", "prefix"), [(CONTINUE, False), ({}, True)])
def test_a_final_message_is_continued_from_the_prompt_of_transformers(server, model, monkeypatch, fields, prefix):
    messages = [*HELLO, {"role": "assistant", "content": "a big", "prefix": prefix}]
    script(server.engine, monkeypatch, " dog")
    prompts = prompts_of(server.engine, monkeypatch)
    assert whole_and_streamed(server, messages, extra_body=fields).message.content == " dog"
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert prompts[0] == tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True)


@pytest.mark.parametrize("begun", [{"reasoning_content": "a big"}, {"content": "<think>\na big"}])
def test_thinking_is_continued_as_thinking(server, monkeypatch, begun):
    script(server.engine, monkeypatch, " cat\n</think>\n\nthe dog")
    prompts = prompts_of(server.engine, monkeypatch)
    message = whole_and_streamed(server, [*HELLO, {"role": "assistant"} | begun], extra_body=CONTINUE).message
    assert (message.reasoning_content, message.content) == (" cat", "the dog")
    assert prompts[0].endswith("assistant:<think>\na big")


def test_what_cannot_be_continued_is_refused(server):
    with pytest.raises(openai.BadRequestError, match="final assistant message"):
        whole_and_streamed(server, extra_body=CONTINUE)
    with pytest.raises(openai.BadRequestError, match="'response_format' cannot constrain"):
        whole_and_streamed(
            server, [*HELLO, {"role": "assistant", "content": "{"}], extra_body=CONTINUE, **with_schema({})
        )
