import gc
import json
import shutil
import weakref
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models, processors
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import relufy
import tiny
from relufy.engine.text.prompts import encode_chat, encode_prompt, encode_within, one_turn
from relufy.models.tokenizer.chat_template import ChatTemplate

TOKENIZER = tiny.make_tokenizer()


@pytest.fixture(scope="module")
def engine(checkpoint):
    return relufy.Engine.load(checkpoint("llama", 1))


def test_greedy_generation_is_that_of_transformers(checkpoint, engine):
    prompt, padding = "the cat sat on the mat and then slept under a tree", list(range(len(TOKENIZER), tiny.VOCAB))
    ids = TOKENIZER.encode(prompt)
    model = AutoModelForCausalLM.from_pretrained(checkpoint("llama", 1))
    expected = model.generate(torch.tensor([ids]), max_new_tokens=30, suppress_tokens=padding)[0, len(ids) :].tolist()
    assert engine.generate(ids, max_new_tokens=30) == expected
    text = TOKENIZER.decode(expected, skip_special_tokens=True)
    assert engine.generate(prompt, max_new_tokens=30) == "".join(engine.stream(prompt, max_new_tokens=30)) == text


def test_any_stop_id_ends_the_sequence(checkpoint, engine, tmp_path):
    free = engine.generate([5, 6], 8, temperature=2, seed=0)
    folder = shutil.copytree(checkpoint("llama", 1), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, free[3]]}))
    stopping = relufy.Engine.load(folder)
    assert stopping.generate([5, 6], 8, temperature=2, seed=0) == free[:4]
    assert stopping.generate([5, 6], 8, temperature=2, seed=0, ignore_eos=True) == free


def test_no_id_outside_the_tokenizer_is_sampled(engine):
    assert max(engine.generate([5], 90, temperature=100, seed=0, ignore_eos=True)) < len(TOKENIZER)


def test_generation_ends_with_a_warning_when_the_context_is_full(cli, checkpoint):
    shown = cli.raw("run", checkpoint(), "--prompt", "###", "--max-context", 8, "--ignore-eos", "--json")
    assert len(json.loads(shown.stdout)["token_ids"]) == 6 and "context of 8 is full" in shown.stderr


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([], "empty"),
        ([331], "331 is outside"),
        ([-1], "-1 is outside"),
        (b"text", "flat list of token ids"),
        ([[5, 6]], "flat list"),
        ([5.0], "flat list"),
        (None, "flat list"),
        ([5] * 97, "97 tokens, past the context of 96"),
    ],
)
def test_bad_ids_never_reach_a_kernel(engine, prompt, cause):
    for call in (engine.logits, engine.stream):
        with pytest.raises(relufy.UserError, match=cause):
            call(prompt)


def test_ids_need_no_tokenizer(cli, tmp_path):
    cli("export", tiny.make_model(tmp_path / "in", tokenizer=False), "--out", tmp_path / "out")
    engine = relufy.Engine.load(tmp_path / "out")
    assert len(engine.generate([5, 6], 4, ignore_eos=True)) == 4
    with pytest.raises(relufy.UserError, match="no tokenizer"):
        engine.generate("a cat")


@pytest.mark.parametrize(("prompt", "chat"), [("a cat", False), ("<s>a cat", False), ("a cat", True)])
def test_a_prompt_gets_exactly_one_bos(prompt, chat):
    tokenizer = tiny.make_tokenizer(bos=True)
    ids = encode_chat(ChatTemplate(tokenizer), one_turn(prompt), 96) if chat else encode_prompt(tokenizer, prompt, 96)
    assert TOKENIZER.decode(ids) == ("<s>user: a cat\nassistant:" if chat else "<s>a cat")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([5], {"chat": True}, "chat=True takes"),
        ("a\ud83d", {}, "Character 2"),
        ("a\ud83d", {"chat": True}, "Character 2"),
        ("a", {"seed": 2**64}, "seed is"),
        ("a", {"max_new_tokens": 2.5}, "max_new_tokens is 2.5"),
        ("a", {"min_p": 2}, "min-p is 2"),
        ("a", {"presence_penalty": 3}, "presence penalty"),
        ("a", {"logit_bias": [1]}, "logit_bias is"),
        ("a", {"logit_bias": {1: float("nan")}}, "value of logit_bias"),
        ("a", {"stop": ["a", ""]}, "stop is"),
        ("a", {"stop": 5}, "stop is"),
        ("a", {"speculate": True}, "speculate is"),
        ("a", {"speculate": "./gone"}, "gone"),
        ("a", {"json_schema": "{}"}, "Give an object"),
        ("a", {"json_schema": {"type": "text"}}, "cannot be enforced"),
        ("a", {"top_k": 1.5}, "top-k"),
        ("a", {"temperature": "1"}, "temperature"),
        ("a", {"repetition_penalty": 0}, "repetition penalty"),
    ],
    ids=ascii,
)
def test_bad_options_are_named(engine, prompt, options, cause):
    with pytest.raises(relufy.UserError, match=cause):
        engine.generate(prompt, **options)


