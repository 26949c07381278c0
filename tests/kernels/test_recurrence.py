"""The recurrent kernels against the reference, for any sizes, batch and snapshots."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from relufy.formats.weights import Recurrence
from relufy.jit import share_threads_with_numba
from relufy.kernels.batch import NO_SNAPSHOT
from relufy.kernels.cpu.arguments import NO_TAPE, make_scratch
from relufy.kernels.cpu.recurrence import make_buffers, recurrence, recurrent_arguments
from relufy.kernels.recurrence import recurrent_mixer
from relufy.models.spec import GATED_DELTA_NET, MAMBA2, SHORT_CONV, RecurrentSpec


@st.composite
def specs(draw):
    kind, conv_size = draw(st.sampled_from([MAMBA2, GATED_DELTA_NET, SHORT_CONV])), draw(st.integers(2, 5))
    if kind == SHORT_CONV:
        return RecurrentSpec(kind, conv_size, 1, draw(st.integers(1, 600)))
    groups, per_group = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    value_size, key_size = draw(st.integers(2, 70)), draw(st.integers(2, 40))
    return RecurrentSpec(kind, conv_size, groups * per_group, value_size, groups, key_size, 1e-2)


def on_cpu(spec, weights, projected, table, states):
    scratch, buffers = make_scratch(8, 8, share_threads_with_numba(), False, 1), make_buffers(spec, projected.numpy())
    recurrence(NO_TAPE, recurrent_arguments(spec, weights, scratch.team), table.numpy(), states.numpy(), buffers)
    return torch.from_numpy(buffers.mixed)


@settings(max_examples=60)
@given(spec=specs(), lengths=st.lists(st.integers(1, 70), min_size=1, max_size=3), seed=st.integers(0, 99))
def test_outputs_states_and_snapshots_match_the_reference(spec, lengths, seed):
    torch.manual_seed(seed)
    heads = [torch.randn(spec.heads), -torch.rand(spec.heads), torch.randn(spec.heads)]
    conv = torch.randn(spec.conv_size, spec.conv_channels), torch.randn(spec.conv_channels)
    weights, count = Recurrence(*conv, *heads, torch.randn(spec.width)), len(lengths)
    rows = []
    for slot, length in enumerate(lengths):
        for at in range(length):
            rows.append((slot, count + slot if at == seed % length else NO_SNAPSHOT, length * (not at), len(rows)))
    # The backends order a state differently, so a second step reads each state and each snapshot.
    tables = rows, [(slot, NO_SNAPSHOT, 1, slot) for slot in range(2 * count)]
    steps = [
        (torch.randn(len(each), spec.projected_width), torch.from_numpy(np.array(each, np.int32))) for each in tables
    ]

    def outputs(mixer):
        states = torch.cat([torch.zeros(count, spec.state_size), torch.full((count, spec.state_size), torch.nan)])
        return torch.cat([mixer(spec, weights, projected.clone(), table, states) for projected, table in steps])

    tiny.assert_near(outputs(on_cpu), outputs(recurrent_mixer))


def test_a_short_convolution_by_hand():
    spec, states = RecurrentSpec(SHORT_CONV, 2, 1, 1), torch.zeros(1, 32)
    weights = Recurrence(torch.tensor([[10.0], [1.0]]), torch.tensor([0.5]), *torch.empty(4, 0))
    projected = torch.tensor([[1.0, 2.0, 3.0], [4.0, 1.0, 2.0]])  # The value, the output gate and the input gate.
    table = torch.tensor([[0, NO_SNAPSHOT, 2, 0], [0, NO_SNAPSHOT, 0, 1]], dtype=torch.int32)
    assert on_cpu(spec, weights, projected, table, states).flatten().tolist() == pytest.approx([7.0, 38.5])
