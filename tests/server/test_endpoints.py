"""Tests every server feature through the openai client."""

import json
from dataclasses import replace
from functools import partial

import jsonschema
import openai
import pydantic
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import relufy
import tiny
from relufy.formats.manifest import Manifest
from serving import HELLO, ask, chat_model, script, serving, with_schema

# The client warns about /v1/completions itself, and about sending its own parsed message back.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer")
WORDS = {str(token): 50 for token in tiny.make_tokenizer().encode(" " + " ".join(tiny.WORDS[:9]))}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as server:
        yield server


def chat(server, messages=HELLO, **fields):
    fields = {"model": "tiny", "max_tokens": 20, "temperature": 0} | fields
    return server.client.chat.completions.create(messages=messages, **fields)


def text_of(server, *messages, **fields):
    return chat(server, *messages, **fields).choices[0].message.content


def test_health_and_the_list_of_models(server):
    assert ask(server.url, None, "/health") == (200, {"status": "ok"})
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]


def test_a_reply_and_its_logprobs_match_transformers(server, model):
    tokenizer, messages = AutoTokenizer.from_pretrained(model), [{"role": "system", "content": "a dog"}, *HELLO]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    reply, original = chat(server, messages, logprobs=True, top_logprobs=3), AutoModelForCausalLM.from_pretrained(model)
    (choice,), start = reply.choices, len(ids)
    for entry in choice.logprobs.content:
        best = tiny.logits_of(original, ids)[-1, : len(tokenizer)].log_softmax(0).topk(3)
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(best.values.tolist(), abs=1e-3)
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
        ids.append(best.indices[0].item())
    assert (choice.message.content, choice.finish_reason) == (tokenizer.decode(ids[start:]), "length")
    assert (
        bytes(byte for each in choice.logprobs.content for byte in each.bytes).decode(errors="replace")
        == choice.message.content
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        start,
        20,
        start + 20,
    )
    type(reply).model_validate(reply.to_dict())


def test_a_stream_matches_the_full_response_and_ends_with_usage(server):
    fields = {"n": 3, "temperature": 1, "seed": 7, "logprobs": True, "stop": ["cat s"], "logit_bias": WORDS}
    whole = chat(server, **fields)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **fields)
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [entry for each in own if each.logprobs for entry in each.logprobs.content] == choice.logprobs.content
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert own[0].delta.role == "assistant" and len(own) > 3
    assert len({each.message.content for each in whole.choices}) == 3
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert all(
        chunk.usage is None and chunk.id == last.id and type(chunk).model_validate(chunk.to_dict()) for chunk in chunks
    )


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"top_p": 0.5},
        {"top_k": 3},
        {"min_p": 0.3},
        {"presence_penalty": -2},
        {"frequency_penalty": -1},
        {"repetition_penalty": 0.2},
        {"logit_bias": {9: 5}},
    ],
    ids=str,
)
def test_sampling_matches_the_engine(server, model, options):
    expected = relufy.Engine.load(model).chat(HELLO, 20, **{"temperature": 1, "seed": 5} | options)
    assert (
        text_of(server, temperature=1, seed=5, extra_body=options) == expected != text_of(server, temperature=1, seed=5)
    )


def test_stops_and_limits(server):
    whole = text_of(server, logit_bias=WORDS)
    stop = whole[15:21]
    (cut,) = chat(server, logit_bias=WORDS, stop=stop, logprobs=True).choices
    assert (cut.message.content, cut.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert (
        stop not in (spelled := "".join(each.token for each in cut.logprobs.content)) and cut.message.content in spelled
    )
    (ended,) = chat(server, logit_bias={"1": 100}).choices
    assert (ended.message.content, ended.finish_reason) == ("", "stop")
    assert chat(server, max_tokens=None, max_completion_tokens=3).usage.completion_tokens == 3
    assert chat(server, max_tokens=None, logit_bias=WORDS).usage.total_tokens == 401
    assert text_of(server, temperature=2, top_p=0) == text_of(server)


def test_content_parts_become_text_and_the_developer_role_becomes_system(server):
    parts = [{"type": "text", "text": text} for text in ("the", "cat")]
    found = text_of(server, [{"role": "developer", "content": "a"}, {"role": "user", "content": parts}])
    assert found == text_of(server, [{"role": "system", "content": "a"}, {"role": "user", "content": "the\ncat"}])


@pytest.mark.parametrize("typed", ["</s>", "<s>", "<tool_call>"])
def test_a_special_token_in_a_message_stays_text(server, typed):
    counts = [chat(server, [{"role": "user", "content": each}]).usage.prompt_tokens for each in ("", typed)]
    assert counts[1] - counts[0] > 2


def test_json_fits_its_schema(server):
    class Pet(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=5)
        tame: bool

    for seed in range(4):
        parsed = server.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Pet, seed=seed)
        jsonschema.validate(json.loads(parsed.choices[0].message.content), Pet.model_json_schema())
    assert text_of(server, [*HELLO, parsed.choices[0].message, *HELLO])  # The client's own message can be sent back.
    closing = {str(tiny.make_tokenizer().encode("}")[0]): 100}
    assert text_of(server, response_format={"type": "json_object"}, logit_bias=closing) == "{}"


