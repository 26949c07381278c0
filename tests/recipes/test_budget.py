"""A budget holds in every domain, and is set on enough held-out text."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from relufy.calibration.predictors.statistics import HELD_OUT, TUNE, assign_roles
from relufy.data.corpus import Corpus
from relufy.data.windows import count_tokens
from relufy.formats.storage import metadata_of
from relufy.hardware import Compute
from relufy.progress import silent

DOMAINS = {"English", "chat", "code", "other Latin-script", "Cyrillic and Greek", "CJK", "other scripts"}
COMMANDS = pytest.mark.parametrize(
    "command", [["optimize"], ["convert", "--activation", "threshold"]], ids=lambda each: each[0]
)


def file_of(folder, tokens):
    """Each mark is one token, and so is the document's end."""
    (file := folder / f"{tokens}.txt").write_text("#" * (tokens - 1))
    return file


@COMMANDS
def test_the_budget_holds_for_the_worst_domain(cli, checkpoint, tmp_path, command):
    command = [*command, checkpoint(), "--out", tmp_path, "--tokens", 1024, "--max-kl", 0.2, "--device", "cpu"]
    result = cli(*command)
    kls = result["kl_by_domain"]
    assert set(kls) == DOMAINS and result["kl"] == kls[result["worst_domain"]] == max(kls.values())
    assert 0.16 < result["kl"] <= 0.2 and result["mean_kl"] == pytest.approx(sum(kls.values()) / len(kls))
    shown = cli.raw(*command, "--overwrite").stdout
    assert all(f"KL on {domain}" in shown for domain in DOMAINS) and f"({result['worst_domain']})" in shown


def test_each_domains_kl_is_that_of_its_own_windows():
    from relufy.evaluation.compare import compare_by_domain

    def scorer(odds):
        return lambda ids, first: iter([torch.tensor([odds[int(ids[0])]] * (len(ids) - first)).log()])

    text = {"same": [torch.zeros(4, dtype=torch.long)] * 2, "skewed": [torch.ones(3, dtype=torch.long)]}
    found = compare_by_domain(scorer([[0.5, 0.5], [0.2, 0.8]]), scorer([[0.5, 0.5]] * 2), text, silent)
    skewed = 0.223144  # ln(0.5 / 0.2) / 2 + ln(0.5 / 0.8) / 2
    assert found["kl_by_domain"] == pytest.approx({"same": 0, "skewed": skewed}, abs=1e-6)
    assert found["worst_domain"] == "skewed" and found["mean_kl"] == pytest.approx(skewed * 2 / 8, abs=1e-6)


def test_a_long_system_prompt_leaves_room_for_the_request():
    from relufy.data.domains import held_out_prompts

    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "system: " + "Be kind. " * 100 + tiny.CHAT_TEMPLATE
    chats = [tokenizer.decode(ids) for domain, ids in held_out_prompts(tokenizer, 256) if domain == "chat"]
    assert chats[1].startswith("system: ") and chats[1].endswith("Why did the Roman Empire fall?\nassistant:")


def test_no_held_out_opening_is_calibrated_on():
    from relufy.data.openings import CALIBRATION_OPENINGS, HELD_OUT_OPENINGS

    assert all(set(CALIBRATION_OPENINGS[each]).isdisjoint(HELD_OUT_OPENINGS[each]) for each in DOMAINS)


@COMMANDS
def test_data_that_ends_just_after_the_calibration_text_holds_out_a_stated_share(cli, checkpoint, tmp_path, command):
    tokens = 2400 if command == ["optimize"] else 2100  # An eighth of optimize's is solved questions.
    options = "--data", file_of(tmp_path, 2107), "--tokens", tokens, "--max-kl", 0.2, "--json"
    shown = cli.raw(*command, checkpoint(), "--out", tmp_path / "out", *options)
    held = json.loads(shown.stdout)["held_out_tokens"]
    assert 2107 // 4 <= held < 2107 // 3 and f"Holding out {held} of 2,107 tokens" in shown.stderr


@COMMANDS
def test_data_too_short_for_a_budget_is_refused(cli, checkpoint, tmp_path, command):
    command = [*command, checkpoint(), "--out", tmp_path / "out", "--data", file_of(tmp_path, 700)]
    assert "700 tokens, where this command takes at least 1,024" in cli.error(*command)
    assert not (tmp_path / "out").exists()
    assert cli(*command, "--sparsity", 0.3)["held_out_tokens"] >= 700 // 4


@given(size=st.integers(8, 12_000), tokens=st.integers(64, 10_000), length=st.integers(8, tiny.CONTEXT))
def test_2048_tokens_are_held_out_or_a_quarter(checkpoint, tmp_path_factory, size, tokens, length):
    corpus = Corpus(metadata_of(str(checkpoint())), [str(file_of(tmp_path_factory.getbasetemp(), size))], None, length)
    calibration, held_out = corpus.read_with_held_out(tokens, 0, Compute.choose("cpu"), silent)
    assert count_tokens(held_out) >= min(2048, (size - 1) // 4) and min(map(len, calibration + held_out)) >= 2
    assert count_tokens(calibration) >= min(tokens - length, size // 3)
    assert count_tokens(calibration + held_out) in range(min(size, tokens + 2048) - 2, size + 1)


@pytest.mark.parametrize("short", [1, 4])
def test_predictors_are_not_judged_on_the_end_of_a_short_file(short):
    _, roles = assign_roles([torch.zeros(7 if index == short else 96) for index in range(9)])
    assert (roles == TUNE).sum() == (roles == HELD_OUT).sum() == 95
