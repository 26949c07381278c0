from unittest.mock import patch

import pytest
import torch

import relufy
import tiny
from engines import decoded
from relufy.engine import replay


@pytest.mark.parametrize("variant", ["llama", "gpt2", "phi3"])
def test_replayed_steps_give_the_bits_of_eager_ones_while_the_cache_grows(checkpoint, variant, monkeypatch):
    monkeypatch.setattr(replay, "TABLE_STEP", 2)
    path, ids = checkpoint(variant, 1, activation="threshold"), tiny.token_ids(90)
    replaying, eager = (relufy.Engine.load(path) for _ in range(2))
    eager.runner, backend = eager.runner.eager, replaying.runner.eager.backend
    with patch.object(backend, "mlp", wraps=backend.mlp) as mlp:
        assert torch.equal(decoded(replaying, ids), decoded(eager, ids))
    # The block table is longer after every 32 tokens. Only then, and at first, may Python go through the two layers.
    assert 2 * 2 <= mlp.call_count <= 2 * 3