def test_completions_take_every_form_of_prompt(server, model):
    def complete(prompt, **fields):
        return server.client.completions.create(model="tiny", prompt=prompt, temperature=0, logit_bias=WORDS, **fields)

    engine, bias = relufy.Engine.load(model), {int(token): value for token, value in WORDS.items()}
    first, second = engine.generate_batch(["a cat", "the"], 16, logit_bias=bias)
    ids = engine.encode("a cat")
    assert all(complete(each).choices[0].text == first for each in ("a cat", ["a cat"], ids, [ids]))
    both = complete(["a cat", "the"], n=2, echo=True)
    assert [each.text for each in both.choices] == 2 * [f"a cat{first}"] + 2 * [f"the{second}"]
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (len(ids) + len(engine.encode("the")), 64)
    assert "".join(chunk.choices[0].text for chunk in complete(ids, stream=True, echo=True)) == f"a cat{first}"
    assert [each.choices[0].finish_reason for each in complete("a", max_tokens=0, stream=True)] == ["length"]
    scored = complete("a cat", logprobs=2).choices[0].logprobs
    assert [
        first[at : at + len(token)] for at, token in zip(scored.text_offset, scored.tokens, strict=True)
    ] == scored.tokens
    assert [top[token] for top, token in zip(scored.top_logprobs, scored.tokens, strict=True)] == scored.token_logprobs


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {"temperature": 1}),
        ({"do_sample": False}, {}),
        ({"temperature": 0.5, "top_k": 4, "max_new_tokens": 9}, None),
    ],
)
def test_an_exports_generation_config_gives_the_defaults(cli, tmp_path, config, options):
    cli("export", chat_model(tmp_path / "model", **config), "--out", out := tmp_path / "out")
    with serving(out) as server:
        found = server.client.chat.completions.create(model="tiny", messages=HELLO, seed=2).choices[0].message.content
    assert found == relufy.Engine.load(out).chat(HELLO, seed=2, **config if options is None else options)


