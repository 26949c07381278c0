import json

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.generation import logits_process

import relufy
import tiny
from relufy.engine.grammar.constraint import Constraint
from relufy.engine.sampling.logits_processors import NO_RULES
from relufy.engine.sampling.params import SamplingParams
from relufy.engine.sampling.sampler import Sampler

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "pet": {"$ref": "#/$defs/pet"}},
    "required": ["name", "pet"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "café", 7, None]}},
}


@pytest.fixture(scope="module")
def engine(checkpoint):
    return relufy.Engine.load(checkpoint())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"top_k": 3}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
        ({"min_p": 0.45}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"logit_bias": {0: 1.0986, 1: -100}}, [3 / 8, 0, 2 / 8, 3 / 8]),
        ({"temperature": 1e-300, "top_k": 9}, [0, 1, 0, 0]),
    ],
)
def test_sampling_frequencies(options, expected):
    sampler = Sampler(SamplingParams(**{"temperature": 1, "seed": 0} | options), 4)
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log()
    found = torch.tensor([sampler.choose([], logits).token for _ in range(3000)]).bincount(minlength=4) / 3000
    assert found.tolist() == pytest.approx(expected, abs=0.025)
    assert [share == 0 for share in found] == [share == 0 for share in expected]


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(12, 0.8, 0.01), (30, 0.95, 0.2), (50, 0.5, 0.05)])
def test_combined_sampling_filters_match_transformers(top_k, top_p, min_p):
    logits = torch.randn(50, generator=torch.Generator().manual_seed(top_k))
    rules = ("Temperature", 0.9), ("TopK", top_k), ("TopP", top_p), ("MinP", min_p)
    chain = logits_process.LogitsProcessorList(getattr(logits_process, f"{name}LogitsWarper")(x) for name, x in rules)
    sampler = Sampler(SamplingParams(None, 0.9, top_p, top_k, min_p=min_p, seed=0), 50)
    kept = chain(None, logits[None])[0].isfinite().nonzero()[:, 0].tolist()
    assert {sampler.choose([], logits[None]).token for _ in range(1000)} == set(kept)


@pytest.mark.parametrize("options", [{"top_k": 2}, {"top_p": 0.5}], ids=str)
def test_tokens_that_tie_at_a_cutoff_are_all_kept(options):
    sampler, logits = Sampler(SamplingParams(temperature=1, seed=0, **options), 4), torch.tensor([[2, 1, 4, 2]]).log()
    assert {sampler.choose([], logits).token for _ in range(60)} == {0, 2, 3}


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"presence_penalty": 0.8}, [0, 1, 0, 0, 0]), ({"frequency_penalty": 0.4}, [0, 0, 1, 0, 1])],
)
def test_penalties_count_the_new_tokens(options, expected):
    sampler, ids = Sampler(SamplingParams(**options), 3, prompt_length=3), [0, 0, 0]
    for _ in range(5):
        ids.append(sampler.choose(ids, torch.tensor([[1.0, 0.5, -0.1]])).token)
    assert ids[3:] == expected


def test_a_bias_for_an_id_outside_the_tokenizer_is_refused(engine):
    with pytest.raises(relufy.UserError, match="logit_bias is 290"):
        engine.generate("a", logit_bias={290: 1})


def test_run_matches_the_engines_sampling_and_transformers_logprobs(cli, checkpoint, engine):
    flags = ["--temperature", 1, "--seed", 3, "--min-p", 0.1, "--presence-penalty", 1, "--frequency-penalty", 0.5]
    result = cli(
        "run", checkpoint(), "--prompt", "a", "--system", "cat", *flags, "--logit-bias", "9=4", "--logprobs", 2
    )
    options = {"temperature": 1, "seed": 3, "min_p": 0.1, "presence_penalty": 1, "frequency_penalty": 0.5}
    messages = [{"role": "system", "content": "cat"}, {"role": "user", "content": "a"}]
    assert result["text"] == engine.chat(messages, logit_bias={9: 4}, **options)
    prompt, new = engine.encode_chat(messages), result["token_ids"]
    logits = tiny.logits_of(AutoModelForCausalLM.from_pretrained(checkpoint()), prompt + new[:-1])
    for found, row, token in zip(result["logprobs"], logits[len(prompt) - 1 :, :290].log_softmax(1), new, strict=True):
        assert found["chosen"] == pytest.approx(row[token].item(), abs=1e-3)
        assert [each[0] for each in found["top"]] == row.topk(2).indices.tolist()


