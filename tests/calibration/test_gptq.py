import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import relufy
import tiny
from jobs import pipeline_for
from relufy.calibration.quantization import gptq
from relufy.calibration.quantization.blocks import site_hessians
from relufy.calibration.quantization.codebook import CODEBOOK
from relufy.calibration.quantization.gptq import Gptq
from relufy.formats.groups import to_int8

sizes = st.integers(1, 150)


def rounded(weights, sums, in_out):
    """[in, out] weights after a trip through 4 bits, in either layout, and their scales."""
    matrix = weights if in_out else weights.T
    stored = Gptq(sums, 1000).to_int4(matrix, in_out)
    found = stored.dequantize()
    scales = stored.weight.view(torch.float16).float().repeat_interleave(32, 1)[:, : matrix.shape[1]]
    return (found, scales) if in_out else (found.T, scales.T)


def correlated(inputs, tokens=2000):
    x = torch.randn(tokens, inputs) @ (torch.randn(inputs, inputs) / torch.arange(1, inputs + 1)[:, None])
    return x * torch.randn(inputs).exp()


@given(sizes, sizes, st.sampled_from([0, 1e-3, 1, 1e4]))
def test_int8_is_within_half_a_step(height, width, size):
    torch.manual_seed(height)
    weights = size * torch.randn(height, width)
    error = to_int8(weights).dequantize() - weights
    assert (error.abs() <= weights.abs().amax(1, keepdim=True) / 250 + 4e-6).all()


@given(sizes, sizes, st.booleans(), st.sampled_from([0, 1e-3, 1, 1e4]))
@pytest.mark.slow
def test_without_any_text_int4_takes_the_nearest_level(inputs, outputs, in_out, size):
    torch.manual_seed(inputs)
    weights = size * torch.randn(inputs, outputs)
    found, scales = rounded(weights, torch.zeros(inputs, inputs), in_out)
    least = (weights[..., None] - scales[..., None] * CODEBOOK).abs().amin(-1)
    torch.testing.assert_close((found - weights).abs(), least, rtol=0, atol=1e-5 * size)
    assert (found - weights).norm() <= 0.1 * weights.norm()


@pytest.mark.parametrize("in_out", [False, True])
def test_errors_are_passed_on_as_in_the_gptq_paper(monkeypatch, in_out):
    """The paper's rule, with an inverse at every step, gives the same codes under the same scales."""
    monkeypatch.setattr(gptq, "BLOCK", 16)
    torch.manual_seed(0)
    x, weights = correlated(50), torch.randn(50, 40)
    sums = x.T @ x
    found, scales = rounded(weights, sums, in_out)
    left, wanted = sums.diagonal().argsort(descending=True), weights.double()
    damped = (
        sums + (1.05 * (sums.diagonal() + 3 * 50 / 1000 * sums.diagonal().median()) - sums.diagonal()).diag()
    ).double()
    while len(left):
        options = scales[left[0], :, None].double() * CODEBOOK
        nearest = options.gather(1, (options - wanted[left[0], :, None]).abs().argmin(1, keepdim=True))[:, 0]
        torch.testing.assert_close(found[left[0]].double(), nearest)
        inverse = damped[left][:, left].inverse()
        wanted[left] -= inverse[0, :, None] / inverse[0, 0] * (wanted[left[0]] - nearest)
        left = left[1:]


@pytest.mark.parametrize("in_out", [False, True])
def test_compensation_halves_the_error_on_other_tokens(in_out):
    torch.manual_seed(0)
    (seen, unseen), weights = correlated(200).chunk(2), torch.randn(200, 96)
    plain, compensated = (rounded(weights, sums, in_out)[0] - weights for sums in (torch.eye(200), seen.T @ seen))
    assert (unseen @ compensated).square().sum() < (unseen @ plain).square().sum() / 2


def test_moments_that_rounding_left_indefinite_still_serve():
    torch.manual_seed(0)
    weights = torch.randn(2, 64)
    assert (rounded(weights, torch.tensor([[1, 1.1], [1.1, 1]]), True)[0] - weights).norm() < 0.2 * weights.norm()


def test_moments_are_of_the_inputs_with_their_zeros(checkpoint, monkeypatch, tmp_path):
    monkeypatch.setattr("relufy.calibration.gram.BAND", 50)
    model, ids, seen = relufy.load_model(checkpoint("llama", 1, activation="threshold")), tiny.token_ids(), []
    with model.model.layers[1].mlp.down_proj.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0][0])):
        tiny.logits_of(model, ids)
    pipeline = pipeline_for(checkpoint("llama", 1, activation="threshold"), tmp_path)
    found = pipeline.forward("any", [torch.tensor(ids)], lambda visit: {"down": site_hessians(visit)["down"].sums})
    assert (seen[0] == 0).float().mean() > 0.2
    tiny.assert_near(found.result(1)["down"][0], seen[0].T @ seen[0])


def test_rounding_keeps_to_the_threads_that_it_was_given():
    """In a process of its own, since it is Numba's first loop that would take every core."""
    program = (
        "import torch, numba; from relufy.calibration.quantization.gptq import Gptq; torch.set_num_threads(1);"
        "Gptq(torch.eye(32), 99).to_int4(torch.ones(4, 32), False);"
        "print(torch.get_num_threads(), numba.get_num_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1", "1"]
