from unittest.mock import patch

import pytest
import torch

import relufy
import tiny
from engines import decoded


@pytest.mark.parametrize("variant", ["llama", "gpt2", "phi3"])
def test_replayed_steps_give_the_bits_of_eager_ones_while_the_cache_grows(checkpoint, variant):
    path, ids = checkpoint(variant, 1, activation="threshold"), tiny.token_ids(90)
    replaying, eager = (relufy.Engine.load(path) for _ in range(2))
    eager.runner, backend = eager.runner.eager, replaying.runner.eager.backend
    with patch.object(backend, "mlp", wraps=backend.mlp) as mlp:
        assert torch.equal(decoded(replaying, ids), decoded(eager, ids))
    # Python goes through the two layers at first, and then only when the cache has grown.
    assert 2 * 2 <= mlp.call_count <= 2 * 4
