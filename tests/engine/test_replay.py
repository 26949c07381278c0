from dataclasses import dataclass, fields, replace
from unittest.mock import patch

import pytest
import torch

import relufy
import tiny
from engines import decoded
from relufy.engine import replay
from relufy.engine.model_runner import ModelRunner
from relufy.formats.storage import open_weights
from relufy.formats.weights import Layer
from relufy.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelConfig


@pytest.mark.parametrize(("variant", "stage"), [("llama", 1), ("gpt2", 1), ("phi3", 1), ("phi3", 2)])
def test_replayed_steps_match_eager_ones_bitwise_while_the_cache_grows(checkpoint, variant, stage, monkeypatch):
    monkeypatch.setattr(replay, "TABLE_STEP", 2)
    path, ids = checkpoint(variant, stage, activation="relu" if stage == 2 else "threshold"), tiny.token_ids(90)
    replaying, eager = (relufy.Engine.load(path) for _ in range(2))
    eager.runner, backend = eager.runner.eager, replaying.runner.eager.backend
    with patch.object(backend, "mlp", wraps=backend.mlp) as mlp:
        assert torch.equal(decoded(replaying, ids), decoded(eager, ids))
    # The block table grows every 32 tokens. Only those steps and the first may run the two layers in Python.
    assert 2 * 2 <= mlp.call_count <= 2 * 3


def test_every_field_is_either_replayable_or_known_to_need_torch():
    """If this fails for a new field, list it here, or in REPLAYABLE_FIELDS if it adds no torch op between kernels."""
    needs_torch = {
        ModelConfig: {"parallel_residual", "post_norm", "output_norms", "projection_norms", "query_beta"},
        LayerSpec: {"per_layer_input"},
        AttentionSpec: {"values_from_keys", "kv_source"},
        MlpSpec: {"side_size"},
        Layer: {"q_proj_norm", "k_proj_norm", "after_attention_norm", "after_mlp_norm"},
    }
    # Gemma 4 needs torch for its output norms anyway.
    needs_torch[ModelConfig] |= {"full_kv_heads", "full_head_size", "value_norms", "per_layer_size", "layer_scales"}
    needs_torch[Layer] |= {"per_layer_gate", "per_layer_out", "per_layer_norm", "scale", "expert_scales", "side_norm"}
    needs_torch[Layer] |= {"side_gate", "side_up", "side_down", "after_side_norm", "after_experts_norm"}
    for kind, allowed in replay.REPLAYABLE_FIELDS.items():
        assert {field.name for field in fields(kind)} ^ allowed == needs_torch.get(kind, set())


def test_a_new_field_disables_replay_unless_it_has_its_default(checkpoint, monkeypatch):
    @dataclass(frozen=True)
    class Extended(Layer):
        gain: float = 1.0

    def with_gain(gain):
        return replace(weights, layers=[weights.layers[0], Extended(**vars(weights.layers[1]), gain=gain)])

    weights = open_weights(str(checkpoint()), torch.device("cpu"))
    assert replay.can_replay(weights) and not replay.can_replay(with_gain(1.0))  # The class itself is unknown.
    monkeypatch.setitem(replay.REPLAYABLE_FIELDS, Extended, replay.REPLAYABLE_FIELDS[Layer])
    assert replay.can_replay(with_gain(1.0)) and not replay.can_replay(with_gain(2.0))


@pytest.mark.parametrize("operation", [lambda qkv: qkv.mul_(2), lambda qkv: qkv[list(range(len(qkv)))]])
def test_a_new_torch_op_between_kernels_is_never_skipped(checkpoint, monkeypatch, operation):
    qkv, ids = ModelRunner.qkv, tiny.token_ids(8)
    monkeypatch.setattr(ModelRunner, "qkv", lambda *args: operation(qkv(*args)))
    replaying, eager = (relufy.Engine.load(checkpoint()) for _ in range(2))
    eager.runner = eager.runner.eager
    assert torch.equal(decoded(replaying, ids), decoded(eager, ids))


@pytest.mark.parametrize("variant", tiny.VARIANTS | tiny.AWKWARD | tiny.RECENT)
def test_a_model_on_the_allow_list_is_really_replayed(checkpoint, variant):
    engine = relufy.Engine.load(checkpoint(variant))
    if replay.can_replay(engine.model.weights):
        backend = engine.runner.eager.backend
        with patch.object(backend, "mlp", wraps=backend.mlp) as mlp:
            decoded(engine, tiny.token_ids(6))
        assert mlp.call_count <= 2  # At most one of the six steps runs the two layers in Python.
    else:
        assert isinstance(engine.runner, ModelRunner)
