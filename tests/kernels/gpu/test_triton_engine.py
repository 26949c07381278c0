from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import relufy
import tiny
from relufy.engine.decoder import Decoder

pytest.importorskip("triton")
from relufy.kernels.triton.launch import Launcher


@pytest.mark.triton
@pytest.mark.parametrize("stage", [1, 2])
def test_run_gives_the_tokens_of_the_reference(cli, checkpoint, tmp_path, stage):
    cli("export", checkpoint("llama", stage), "--out", tmp_path)
    command = ["run", tmp_path, "--prompt", "the cat sat", "--dtype", "float32", "--max-new-tokens", 5, "--ignore-eos"]
    for choice in ([], ["--temperature", 1, "--top-k", 20, "--seed", 0]):
        found, expected = (cli(*command, *choice, "--backend", backend) for backend in ("triton", "reference"))
        assert (found["backend"], found["token_ids"]) == ("triton", expected["token_ids"])


def recorded(step, device):
    """Stands in for a CUDA graph: it repeats the step's operations on the same tensors, and none of its Python."""
    calls, launch = [], Launcher._launch

    def again(function, args, kwargs, result):
        if torch.is_tensor(found := function(*args, **kwargs)) and found.data_ptr() != result.data_ptr():
            result.copy_(found)

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            calls.append(partial(again, function, args, kwargs or {}, result))
            return result

    with pytest.MonkeyPatch.context() as patch, Recorder():
        patch.setattr(Launcher, "_launch", lambda *args: calls.append(partial(launch, *args)))
        step()
    return lambda: [call() for call in calls]


@pytest.mark.triton
def test_graph_equals_eager(checkpoint, monkeypatch):
    """To the bit, since no sum depends on the order in which programs finish."""
    if tiny.TRITON_DEVICE.type == "cpu":
        monkeypatch.setattr("relufy.engine.graph.capture", recorded)
    graph = relufy.Engine.load(checkpoint("gpt_neox", 2), backend="triton")._decoder
    eager = Decoder(graph.weights, graph.cache, graph.backend)
    for length in (40, 3):
        graph.prefill(tiny.token_ids(length))
        expected = eager.decode(7, length).clone()
        graph.backend._logits.zero_()
        assert graph.decode_greedily(7, length) == expected[: graph.weights.manifest.usable_ids].argmax()
        assert torch.equal(graph.decode(7, length), expected)


@pytest.mark.parametrize("variant", ["llama", "falcon", "opt", "gemma2", "predicted"])
def test_a_step_is_the_same_work_at_every_position_and_never_waits_for_the_device(
    checkpoint, predicted, monkeypatch, variant
):
    """Which is what a CUDA graph needs of it."""
    work = []

    def outline(values):
        return [(value.shape, value.storage_offset()) if torch.is_tensor(value) else value for value in values]

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            work.append((function.overloadpacket.__name__, outline(args)))
            return function(*args, **kwargs or {})

    def launch(self, kernel, grid, choices, arguments):
        work.append(("kernel", kernel, grid(choices[0]), outline(arguments.values())))

    monkeypatch.setattr(Launcher, "_launch", launch)
    path = predicted("llama", 1, "--heads", "--look-ahead") if variant == "predicted" else checkpoint(variant, 2)
    decoder, steps = relufy.Engine.load(path, backend="triton")._decoder, []
    for token, position in ((5, 1), (9, 70)):
        decoder.decode(token, position)
        work.clear()
        with Recorder():
            decoder._captured()
        steps.append(work.copy())
    names = [name for name, *_ in steps[0]]
    allowed = {"kernel", "index_select", "_to_copy", "add_", "clone", "select", "slice", "argmax"}
    if variant == "predicted":
        allowed |= {"sub", "le", "bitwise_or", "remainder", "index_copy_", "add", "where"}
    elif variant == "gemma2":  # its further norms and its cap
        allowed |= {"mul_", "zeros_like", "pow", "mean", "rsqrt", "mul", "div", "tanh", "_fused_rms_norm"}
    else:
        assert names.count("kernel") == 2 * 6 + 1
    assert steps[0] == steps[1] and names[-1] == "argmax" and set(names) <= allowed
