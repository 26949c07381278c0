from dataclasses import replace
from functools import partial

import pytest
import torch
from pretend_gpu import tensors_in
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import relufy
import tiny
from engines import batch_at
from relufy.engine.sampling.params import SamplingParams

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
    """Emulate a CUDA graph: repeat the step's ops on the same tensors, without its Python code."""
    calls, launch = [], Launcher._launch

    def again(function, args, kwargs, result):
        for found, kept in zip(tensors_in(function(*args, **kwargs)), tensors_in(result), strict=True):
            if found.data_ptr() != kept.data_ptr():
                kept.copy_(found)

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
    """Results match bitwise, because no sum depends on the order in which programs finish. The cache grows midway."""
    if tiny.TRITON_DEVICE.type == "cpu":
        monkeypatch.setattr("relufy.engine.graph.capture", recorded)
    engine, graphs = relufy.Engine.load(checkpoint("gpt_neox", 2), backend="triton"), []
    run = engine.runner.run

    def comparing(chunks, cache):
        found = run(chunks, cache).clone()
        if all(each.decoded for each in chunks):
            graphs.append(engine.runner._graphs[(size := 4 if len(chunks) == 3 else len(chunks)), False])
            assert torch.equal(found, engine.runner.eager.run((chunks + chunks[-1:])[:size], cache)[: len(chunks)])
        return found

    engine.runner.run = comparing
    plans = (45, 8), (3, 6), (5, 2)
    requests = [
        engine.add_request(tiny.token_ids(length), SamplingParams(new, ignore_eos=True)) for length, new in plans
    ]
    engine.run_until(lambda: requests[2].finish_reason)
    engine.step(), engine.step()
    engine.cache.pools[0]._grow()
    engine.wait(requests)
    # Three sequences take a step. Two take two steps before the cache moves and two after, and then one takes two.
    assert [graphs.index(each) for each in graphs] == [0, 1, 1, 3, 3, 5, 5]


@pytest.mark.triton
def test_a_graph_follows_the_router_and_a_batch_too_large_for_one_goes_without(checkpoint, monkeypatch):
    if tiny.TRITON_DEVICE.type == "cpu":
        monkeypatch.setattr("relufy.engine.graph.capture", recorded)
    path = checkpoint("mixtral", 1, False, "threshold")
    engine, reference = (relufy.Engine.load(path, backend=name, dtype="float32") for name in ("triton", "reference"))
    for count, new in (1, 4), (2, 3), (5, 2):
        prompts = [tiny.token_ids(35, seed) for seed in range(count)]
        assert engine.generate_batch(prompts, new) == reference.generate_batch(prompts, new)
        assert (count, False) in engine.runner._graphs if count < 5 else (8, False) not in engine.runner._graphs


@pytest.mark.parametrize(
    "variant", ["llama", "falcon", "opt", "gemma2", "granitemoeshared", "predicted", "predicted experts"]
)
@pytest.mark.parametrize("size", [1, 4])
def test_a_step_is_the_same_work_at_every_position_and_never_waits_for_the_device(
    checkpoint, predicted, monkeypatch, variant, size
):
    """CUDA graph capture requires both properties."""
    work = []

    def outline(values):
        return tree_map_only(torch.Tensor, lambda tensor: (tensor.shape, tensor.storage_offset()), list(values))

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            work.append((function.overloadpacket.__name__, outline(args)))
            return function(*args, **kwargs or {})

    def launch(self, kernel, grid, tile, arguments):
        work.append(("kernel", kernel, grid, outline(arguments.values())))

    monkeypatch.setattr(Launcher, "_launch", launch)
    base = {"predicted": "llama", "predicted experts": "granitemoeshared"}.get(variant)
    path = predicted(base, 1, "--heads", "--look-ahead") if base else checkpoint(variant, 2)
    engine, steps = relufy.Engine.load(path, backend="triton"), []
    for position in (2, 1, 70):  # The first is a warm-up that decodes, as before a capture.
        batch, _, cache = batch_at(engine.model.weights, *size * [[position]])
        tables = {window: torch.zeros_like(each[:, :1]).repeat(1, 6) for window, each in batch.block_tables.items()}
        for pool in cache.pools.values():
            pool._grow()
        work.clear()
        with Recorder():
            engine.runner.eager.forward(replace(batch, block_tables=tables), cache)
        steps.append(work.copy())
    names = [name for name, *_ in steps[1]]
    assert steps[1] == steps[2] and not {
        "_local_scalar_dense",
        "nonzero",
        "index",
        "lift_fresh",
        "masked_select",
    } & set(names)
    if size == 1 and not base:
        layer = engine.model.weights.layers[0]  # At stage 2, a bypass and a rotation each take a launch.
        per_layer = (8 if variant in tiny.MIXTURES else 6 + bool(layer.up)) + bool(layer.bypass) + bool(layer.rotation)
        assert names.count("kernel") == 2 * per_layer + 1
