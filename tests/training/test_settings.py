import pytest
from hypothesis import given
from hypothesis import strategies as st

from relufy import UserError
from relufy.counts import parse_count
from relufy.training.config import load_settings
from relufy.training.settings import Settings


@given(st.integers(2, 10**6), st.sampled_from([("", 1), ("k", 10**3), ("K", 10**3), ("M", 10**6), ("B", 10**9)]))
def test_counts(number, unit):
    assert parse_count(f"{number}{unit[0]}") == number * unit[1]


@pytest.mark.parametrize("text", ["", "0", "-5", "2.5", "1,5k", "lots", "nan", "5kk"])
def test_what_is_no_count_is_refused(text):
    with pytest.raises(UserError, match="500k"):
        parse_count(text)


@pytest.mark.parametrize(("name", "tokens"), [("paper-stage1", 30 * 10**9), ("paper-stage2", 50 * 10**9)])
def test_the_papers_settings(name, tokens):
    settings = load_settings(name, [], {})
    assert (settings.tokens, settings.lr, settings.data) == (tokens, 1.5e-5, ["refinedweb"])
    assert {settings.lr_factor(step, 100) for step in range(100)} == {1.0}


def test_options_beat_set_which_beats_the_config(tmp_path):
    (tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbflr: 1e-3\r\ntokens: 1.5k\r\nkeep: 5\r\nseed: 1\r\n")
    settings = load_settings(str(tmp_path / "mine.yaml"), ["keep=6", "seed=2"], {"seed": 3, "lr": None})
    assert (settings.lr, settings.tokens, settings.keep, settings.seed) == (1e-3, 1500, 6, 3)


@pytest.mark.parametrize(
    ("config", "assignment", "cause"),
    [
        (None, "rate=1", "no setting 'rate'"),
        (None, "lr=-1", "lr cannot be -1"),
        (None, "lr=.nan", "lr cannot be nan"),
        (None, "lr", "KEY=VALUE"),
        (None, "tokens=many", "500k"),
        (None, "data=[a", "not valid YAML"),
        (None, "keep=1.5", "whole number, at least 1"),
        (None, "seed=18446744073709551616", "below 4294967296"),
        (None, "lora=maybe", "true or false"),
        (None, "tokens=null", "tokens cannot be None"),
        (None, "betas=[0.9, 1]", "below 1"),
        (None, "data=[]", "at least one"),
        (None, "data=" + "[" * 5000, "nested too deeply"),
        (None, "lr=!!float x", "not valid YAML"),
        ("fast", "lr=1", "paper-stage1, paper-stage2"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_settings_are_named(config, assignment, cause):
    with pytest.raises(UserError, match=cause):
        load_settings(config, [assignment], {})


def test_the_learning_rate_warms_up_and_decays():
    assert [Settings(warmup=0.3).lr_factor(step, 6) for step in range(6)] == [0.5, 1, 1, 0.75, 0.5, 0.25]


def test_the_batch_follows_the_budget():
    assert [Settings(tokens=tokens).step_tokens(512) for tokens in (100, 64_000, 10**6)] == [100, 1024, 4096]
    assert Settings(tokens=300, batch_tokens=4 * 10**6).step_tokens(512) == 300


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "cp1252"])
def test_a_config_is_read_as_it_was_typed(tmp_path, encoding):
    (tmp_path / "a.yaml").write_text("data: [2024-13-45, 2024-01-31, café.txt]\nlr: null\nlora: yes\n", encoding)
    settings = load_settings(str(tmp_path / "a.yaml"), [], {})
    assert (settings.data, settings.lr, settings.lora) == (["2024-13-45", "2024-01-31", "café.txt"], None, True)


def test_a_setting_given_twice_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_text("data: a.txt\nlr: 0.1\ndata: b.txt\n")
    with pytest.raises(UserError, match="line 3 sets 'data' a second time"):
        load_settings(str(tmp_path / "a.yaml"), [], {})


@pytest.mark.parametrize(
    ("model", "config", "warning"),
    [
        ((1,), "paper-stage2", "for stage 2, but {} is at stage 1"),
        ((2,), "paper-stage1", "for stage 1, but {} is at stage 2"),
        ((1, True, "threshold"), "paper-stage1", "for stage 1, but {} has thresholds"),
        ((1,), "paper-stage1", None),
        ((2,), "quick", None),
    ],
)
def test_a_config_for_another_stage_is_warned_of(cli, checkpoint, text_file, tmp_path, model, config, warning):
    source, options = checkpoint("llama", *model), ["--config", config, "--data", text_file, "--tokens", 256]
    for dry_run in [], ["--dry-run"]:
        shown = cli.raw("finetune", source, "--out", tmp_path / "out", *options, *dry_run)
        assert shown.exit_code == 0
        assert warning.format(source) in shown.stderr if warning else "for stage" not in shown.stderr