def test_the_next_turn_uses_the_prefix_cache_and_matches_a_cold_server(cli, model, text_file, tmp_path, monkeypatch):
    """With dense prefill, a decoded reply has different keys and values than the same tokens would have in a prompt."""
    cli(
        "convert",
        model,
        "--out",
        tmp_path / "zeros",
        "--activation",
        "threshold",
        "--sparsity",
        0.4,
        "--data",
        text_file,
        "--tokens",
        2000,
    )
    cli("export", tmp_path / "zeros", "--out", tmp_path / "out")
    read = Manifest.read
    monkeypatch.setattr(Manifest, "read", lambda path: replace(read(path), dense_prompt=True))
    with serving(tmp_path / "out") as server:
        # A reply made of whole words is tokenized the same way when it is sent back.
        pieces = {token: tiny.make_tokenizer().decode(int(token)) for token in WORDS}
        whole = {token: 50 for token, piece in pieces.items() if piece[0] == " " and piece[1:] in tiny.WORDS}
        first = chat(server, max_tokens=70, logit_bias=whole)
        for index in range(3):  # Interleave other conversations, with more tokens than the KV cache initially holds.
            chat(server, [{"role": "user", "content": str(index) * 200}])
        messages = [*HELLO, first.choices[0].message, {"role": "user", "content": "and then"}]
        warm = chat(server, messages, logprobs=True)
        server.engine.reset_prefix_cache()
        cold = chat(server, messages, logprobs=True)
    assert warm.usage.prompt_tokens_details.cached_tokens == (first.usage.total_tokens - 1) // 16 * 16
    assert cold.usage.prompt_tokens_details.cached_tokens == 0 and warm.choices == cold.choices


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]},
            "messages[0].content[0].type",
        ),
        ({"messages": [{"role": "user", "content": "#" * 400}]}, "messages"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": 3}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 129}, "n"),
        ({"stop": [""]}, "stop[0]"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"292": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"grammar": "root ::= 'a'"}, "grammar"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"temprature": 0}, "temprature"),
        ({"stop_token_ids": [400]}, "stop_token_ids"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs"),
        ({"messages": [{"role": "assistant", "content": "a", "prefix": True}]}, "messages[0].prefix"),
        ({"audio": {"voice": "ash"}}, "audio"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (with_schema(nested(70)), "response_format"),
        (with_schema({"type": "array", "uniqueItems": True}), "response_format"),
        (with_schema({"enum": list(range(10**5))}), "response_format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_chat_fields_are_rejected_by_name(server, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(server, extra_body=fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    assert param in refusal.value.body["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"suffix": "a"},
        {"best_of": 2},
        {"prompt": [331]},
        {"prompt": [{}]},
        {"prompt": ""},
    ],
    ids=str,
)
def test_unsupported_completion_fields_are_rejected_by_name(server, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.completions.create(**{"model": "tiny", "prompt": "a"} | fields)
    assert refusal.value.param == next(iter(fields))


def test_other_errors_have_their_statuses_and_codes(server):
    with pytest.raises(openai.NotFoundError, check=lambda error: error.code == "model_not_found"):
        chat(server, model="other")
    with pytest.raises(openai.BadRequestError, check=lambda error: error.code == "context_length_exceeded"):
        chat(server, 500 * HELLO)
    with pytest.raises(openai.NotFoundError, match="This server answers"):
        server.client.embeddings.create(model="tiny", input="a")
    assert text_of(server, audio=None, stop=None, user="a", store=False) == text_of(server)


@pytest.mark.parametrize(
    "fields",
    [
        {"model": None, "store": True, "verbosity": "low", "prompt_cache_retention": "24h", "service_tier": "flex"},
        {"cache_prompt": True, "keep_alive": "5m", "num_ctx": 4096, "options": {"num_gpu": 1}, "trace_id": [1]},
        {"prediction": {"type": "content", "content": "a"}, "stream_options": {"include_usage": True}},
        {"typical_p": 1.0, "mirostat": 0, "grammar": "", "functions": [], "skip_special_tokens": True},
        {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}, "metadata": {"a": 1}},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "the cat", "cache_control": {}}]}]},
        {"messages": [HELLO[0] | {"id": "1", "refusal": None, "provider_specific_fields": {"a": 1}}]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_cannot_change_the_reply_is_accepted(server, fields):
    assert text_of(server, extra_body=fields) == text_of(server)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 0.2}, {"repetition_penalty": 0.2}),
        ({"options": {"repeat_penalty": 0.2}}, {"repetition_penalty": 0.2}),
        ({"max_tokens": None, "n_predict": 3}, {"max_tokens": 3}),
        ({"max_tokens": 3.0, "stop": ""}, {"max_tokens": 3}),
        ({"repeat_penalty": 0.2, "repeat_last_n": 400}, {"repetition_penalty": 0.2}),
        ({"max_tokens": -1}, {"max_tokens": 999}),
        ({"guided_json": {"const": 7}}, with_schema({"const": 7})),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, with_schema({"const": 7})),
    ],
    ids=str,
)
def test_field_aliases_of_other_servers_are_honored(server, theirs, ours):
    assert text_of(server, extra_body=theirs) == text_of(server, extra_body=ours) != text_of(server)


def test_a_repetition_penalty_may_count_only_the_latest_tokens(server):
    """A penalty far below 1 makes the model repeat any token inside the penalty window."""
    complete = partial(server.client.completions.create, model="tiny", prompt="a cat#", temperature=0, max_tokens=3)
    found = [
        complete(extra_body={"repeat_penalty": 0.001, "repeat_last_n": each}).choices[0].text for each in (0, 1, -1)
    ]
    assert found[0] == complete().choices[0].text != found[2] and found[1] != found[2]


def test_stop_token_ids_and_min_tokens(server, monkeypatch):
    script(server.engine, monkeypatch, "a;b;c")
    stop_token = {"stop_token_ids": server.engine.encode(";")}
    (ended,) = chat(server, extra_body=stop_token).choices
    assert (ended.message.content, ended.finish_reason) == ("a", "stop")
    assert text_of(server, stop=";", extra_body={"min_tokens": 3}) == "a;b"
    assert chat(server, extra_body=stop_token | {"min_tokens": 9}).usage.completion_tokens == 10


@pytest.mark.parametrize(("stop", "expected"), [("<s>", "a cat"), ("t<s>d", "a ca"), ("td", "a ca"), ("s", "a catdog")])
def test_a_stop_string_can_match_special_tokens(server, monkeypatch, stop, expected):
    script(server.engine, monkeypatch, "a cat<s>dog")
    raw = server.client.completions.create(model="tiny", prompt="a", stop=stop).choices[0].text
    assert text_of(server, stop=stop) == raw == expected


@pytest.mark.parametrize("stops", [";", ["never", ";"]])
def test_the_generation_configs_stop_strings_apply(cli, tmp_path, monkeypatch, stops):
    cli("export", model := chat_model(tmp_path / "model", stop_strings=stops), "--out", tmp_path / "out")
    for engine in map(relufy.Engine.load, (model, tmp_path / "out")):
        script(engine, monkeypatch, "a cat;b")
        assert engine.chat(HELLO) == engine.generate("a", stop="b") == "a cat"
        assert engine.generate("a", stop="t") == "a ca"
