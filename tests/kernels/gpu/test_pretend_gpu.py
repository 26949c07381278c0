"""The fake GPU rejects what CUDA rejects, and allows what CUDA allows."""

import pytest
import torch
from pretend_gpu import pretending, using_gpu

import tiny

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(tiny.TRITON_DEVICE.type == "cuda", reason="there is a real one")

REFUSED = {
    "sum": lambda gpu, cpu: gpu + cpu,
    "view": lambda gpu, cpu: gpu[None].T.data @ cpu[None],
    "list": lambda gpu, cpu: torch.cat([gpu, cpu]),
    "module": lambda gpu, cpu: torch.nn.Linear(3, 3).to("cuda")(cpu),
    "index on the GPU": lambda gpu, cpu: cpu[gpu.long()],
    "scattered values": lambda gpu, cpu: gpu.__setitem__(cpu.long(), cpu),
    "scalar changed in place": lambda gpu, cpu: cpu.sum().add_(gpu.sum()),
    "numpy": lambda gpu, cpu: gpu.numpy(),
    "generator": lambda gpu, cpu: torch.rand(3, device="cuda", generator=torch.Generator()),
}
ALLOWED = {
    "scalar": lambda gpu, cpu: gpu * cpu.sum(),
    "index on the CPU": lambda gpu, cpu: gpu[cpu.long()],
    "copy": lambda gpu, cpu: gpu.copy_(cpu),
    "moved": lambda gpu, cpu: gpu + cpu.to(gpu.device) + cpu.to(gpu) + torch.as_tensor(cpu, device="cuda"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_it_refuses(case):
    with pretending(), pytest.raises((RuntimeError, TypeError), match=r"GPU|another device"):
        REFUSED[case](torch.ones(3, device="cuda"), torch.ones(3))


@pytest.mark.parametrize("case", ALLOWED)
def test_it_allows(case):
    with pretending():
        cpu = torch.ones(3)
        result = ALLOWED[case](torch.ones(3, device="cuda"), cpu)
        assert result.is_cuda and not cpu.is_cuda and result.cpu().numpy().shape == (3,)


def test_a_command_that_leaves_its_token_ids_on_the_cpu_fails(cli, checkpoint, text_file):
    class Forgetful(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            forgotten = function is torch.Tensor.to and args[0].dtype == torch.int64
            return args[0] if forgotten else function(*args, **kwargs or {})

    model = checkpoint()
    with pretending(), Forgetful(), pytest.raises(RuntimeError, match="embedding mixes"):
        cli("measure-sparsity", model, "--data", text_file, "--tokens", 200, "--device", "cuda")


def test_a_command_that_stays_on_the_cpu_fails(cli, checkpoint, text_file):
    model = checkpoint()
    with pytest.raises(AssertionError, match="Nothing ran on the GPU"), using_gpu():
        cli("measure-sparsity", model, "--data", text_file, "--tokens", 200, "--device", "cpu")


WAITING = {
    "value": lambda gpu, cpu: bool(gpu[0]),
    "download": lambda gpu, cpu: gpu.cpu(),
    "shape from values": lambda gpu, cpu: gpu[gpu > 0],
    "list of indices": lambda gpu, cpu: gpu[[0, 2]],
    "new tensor": lambda gpu, cpu: torch.tensor([1], device="cuda"),
    "pageable upload": lambda gpu, cpu: cpu.to("cuda", non_blocking=True),
    "blocking upload": lambda gpu, cpu: gpu.copy_(cpu.pin_memory()),
    "stream": lambda gpu, cpu: torch.cuda.current_stream().synchronize(),
}


@pytest.mark.parametrize("case", WAITING)
def test_it_counts_a_sync(case):
    with pretending() as fake:
        gpu, cpu = torch.ones(3, device="cuda"), torch.ones(3)
        gpu[gpu.long()].copy_(cpu.pin_memory(), non_blocking=True)
        assert not fake.syncs
        WAITING[case](gpu, cpu)
    assert len(fake.syncs) == 1
