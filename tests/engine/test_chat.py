import os
import pty
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest
import torch

import relufy
import tiny
from relufy.engine import lazy_prefill
from relufy.engine.chat import Conversation
from relufy.engine.sampler import Sampler

TURNS = ["the cat sat", "a dog", "and then"]


def conversation_with(path, count=4, **options):
    """With the prompt of each turn, and how much of it the cache held."""
    engine, prefills = relufy.Engine.load(path, **options), []
    prefill = engine._decoder.prefill

    def noting(ids, kept=0):
        prefills.append((ids, kept, (logits := prefill(ids, kept)).clone()))
        return logits

    engine._decoder.prefill = noting
    return Conversation(engine, count, Sampler(0, 1, 0, None), ignore_eos=True), prefills


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("roomy"), "gemma3", max_position_embeddings=400)


def test_later_turns_reuse_the_cache_and_give_what_transformers_gives_for_the_whole_chat(roomy):
    (conversation, prefills), messages = conversation_with(roomy), []
    for turn in TURNS:
        messages.append({"role": "user", "content": turn})
        reply = "".join(conversation.reply(turn))
        ids = tiny.make_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert prefills[-1][0] == ids
        tiny.assert_near(prefills[-1][2], tiny.logits_of(relufy.load_model(roomy), ids)[-1])
        messages.append({"role": "assistant", "content": reply.strip()})
    assert all(later[1] >= len(earlier[0]) for earlier, later in pairwise(prefills))


def test_a_reply_that_was_broken_off_leaves_the_cache_right(checkpoint):
    conversation, prefills = conversation_with(path := checkpoint("llama", 1, activation="threshold"))
    next(pieces := conversation.reply("a cat"))
    pieces.close()
    list(conversation.reply("a dog"))
    ids, kept, logits = prefills[-1]
    assert kept > 0
    tiny.assert_near(logits, tiny.logits_of(relufy.load_model(path), ids)[-1])


def test_what_skipped_heads_left_out_is_computed_again(predicted):
    engine = relufy.Engine.load(predicted("llama", 1, "--heads"))
    engine._decoder.cache.keys.fill_(torch.nan)
    ids = [5, 6, *engine.generate([5, 6], 12, ignore_eos=True)]
    assert 2 <= (kept := engine._decoder.reusable(13)) < 13
    assert engine._decoder.prefill([*ids, *range(9)], kept).isfinite().all()


def test_a_pruned_prompt_is_not_reused(roomy, monkeypatch):
    monkeypatch.setattr(lazy_prefill, "FEWEST", 8)
    replies = []
    for options in ({"lazy": "1:1"}, {}):
        conversation, prefills = conversation_with(roomy, **options)
        replies.append(["".join(conversation.reply(turn)) for turn in TURNS])
        assert bool(prefills) != bool(options)
    assert replies[0] == replies[1]


def test_a_full_context_forgets_the_oldest_turns_and_a_long_message_loses_nothing(checkpoint, monkeypatch):
    warnings = []
    monkeypatch.setattr("relufy.engine.chat.log.warning", warnings.append)
    conversation, prefills = conversation_with(checkpoint())
    with pytest.raises(relufy.UserError, match="past the context"):
        list(conversation.reply("#" * 96))
    for turn in ("first", *TURNS, "last"):
        list(conversation.reply(turn))
    text = tiny.make_tokenizer().decode(prefills[-1][0])
    assert text.startswith("<s>user: ") and "last" in text and "first" not in text and "forgotten" in warnings[0]


def test_the_token_that_closes_a_turn_stops_a_reply_though_no_config_names_it(checkpoint, tmp_path):
    folder, tokenizer = shutil.copytree(checkpoint(), tmp_path / "model"), tiny.make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>", "<end>"]})
    tokenizer.chat_template = "{% for m in messages %}<turn>{{ m.content }}<end>\n{% endfor %}"
    tokenizer.save_pretrained(folder)
    assert relufy.Engine.load(folder)._manifest.stop_ids == [1, tokenizer.convert_tokens_to_ids("<end>")]


@pytest.mark.slow
def test_a_terminal_holds_a_conversation(roomy):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"a cat\n\n{'#' * 400}\na dog\n\x04".encode())
    options = ["--chat", "--max-new-tokens", "4", "--ignore-eos", "--backend", "reference"]
    command = [sys.executable, "-m", "relufy.cli", "run", roomy, *options]
    shown = subprocess.run(command, stdin=terminal, capture_output=True, check=True, timeout=120)
    for each in (keyboard, terminal):
        os.close(each)
    conversation, _ = conversation_with(roomy)
    first, second = ("".join(conversation.reply(turn)) for turn in ("a cat", "a dog"))
    assert shown.stdout.decode() == f"> {first}\n\n> > > {second}\n\n> \n" and b"past the context" in shown.stderr