def test_a_schema_constrains_a_random_model(cli, checkpoint, engine, tmp_path):
    texts = [engine.generate("a", temperature=2, seed=seed, json_schema=SCHEMA) for seed in range(12)]
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(texts)) > 6
    (tmp_path / "a.json").write_text(json.dumps(SCHEMA, indent=1), "utf-16", newline="\r\n")
    result = cli(
        "run", checkpoint(), "--prompt", "a", "--json-schema", tmp_path / "a.json", "--temperature", 2, "--seed", 0
    )
    assert (result["text"], result["finish_reason"]) == (texts[0], "stop")


@pytest.mark.parametrize(
    ("content", "cause"), [("{", "not JSON"), ("[]", "JSON object"), ("[" * 10**5, "not JSON")], ids=len
)
def test_a_bad_schema_file_is_reported(cli, checkpoint, tmp_path, content, cause):
    (tmp_path / "a.json").write_text(content)
    assert cause in cli.error("run", checkpoint(), "--prompt", "a", "--json-schema", tmp_path / "a.json")


def chain(length):
    links = {str(index): {"items": {"$ref": f"#/$defs/{index + 1}"}} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def test_schemas_that_would_crash_or_stall_llguidance_are_refused(engine):
    assert engine.generate("a", 3, json_schema=chain(199))
    wide = {"properties": {str(index): {} for index in range(15_000)}}
    for schema, cause in (chain(200), "too many .ref"), (chain(4000), "too large"), (wide, "too large"):
        with pytest.raises(relufy.UserError, match=cause):
            engine.generate("a", json_schema=schema)


def test_a_valid_reply_is_the_same_with_and_without_its_schema_under_a_seed(engine):
    digits = {"logit_bias": dict.fromkeys(tiny.make_tokenizer().encode("123456789"), 30), "temperature": 1}
    for seed in range(5):
        free = engine.generate("a", 12, seed=seed, **digits)
        assert engine.generate("a", 12, seed=seed, json_schema={"type": "integer"}, **digits) == free


def test_a_grammar_renormalizes_over_the_valid_tokens(engine):
    """The expected frequencies are the model's probabilities, renormalized over the three valid first digits."""
    digits = tiny.make_tokenizer().encode("123")
    expected = engine.logits([5])[0, digits].softmax(0)
    params = SamplingParams(1, 1.0, seed=0, json_schema={"enum": [1, 2, 3]})
    engine.add_as_one_request(sequences := engine.new_sequences([5], params, 600))
    engine.wait(sequences)
    counts = torch.tensor([sum(each.output_ids == [token] for each in sequences) for token in digits])
    assert (counts / counts.sum()).tolist() == pytest.approx(expected.tolist(), abs=0.06) and counts.sum() > 550


def test_finished_sequences_of_a_batch_release_vocabulary_sized_state(engine):
    options = {"presence_penalty": 1, "logit_bias": {5: 1}, "repetition_penalty": 1.2, "json_schema": {"const": 1}}
    engine.add_as_one_request(sequences := engine.new_sequences([5], SamplingParams(2, **options), 3))
    engine.wait(sequences)
    held = [value for each in sequences for value in vars(each.sampler).values()]
    assert not any(torch.is_tensor(each) or callable(each) or isinstance(each, Constraint) for each in held)
    assert all(each.sampler._rules == NO_RULES and not each.sampler._history for each in sequences)
