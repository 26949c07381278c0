import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import relufy
import tiny
from relufy.engine.text.detokenizer import Detokenizer
from relufy.engine.text.reply_parser import Part, Segment
from relufy.engine.text.stop_strings import StopStrings

TOKENIZER = tiny.make_tokenizer()


def pieces(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt)
    return list(filter(None, [*map(detokenizer.push, tokens), detokenizer.flush()]))


def passed(strings, parts):
    """Return the text that is emitted after each part, and by the final flush."""
    pushed = [*(strings.push(Segment(Part.TEXT, part)) for part in parts), strings.flush()]
    return ["".join(each.text for each in segments) for segments in pushed]


@given(st.text(st.sampled_from("ab .,\n'é猫🙂"), max_size=20))
def test_streamed_text_never_breaks_a_character(text):
    assert "".join(pieces(TOKENIZER, TOKENIZER.encode("猫"), TOKENIZER.encode(text))) == text


def test_streamed_text_keeps_the_spaces_of_sentencepiece():
    core = Tokenizer(models.WordLevel({"▁a": 0, "▁cat": 1, "s": 2, "</s>": 3}, unk_token="</s>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    assert pieces(tokenizer, [0], [1, 2, 3, 0]) == [" cat", "s", " a"]


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string_for_any_chunking(parts, stops):
    text, strings = "".join(parts), StopStrings(stops)
    ends = (
        (end, len(stop))
        for end in range(len(text) + 1)
        for stop in sorted(stops, key=len)[::-1]
        if text[:end].endswith(stop)
    )
    end, length = next(ends, (len(text), 0))
    assert "".join(passed(strings, parts)) == text[: end - length]
    assert strings.found == bool(length)


def test_only_what_may_be_a_stop_string_is_held_back():
    assert passed(StopStrings(["END"]), ["the E", "N", "E", "nd E"]) == ["the ", "", "EN", "End ", "E"]


@pytest.mark.parametrize("speculate", ["off", "lookup"])
def test_a_stop_string_ends_the_sequence_for_texts_and_for_ids(checkpoint, speculate):
    engine, prompt = relufy.Engine.load(checkpoint()), TOKENIZER.encode("a cat")
    options = {"logit_bias": dict.fromkeys(TOKENIZER.encode(" ".join(tiny.WORDS[:9])), 50), "speculate": speculate}
    whole, ids = engine.generate("a cat", 40, **options), engine.generate(prompt, 40, **options)
    stop = whole[20:26]
    assert engine.generate("a cat", 40, stop=["never", stop], **options) == whole[: whole.index(stop)]
    assert "".join(engine.stream("a cat", 40, stop=stop, **options)) == whole[: whole.index(stop)]
    count = next(count for count in range(40) if stop in TOKENIZER.decode(ids[:count]))
    assert engine.generate(prompt, 40, stop=stop, **options) == ids[:count]