@pytest.mark.parametrize("option", ["threads", "max_context", "lazy"])
@pytest.mark.parametrize("value", [-1, 1.5])
def test_bad_options_of_loading_are_named(checkpoint, option, value):
    with pytest.raises(relufy.UserError, match=f"{option.replace('_', '-')} is {value}"):
        relufy.Engine.load(checkpoint(), **{option: value})


@pytest.mark.parametrize("template", ["$A </s>", "</s> <s> $A", "</s> $A"])
def test_a_raw_prompt_gets_what_the_tokenizer_adds(template):
    tokenizer, specials = tiny.make_tokenizer(), [("<s>", 0), ("</s>", 1)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=specials)
    assert encode_prompt(tokenizer, "a</s>cat", 96) == tokenizer("a</s>cat").input_ids


@pytest.mark.parametrize(
    "settings",
    [
        lambda plain: {"repetition_penalty": 3.0},
        lambda plain: {"no_repeat_ngram_size": 1},
        lambda plain: {"bad_words_ids": [plain[1:3]], "begin_suppress_tokens": [7]},
        lambda plain: {"sequence_bias": [[[plain[0]], -50.0]], "forced_eos_token_id": 1},
        lambda plain: {"eos_token_id": plain[2], "min_new_tokens": 9},
        lambda plain: {"suppress_tokens": plain[:4]},
    ],
)
def test_the_generation_config_applies_as_in_transformers(cli, tmp_path, settings):
    model, ids = tiny.make_model(tmp_path / "model", vocab_size=290), [5, 6, 7]
    plain = relufy.Engine.load(model).generate(ids, 30)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": 1} | settings(plain)))
    expected = AutoModelForCausalLM.from_pretrained(model).generate(torch.tensor([ids]), max_new_tokens=30)[0, 3:]
    assert relufy.Engine.load(model).generate(ids, 30) == expected.tolist() != plain


def test_an_export_keeps_the_penalty_and_warns_about_what_it_cannot_apply(cli, checkpoint, tmp_path):
    model, out = shutil.copytree(checkpoint(), tmp_path / "model"), tmp_path / "out"
    (model / "generation_config.json").write_text('{"repetition_penalty": 3, "num_beams": 4}')
    cli("export", model, "--out", out)
    shown, run = cli.raw("run", out, "--prompt", "a", "--json"), ["run", out, "--prompt", "a", "--repetition-penalty"]
    assert json.loads(shown.stdout)["token_ids"] == cli(*run, 3)["token_ids"] != cli(*run, 1)["token_ids"]
    assert "does not implement num_beams" in shown.stderr


def test_ids_past_a_hole_in_the_vocabulary_can_be_chosen(tmp_path):
    model, core = (
        tiny.make_model(tmp_path, tokenizer=False),
        Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 300}, "a")),
    )
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(model)
    assert relufy.Engine.load(model).manifest.usable_ids == 301


