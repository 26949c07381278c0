"""gguf/ids.json holds the token ids from llama.cpp b9222 for each of CASES, with special tokens added and parsed."""

import json

import pytest
from gguf import TokenType
from gguf_files import ASK, END, FILES, START, TEXT, byte_level, sentencepiece, with_vocabulary
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import relufy
import tiny
from relufy.engine.text.prompts import one_turn
from relufy.models.tokenizer.loading import load_tokenizer

PRE_TOKENIZERS = (
    *(None, "default", "falcon", "gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "deepseek-r1-qwen", "qwen35"),
    *("seed-coder", "tekken", "gpt-4o", "deepseek-llm", "deepseek-coder", "deepseek-v3", "bloom", "viking"),
)
MARKED = f"{ASK}a <think> für x{END}[PAD333]"
PIECES = ["abc ab", " ab", "a      b  ", f"a{ASK}ab<think> b</s>", "ccc é\n", ""]
# Each case has a vocabulary, additional metadata fields, and texts.
CASES = {f"bpe-{pre}": (byte_level(pre), {}, [TEXT, MARKED]) for pre in PRE_TOKENIZERS} | {
    "bpe-bos-eos": (byte_level(add_bos_token=True, add_eos_token=True), {}, ["a", ""]),
    "bpe-no-bos": (byte_level("llama-bpe", add_bos_token=False), {}, ["a"]),
    "bpe-plain-pad": (byte_level(padding_token_id=0), {}, ["x!\n"]),
    "bpe-mistyped": (byte_level(added={"<|im_end|>": TokenType.NORMAL}), {}, ["a<|im_end|>"]),
    "spm": (sentencepiece(), {}, PIECES),
    "spm-no-prefix": (sentencepiece(add_space_prefix=False), {}, PIECES),
    "spm-eos": (sentencepiece(add_bos_token=False, add_eos_token=True), {}, ["ab"]),
    "spm-with-merges": (sentencepiece(merges=["a b"], pre="default"), {}, PIECES),
    "spm-phi-3": (sentencepiece({"<|endoftext|>": TokenType.CONTROL}), {"general.name": "Phi3"}, [f"{ASK}\n a<s> a"]),
}


def expected_ids(case):
    return json.loads((FILES / "ids.json").read_text())[case]


@pytest.mark.parametrize("case", CASES)
def test_the_ids_are_those_of_llama_cpp(tmp_path, case):
    vocabulary, fields, texts = CASES[case]
    tokenizer = load_tokenizer(with_vocabulary(tmp_path, vocabulary, fields=fields))
    assert list(map(tokenizer.encode, texts)) == expected_ids(case)
    assert tokenizer.get_vocab() == {token: index for index, token in enumerate(vocabulary["tokens"])}


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gemma3"])
@pytest.mark.parametrize("case", ["bpe-llama-bpe", "spm-no-prefix"])
def test_the_ids_survive_a_checkpoint_and_its_export(cli, tmp_path, name, case):
    vocabulary, _, texts = CASES[case]
    file, checkpoint, export = with_vocabulary(tmp_path, vocabulary, name), tmp_path / "relu", tmp_path / "export"
    cli("convert", file, "--out", checkpoint, "--no-repair")
    cli("export", checkpoint, "--out", export)
    # AutoTokenizer uses Qwen's pipeline for every qwen2 checkpoint, regardless of its files.
    reloaded = [AutoTokenizer.from_pretrained(checkpoint)] * (name != "qwen2")
    for tokenizer in *map(load_tokenizer, (file, checkpoint, export)), *reloaded:
        assert list(map(tokenizer.encode, texts)) == expected_ids(case)
    assert len(AutoTokenizer.from_pretrained(checkpoint)) == len(vocabulary["tokens"])


def test_text_is_nfc_normalized_if_the_file_says_so(tmp_path):
    tokenizer = load_tokenizer(with_vocabulary(tmp_path, byte_level() | {"normalizer.nfc": True}))
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == "\u00e9"


def test_merges_rank_a_sentencepiece_vocabulary_that_has_no_scores(tmp_path):
    vocabulary = sentencepiece(merges=["b c", "a b"], add_space_prefix=False) | {"scores": None}
    assert load_tokenizer(with_vocabulary(tmp_path, vocabulary)).tokenize("abc") == ["a", "bc"]


@pytest.fixture(scope="module", params=[byte_level("qwen2"), sentencepiece(), sentencepiece(add_space_prefix=False)])
def tokenizer(request, tmp_path_factory):
    return load_tokenizer(with_vocabulary(tmp_path_factory.mktemp("gguf"), request.param))


@given(st.lists(st.sampled_from([" ", "ab", "für x"]) | st.characters(codec="utf-8", exclude_characters="\u2581")))
def test_any_text_round_trips(tokenizer, parts):
    assert tokenizer.decode(tokenizer.encode(text := "".join(parts)), skip_special_tokens=True) == text


def test_a_chat_with_wide_control_tokens_shows_user_defined_ones_and_no_padding(tmp_path):
    vocabulary = byte_level("deepseek-r1-qwen")
    says = {ASK: "<think>", "<think>": START, START: "für x", "für x": [vocabulary["tokens"][-1], "k"], "k": END}
    fields = {"tokenizer.chat_template": "{{ messages[0].content }}" + ASK}
    engine = relufy.Engine.load(with_vocabulary(tmp_path, vocabulary, "qwen2", fields, says))
    assert engine.generate(f"a{ASK}", 8) == "<think>für xk"
    assert engine.encode_chat(one_turn("a")) == [vocabulary["tokens"].index(token) for token in ("a", ASK)]


@pytest.mark.parametrize("vocabulary", [byte_level(), sentencepiece()], ids=["bpe", "spm"])
def test_a_schema_is_followed(tmp_path, vocabulary):
    engine = relufy.Engine.load(with_vocabulary(tmp_path, vocabulary))
    assert json.loads(engine.generate("a", 30, json_schema={"enum": ["ab é"]})) == "ab é"


def test_a_control_token_in_a_message_is_encoded_as_text(tmp_path):
    fields = {"tokenizer.chat_template": "<s>{{ messages[0].content }}"}
    engine = relufy.Engine.load(with_vocabulary(tmp_path, sentencepiece(), fields=fields))
    assert engine.encode_chat(one_turn("a<s>")).count(1) == 1


@pytest.mark.parametrize("key", ["eot_token_id", "eom_token_id", "eos_token_ids", None])
def test_every_id_that_ends_a_turn_stops_an_export_too(cli, tmp_path, key):
    vocabulary = byte_level(added={"<|eot_id|>": TokenType.CONTROL, "</s>": TokenType.NORMAL})
    stop, index = ASK if key else "<|eot_id|>", vocabulary["tokens"].index(ASK)
    vocabulary |= {key: [index] if key == "eos_token_ids" else index} if key else {}
    file = with_vocabulary(tmp_path, vocabulary, says={"a": "</s>", "</s>": "b", "b": stop, stop: "c", "c": END})
    cli("export", file, "--out", tmp_path / "export")
    assert [relufy.Engine.load(each).generate("a", 8) for each in (file, tmp_path / "export")] == ["</s>b"] * 2


def test_suppressed_tokens_are_never_chosen(tmp_path):
    vocabulary = byte_level()
    vocabulary["suppress_tokens"] = [vocabulary["tokens"].index("b")]
    assert relufy.Engine.load(with_vocabulary(tmp_path, vocabulary, says={"a": ["b", "c"]})).generate("a", 1) == "c"


def test_named_chat_templates_are_kept(cli, tmp_path):
    fields = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "with tools"}
    file = with_vocabulary(tmp_path, byte_level(), fields=fields | {"tokenizer.chat_templates": ["tool_use"]})
    cli("export", file, "--out", tmp_path / "export")
    for name in file, tmp_path / "export":
        assert load_tokenizer(name).chat_template == {"default": "plain", "tool_use": "with tools"}


def test_padding_does_not_keep_a_file_from_being_compared_with_its_original(cli, text_file, tmp_path):
    tiny.make_model(tmp_path / "original")
    found = cli(
        "evaluate",
        FILES / "llama.gguf",
        "--baseline",
        tmp_path / "original",
        "--data",
        text_file,
        "--seq-len",
        32,
        "--tokens",
        64,
    )
    assert found["kl"] > 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pre": "novel"}, "the pre-tokenizer 'novel'"),
        ({"model": "rwkv"}, "the tokenizer 'rwkv'"),
        ({"merges": None}, "lacks the key tokenizer.ggml.merges"),
        ({"token_type": [1, 1]}, "2 values of tokenizer.ggml.token_type"),
    ],
)
def test_a_tokenizer_that_would_have_to_be_guessed_is_refused(cli, tmp_path, settings, cause):
    assert cause in cli.error("run", with_vocabulary(tmp_path, byte_level() | settings), "--prompt", "a")
