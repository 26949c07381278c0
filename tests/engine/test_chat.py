import os
import pty
import re
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest

import relufy
import tiny
from relufy.engine.extras import lazy_prefill
from relufy.engine.sampling.params import SamplingParams
from relufy.engine.text.chat import Conversation
from relufy.engine.text.reply import Reply

TURNS = ["the cat sat", "a dog", "and then"]


def reply_text(conversation, message):
    return Reply.of(conversation.reply(message))


def conversation_with(path, count=4, system=None, **options):
    """Return a conversation, and a record of each turn's prompt, its cached prefix length and its logits."""
    engine, prefills, held = relufy.Engine.load(path, **options), [], {}
    run = engine.runner.run

    def recording_run(chunks, cache):
        (chunk,), logits = chunks, run(chunks, cache)
        held.setdefault(chunk.sequence, chunk.positions[0])
        if chunk.logit_count and not chunk.decoded:
            prefills.append((list(chunk.sequence.ids), held[chunk.sequence], logits[0].clone()))
        return logits

    engine.runner.run = recording_run
    return Conversation(engine, SamplingParams(count, ignore_eos=True, chat=True), system), prefills


@pytest.fixture(scope="module")
def long_context_model(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("roomy"), "gemma3", max_position_embeddings=400)


def test_later_turns_reuse_the_prefix_cache_and_match_transformers(long_context_model):
    (conversation, prefills), messages = conversation_with(long_context_model), []
    for turn in TURNS:
        messages.append({"role": "user", "content": turn})
        reply = reply_text(conversation, turn)
        ids = tiny.make_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert prefills[-1][0] == ids
        tiny.assert_near(prefills[-1][2], tiny.logits_of(relufy.load_model(long_context_model), ids)[-1])
        messages.append({"role": "assistant", "content": reply.strip()})
    assert all(later[1] >= len(earlier[0]) // 16 * 16 > 0 for earlier, later in pairwise(prefills))


def test_an_interrupted_reply_leaves_the_kv_cache_correct(checkpoint):
    conversation, prefills = conversation_with(path := checkpoint("llama", 1, activation="threshold"))
    next(pieces := conversation.reply("a cat"))
    pieces.close()
    list(conversation.reply("a dog"))
    ids, kept, logits = prefills[-1]
    assert kept > 0
    tiny.assert_near(logits, tiny.logits_of(relufy.load_model(path), ids)[-1])


def test_a_reply_decoded_with_predictors_is_recomputed_exactly_for_the_next_turn(predicted):
    engine = relufy.Engine.load(path := predicted("llama", 1, "--heads"))
    ids = tiny.token_ids(20) + engine.generate(tiny.token_ids(20), 40, ignore_eos=True)
    tiny.assert_near(engine.logits(ids, 59, prompt=True)[0], tiny.logits_of(relufy.load_model(path), ids)[-1])


@pytest.mark.parametrize(("fewest", "pruned"), [(8, True), (30, False)])
def test_only_a_long_turn_is_pruned_and_its_kv_cache_is_not_reused(long_context_model, monkeypatch, fewest, pruned):
    monkeypatch.setattr(lazy_prefill, "FEWEST", fewest)
    (lazy, prefills), (plain, _) = (
        conversation_with(long_context_model, lazy="1:1"),
        conversation_with(long_context_model),
    )
    for turn in TURNS:
        assert reply_text(lazy, turn) == reply_text(plain, turn)
        assert lazy._last_turn.pruned == pruned
    assert len(prefills[-1][0]) > 30 and (prefills[-1][1] == 0) == pruned


def test_a_full_context_drops_the_oldest_turns_and_an_oversized_message_keeps_the_history(checkpoint, monkeypatch):
    warnings = []
    monkeypatch.setattr("relufy.engine.text.chat.log.warning", warnings.append)
    conversation, prefills = conversation_with(checkpoint())
    with pytest.raises(relufy.UserError, match="past the context"):
        list(conversation.reply("#" * 96))
    for turn in ("first", *TURNS, "last"):
        list(conversation.reply(turn))
    text = tiny.make_tokenizer().decode(prefills[-1][0])
    assert text.startswith("<s>user: ") and "last" in text and "first" not in text and "forgotten" in warnings[0]


def test_the_end_of_turn_token_stops_a_reply_even_if_no_config_lists_it(checkpoint, tmp_path):
    folder, tokenizer = shutil.copytree(checkpoint(), tmp_path / "model"), tiny.make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>", "<end>"]})
    tokenizer.chat_template = "{% for m in messages %}<turn>{{ m.content }}<end>\n{% endfor %}"
    tokenizer.save_pretrained(folder)
    assert relufy.Engine.load(folder).manifest.stop_ids == [1, tokenizer.convert_tokens_to_ids("<end>")]


@pytest.mark.slow
def test_interactive_chat_in_a_terminal(long_context_model):
    keyboard, terminal = pty.openpty()
    pasted = "\x1b[200~a dog\nsat\x1b[201~"
    os.write(keyboard, f"cat\x01a \n\n{'#' * 400}\n{pasted}\n/clear\nthe\n\x04".encode())  # \x01 is Ctrl-A.
    options = ["--system", "big", "--max-new-tokens", "6", "--ignore-eos", "--backend", "reference"]
    command = [sys.executable, "-m", "relufy.cli", "run", long_context_model, *options]
    shown = subprocess.run(command, stdin=terminal, capture_output=True, check=True, timeout=120)
    for each in (keyboard, terminal):
        os.close(each)
    (first, _), (second, _) = (conversation_with(long_context_model, 6, "big") for _ in range(2))
    replies = [reply_text(each, turn) for each, turn in ((first, "a cat"), (first, "a dog\nsat"), (second, "the"))]
    assert re.search(".*".join(re.escape(f"{each}\n\n") for each in replies), shown.stdout.decode(), re.DOTALL)
    assert b"past the context" in shown.stderr and shown.stderr.count(b"is cut after") == 3


def test_the_system_prompt_survives_truncation_and_clearing(checkpoint):
    conversation, prefills = conversation_with(checkpoint(), system="big tree")
    for turn in ("first", *TURNS):
        list(conversation.reply(turn))
    conversation.clear()
    list(conversation.reply("a"))
    full, cleared = (tiny.make_tokenizer().decode(each[0]) for each in prefills[-2:])
    assert full.startswith("<s>system: big tree\nuser: ") and "first" not in full
    assert cleared == "<s>system: big tree\nuser: a\nassistant:"
