"""The JSON grammar accepts the same values as the jsonschema library, in any spelling."""

import json
import random
from decimal import Decimal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relufy
import tiny
from relufy.engine.grammar.calls import answer_grammar
from relufy.engine.grammar.matcher import Matcher, Vocabulary

VOCABULARY = Vocabulary(tiny.make_tokenizer(), [1])
KEYS, TEXTS = st.sampled_from(["a", "b", "ab", "é"]), st.sampled_from(["", "a", "ab", "é/", '"\\\n\x7f', "🙂"])
NUMBERS, COUNTS = st.sampled_from([0, 1, -2, 12, 0.5, -1.25, 1e-7, 2**63 - 1]), st.integers(0, 2)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
PATTERNS = st.sampled_from(["^a", "b$", "^é|^b$"])


def some_of(keywords):
    names = st.lists(st.sampled_from(list(keywords)), max_size=4, unique=True)
    return names.flatmap(lambda chosen: st.fixed_dictionaries({name: keywords[name] for name in chosen}))


def nested(inner):
    keywords = dict.fromkeys(["anyOf", "allOf", "oneOf", "prefixItems"], st.lists(inner, min_size=1, max_size=2))
    keywords |= {"items": inner, "additionalProperties": inner, "properties": st.dictionaries(KEYS, inner)}
    keywords |= {
        "patternProperties": st.dictionaries(PATTERNS, inner, max_size=2),
        "required": st.lists(KEYS, unique=True, max_size=2),
    }
    keywords |= dict.fromkeys(["minItems", "maxItems", "minProperties", "maxProperties"], COUNTS)
    return some_of(keywords | {"type": st.sampled_from(["array", "object"])})


SCALARS = {"type": TYPES | st.lists(TYPES, min_size=1, unique=True), "enum": st.lists(VALUES, min_size=1, max_size=3)}
SCALARS |= dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], NUMBERS)
SCALARS |= {"minLength": COUNTS, "maxLength": COUNTS, "pattern": PATTERNS, "const": VALUES}
SCHEMAS = nested(st.recursive(st.booleans() | some_of(SCALARS), nested, max_leaves=4)) | some_of(SCALARS)


def matcher_for(schema):
    return Matcher(VOCABULARY, answer_grammar(schema))


def accepts(matcher, text):
    matcher = matcher.copy()
    return all(matcher.consume(bytes([byte])) for byte in text.encode()) and matcher.may_end


def random_walk(matcher, rng):
    """Generate text by following the masks, none of which may be empty. Return None if it does not end soon."""
    matcher, text = matcher.copy(), b""
    for _ in range(120):
        if matcher.must_end or (matcher.may_end and rng.random() < 0.5):
            return text.decode()
        allowed = [VOCABULARY.bytes_of(token) for token in matcher.mask().nonzero()[0]]
        if not allowed:
            assert matcher.may_end, text
            continue
        text += (data := rng.choice([each for each in allowed if each in b'"}]\\' and rng.random() < 0.4] or allowed))
        assert matcher.consume(data)
    return None


@settings(max_examples=300)
@given(SCHEMAS, st.lists(VALUES, min_size=4, max_size=8), st.booleans(), st.sampled_from([None, 0, 2]))
def test_a_text_is_accepted_if_and_only_if_it_is_valid(schema, values, escaped, indent):
    validator, rng = jsonschema.Draft202012Validator(schema), random.Random(0)
    try:
        matcher = matcher_for(schema)
    except relufy.UserError as error:
        assert "oneOf" in str(error) or ("no JSON value" in str(error) and not any(map(validator.is_valid, values)))
        return
    for value in values:
        assert accepts(matcher, json.dumps(value, ensure_ascii=escaped, indent=indent)) == validator.is_valid(value)
    for text in filter(None, (random_walk(matcher, rng) for _ in range(3))):
        assert validator.is_valid(json.loads(text)) or parsing_is_lossy(text), text


def parsing_is_lossy(text):
    """Return whether parsing the JSON in Python drops a duplicate key or rounds a number."""
    losses = []

    def on_float(digits):
        losses.append(Decimal(digits) != Decimal(str(float(digits))) or float(digits) > 2**53)

    json.loads(text, object_pairs_hook=lambda pairs: losses.append(len(dict(pairs)) < len(pairs)), parse_float=on_float)
    return any(losses)


DECIMALS = st.builds(lambda digits, power: Decimal(digits).scaleb(power), st.integers(-1200, 1200), st.integers(-5, 3))


