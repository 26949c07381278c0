import json
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from jobs import metrics
from relufy.data import shuffling
from relufy.data.readers import Piece
from relufy.data.shuffling import shuffled


def regrouped(pieces):
    return "".join(piece.content + "|" * piece.ends_document for piece in pieces).split("|")


@given(st.lists(st.integers(1, 6), max_size=30), st.integers(1, 3000), st.integers(0, 9))
def test_every_document_appears_once_and_contiguously(lengths, block, seed):
    pieces = [Piece(f"{row}.{part} ", part == count - 1) for row, count in enumerate(lengths) for part in range(count)]
    with patch.object(shuffling, "BLOCK_CHARS", block):
        found = list(shuffled(iter(pieces), seed))
        assert found == list(shuffled(iter(pieces), seed))
    assert sorted(regrouped(found)) == sorted(regrouped(pieces))


def test_it_reads_one_block_ahead_of_an_endless_file():
    def endless():
        while True:
            read.append(None)
            yield Piece("x" * 10_000, len(read) % 3 == 0)

    read = []
    next(shuffled(endless(), 0))
    assert len(read) * 10_000 <= shuffling.BLOCK_CHARS


def test_a_sorted_file_is_mixed_from_the_first_steps(cli, checkpoint, tmp_path):
    """The model is untrained, so the loss of a batch reveals which kind of row it contains."""
    rows = ["#" * 15] * 300 + ["the cat sat on the big mat and then the dog ran under a tree"] * 300
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    command = ["finetune", checkpoint("llama", 1), "--data", tmp_path / "rows.jsonl", "--tokens", 512, "--lr", 1e-12]
    command += ["--seq-len", 16, "--batch-tokens", 64, "--set", "held_out_tokens=0"]
    losses = {}
    for name, options in {"sorted": ["--set", "shuffle=false"], "a": [], "b": ["--seed", 1]}.items():
        cli(*command, *options, "--out", tmp_path / name)
        losses[name] = [round(loss, 3) for loss in metrics(tmp_path / name, "loss")]
    assert len(set(losses["sorted"])) == 1 and len(set(losses["a"])) > 4 and losses["a"] != losses["b"]
