import pytest
import torch

from relufy import onednn


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
@pytest.mark.parametrize("trained", [True, False])
def test_a_linear_gives_torchs_output_and_gradients(monkeypatch, trained):
    monkeypatch.setattr(onednn, "_is_amd_with_avx512", lambda: True)
    linear, x = torch.nn.Linear(300, 259), torch.randn(2, 7, 300, requires_grad=True)
    linear.weight.requires_grad_(trained)
    inputs, direction = [x, linear.bias, *[linear.weight] * trained], torch.randn(2, 7, 259)
    expected = linear(x)
    onednn.use_in_linears(linear)
    assert "forward" in vars(linear)
    found = linear(x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, direction) for output in (found, expected)))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_the_context_routes_large_linears_alone(monkeypatch):
    monkeypatch.setattr(onednn, "_is_amd_with_avx512", lambda: True)
    model, x = torch.nn.Sequential(torch.nn.Linear(300, 259), torch.nn.Linear(259, 3)), torch.randn(7, 300)
    routed, matmul = [], onednn.matmul
    monkeypatch.setattr(onednn, "matmul", lambda x, weight: routed.append(len(weight)) or matmul(x, weight))
    with onednn.InLinears():
        found = model(x)
    torch.testing.assert_close(found, model(x))
    assert routed == [259]