@settings(max_examples=200)
@given(DECIMALS, st.lists(DECIMALS, max_size=6), st.sampled_from(["minimum", "maximum"]), st.booleans())
def test_a_bound_holds_for_every_spelling_of_a_number(bound, others, side, exclusive):
    matcher = matcher_for({"type": "number", f"exclusive{side.title()}" if exclusive else side: float(bound)})
    for value in [bound, bound + Decimal("1e-9"), bound - Decimal("1e-9"), bound * 10, *others]:
        fits = (value > bound if side == "minimum" else value < bound) or (value == bound and not exclusive)
        plain = f"{value.normalize():f}" if value else "0"
        for text in [
            plain,
            plain + ("0" if "." in plain else ".0"),
            *[f"{value:e}", f"{float(value):.16G}"][: bool(value)],
        ]:
            assert accepts(matcher, text) == fits, text


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"enum": [1234567890123456789]}, 1234567890123456789, 1234567890123456768),
        ({"const": {"id": [-(2**64) - 1]}}, {"id": [-(2**64) - 1]}, {"id": [-(2**64)]}),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**63 - 1, 2**63),
        ({"type": "integer", "exclusiveMinimum": 2**53 + 1}, 2**53 + 2, 2**53 + 1),
        ({"type": "integer", "minimum": 3, "exclusiveMinimum": True}, 4, 3),
        ({"type": "number", "multipleOf": 0.25, "maximum": 2}, 1.75, 1.7),
        ({"type": "string", "format": "date"}, "2024-02-29", "2024-13-01"),
        ({"items": [{"type": "null"}], "additionalItems": False}, [None], [None, None]),
        ({"$ref": "#/$defs/a~1b", "$defs": {"a/b": {"items": {"$ref": "#"}, "type": "array"}}}, [[[]], []], [[1]]),
        ({"$id": "urn:a", "items": {"$ref": "#b"}, "$defs": {"c": {"$anchor": "b", "const": 1}}}, [1], [2]),
        (
            {"$ref": "b.json", "required": ["a"], "$defs": {"c": {"$id": "b.json", "required": ["b"]}}},
            {"b": 0, "a": 0},
            {"a": 0},
        ),
        (
            {"required": [f"p{at}" for at in range(100)]},
            {f"p{at}": 0 for at in range(100)},
            {f"p{at}": 0 for at in range(99)},
        ),
    ],
    ids=range(12),
)
def test_cases_that_random_schemas_miss(schema, valid, invalid):
    matcher = matcher_for(schema)
    assert accepts(matcher, json.dumps(valid)) and not accepts(matcher, json.dumps(invalid))


def test_a_large_object_accepts_any_key_order_with_a_mask_at_every_step():
    properties = {f"key_{at}": {"type": "integer", "maximum": at} for at in range(500)}
    matcher = matcher_for({"properties": properties, "required": ["key_7"], "additionalProperties": False})
    for byte in json.dumps({f"key_{at}": at for at in range(499, 0, -41)}, separators=",:").encode():
        assert matcher.mask()[VOCABULARY.ids[bytes([byte])]] and matcher.consume(bytes([byte]))
    assert matcher.must_end


def test_a_named_key_cannot_repeat():
    assert not accepts(matcher_for({"properties": {"a": {}}}), '{"a": 1, "\\u0061": 2}')


@pytest.mark.parametrize(
    "text", ['"\\ud83d"', '"\\ude00"', '"\\x41"', '"\\u00g0"', '"\n"', "\\u0031", '"\\ud83d\\u0041"']
)
def test_a_bad_escape_is_ruled_out(text):
    assert not accepts(matcher_for({}), text)


@pytest.mark.parametrize("text", ["ó", "猫", "🙂", "/", "\x01"])
def test_a_partial_escape_can_only_complete_to_a_valid_character(text):
    matcher, rng = matcher_for({"const": text}), random.Random(0)
    assert matcher.consume(b'"\\')
    for _ in range(5):
        assert json.loads('"\\' + random_walk(matcher, rng)) == text


def test_a_combinatorial_explosion_of_alternatives_is_rejected():
    schema = {"allOf": [{"anyOf": [{"required": [f"a{at}"]}, {"required": [f"b{at}"]}]} for at in range(40)]}
    with pytest.raises(relufy.UserError, match="over 20,000 rules"):
        matcher_for(schema)
