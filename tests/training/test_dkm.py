import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from relufy.calibration.quantization.gptq import Gptq
from relufy.training.dkm.kmeans import ITERATIONS, soft_weights
from relufy.training.dkm.matrix import ClusteredMatrix


def naive_dkm(weights, centroids, temperature):
    """As the paper has it, with the whole attention map."""
    flat = weights.reshape(-1, 1)
    for _ in range(ITERATIONS):
        attention = torch.softmax(-((flat - centroids) ** 2) / temperature, dim=1)
        centroids = (attention.T @ flat)[:, 0] / attention.sum(0)
    return (torch.softmax(-((flat - centroids) ** 2) / temperature, dim=1) @ centroids).view_as(weights)


@settings(max_examples=30)
@given(st.integers(20, 60), st.integers(20, 90), st.integers(2, 4), st.sampled_from([0.01, 0.05, 0.3]), st.booleans())
def test_values_and_gradients_match_naive_dkm(rows, columns, bits, temperature, autocast):
    torch.manual_seed(rows)
    tensors = torch.randn(rows, columns).bfloat16().float(), torch.randn(rows), torch.randn(columns)
    centroids, incoming = torch.linspace(-1.8, 1.8, 2**bits), torch.randn(rows, columns)
    ours, theirs = (
        [each.to(kind, copy=True).requires_grad_() for each in tensors] for kind in (torch.float32, torch.float64)
    )
    with torch.autocast("cpu", enabled=autocast):
        found = soft_weights(*ours, centroids, temperature)
    expected = naive_dkm(theirs[0], centroids.double(), temperature) * theirs[1].outer(theirs[2])
    tiny.assert_near(found.double(), expected, 1e-5)
    found.backward(incoming)
    expected.backward(incoming.double())
    for own, naive in zip(ours, theirs, strict=True):
        tiny.assert_near(own.grad.double(), naive.grad, 1e-4)


def test_the_backward_pass_keeps_nothing_but_its_arguments():
    arguments, kept = (
        (torch.randn(64, 64, requires_grad=True), torch.ones(64), torch.ones(64), torch.linspace(-2, 2, 8)),
        [],
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.data_ptr()), lambda _: None):
        soft_weights(*arguments, 0.01)
    assert kept == [each.data_ptr() for each in arguments]


def clustered(matrix, x, in_out=False, bits=3):
    moments = x.T @ x
    return ClusteredMatrix(matrix, in_out, bits, moments.diagonal(), Gptq(moments, len(x)))


def hardened(matrix):
    return matrix.packed(matrix.parameters()).dequantize()


@pytest.mark.parametrize(("bits", "least"), [(2, 0.1175), (3, 0.03454), (4, 0.009497)])
def test_gaussian_weights_start_near_the_error_of_max_s_quantiser(bits, least):
    torch.manual_seed(0)
    weights = torch.randn(64, 1024)
    found = hardened(clustered(weights, torch.eye(1024), bits=bits))
    assert (found - weights).square().mean().item() == pytest.approx(least, rel=0.12)


@pytest.mark.parametrize("in_out", [False, True])
def test_the_start_makes_up_for_its_errors_and_the_cold_mix_is_what_is_stored(in_out):
    torch.manual_seed(0)
    x, weights = torch.randn(4000, 40) @ torch.randn(40, 150), torch.randn(150, 70) * torch.rand(70)
    stored = weights if in_out else weights.T.contiguous()

    def error(matrix):
        return (x @ ((matrix if in_out else matrix.T) - weights)).square().mean()

    matrix, plain = clustered(stored, x, in_out), clustered(stored, torch.eye(150), in_out)
    assert error(hardened(matrix)) < 0.5 * error(hardened(plain))
    assert (matrix(1.0) - hardened(matrix)).norm() < 0.01 * weights.norm()


def test_a_matrix_of_zeros_stays_so():
    assert not hardened(clustered(torch.zeros(8, 40), torch.eye(40))).any()


def test_the_benchmark_counts_naive_dkms_attention_maps():
    script = Path(__file__).parents[2] / "scripts/dkm_memory.py"
    found = json.loads(subprocess.check_output([sys.executable, script, "--size", "64"]))
    assert found["naive"]["besides_weights"] > (ITERATIONS + 1) * 64 * 64 * 8 * 4
    assert found["relufy"]["besides_weights"] == 2 * 64 * 4 + 8 * 4