def test_a_batch_gives_what_transformers_gives_each_prompt(checkpoint, engine):
    model, padding = (
        AutoModelForCausalLM.from_pretrained(checkpoint("llama", 1)),
        list(range(len(TOKENIZER), tiny.VOCAB)),
    )
    prompts = [tiny.token_ids(length, seed=length) for length in (1, 50, 17, 16)]
    expected = [
        model.generate(torch.tensor([ids]), max_new_tokens=12, suppress_tokens=padding)[0, len(ids) :].tolist()
        for ids in prompts
    ]
    assert engine.generate_batch(prompts, max_new_tokens=12) == expected
    mixed, options = ["the cat", prompts[2], "a dog sat"], {"temperature": 1, "seed": 3}
    assert engine.generate_batch(iter(mixed), 9, **options) == [engine.generate(each, 9, **options) for each in mixed]
    assert engine.generate_batch([]) == [] and engine.generate_batch(mixed, 0) == ["", [], ""]


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [("a cat", "list of texts"), (None, "list of texts"), (["a", ""], "empty"), ([5, 6], "flat list")],
)
def test_a_bad_batch_queues_nothing(engine, prompts, cause):
    with pytest.raises(relufy.UserError, match=cause):
        engine.generate_batch(prompts)
    assert engine.step() == []


def test_chat_continues_the_ids_of_transformers_template(engine):
    messages = [
        {"role": role, "content": text}
        for role, text in [("system", "a"), ("user", "cat"), ("assistant", "dog"), ("user", "mat")]
    ]
    ids = TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert engine.chat(messages, max_new_tokens=9) == TOKENIZER.decode(
        engine.generate(ids, 9), skip_special_tokens=True
    )
    assert engine.chat(messages[1:2]) == engine.generate("cat", chat=True)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one"),
        ("a cat", "at least one"),
        (["a cat"], "Message 1"),
        ([{"role": "user", "content": "a"}, {"role": "user"}], "Message 2"),
        ([{"role": "user", "content": "#" * 99}], "past the context"),
    ],
)
def test_bad_messages_are_named(engine, messages, cause):
    with pytest.raises(relufy.UserError, match=cause):
        engine.chat(messages)


def test_the_context_is_the_models_own_and_memory_follows_the_tokens(tmp_path):
    engine = relufy.Engine.load(tiny.make_model(tmp_path, max_position_embeddings=100_000))
    assert engine.max_context == 100_000 and engine.cache.pools[0].size == 16
    engine.generate(tiny.token_ids(600), 2)
    assert engine.cache.pools[0].size == 64


def test_a_dropped_engine_frees_its_cache(checkpoint):
    engine = relufy.Engine.load(checkpoint())
    engine.generate([5], 2)
    memory = weakref.ref(engine.cache.layer(0).keys.untyped_storage())
    assert memory() is not None
    del engine
    gc.collect()
    assert memory() is None


def test_more_sequences_than_a_kernel_takes_at_once(checkpoint, engine):
    prompts, wide = [[token] for token in range(130)], relufy.Engine.load(checkpoint("llama", 1), max_sequences=130)
    assert wide.generate_batch(prompts, 3) == engine.generate_batch(prompts, 3)


@pytest.mark.parametrize("piece", ["the cat sat. ", "1,2,3\n"])
def test_a_prompt_far_past_the_context_is_refused_after_tokenizing_little_more_than_that(piece):
    text, sizes = piece * (3_000_000 // len(piece)), []

    def encode(part):
        sizes.append(len(ids := TOKENIZER.encode(part, verbose=False)))
        return ids

    with pytest.raises(relufy.UserError, match="past the context of 50,000"):
        encode_within(encode, text, 50_000)
    assert sum(sizes) < 100_000
    fitting = text[:100_000]
    assert encode_within(encode, fitting, len(ids := encode(fitting))) == ids


def test_prompts_that_spell_special_tokens_share_one_copy_of_the_tokenizer(checkpoint, monkeypatch):
    engine, copies = relufy.Engine.load(checkpoint()), []
    counting = SimpleNamespace(from_str=lambda spec: copies.append(spec) or Tokenizer.from_str(spec))
    monkeypatch.setattr("relufy.models.tokenizer.chat_template.Tokenizer", counting)
    engine.generate_batch(["a</s>", "<s>b", "</s><s>"], 1, chat=True)
    assert len(copies) == 1
