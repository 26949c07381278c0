"""Commands upload a model to a GPU once if it fits there, and stream it if it does not."""

from dataclasses import replace

import pytest
import torch
from pretend_gpu import GPU, pretending
from torch.nn import functional

import relufy
from jobs import pipeline_for
from relufy.data.sampler import Request, sample_with_transformers
from relufy.hardware import Compute

pytest.importorskip("triton")


def run_with_free_memory(cli, free, *command):
    """Return the command's result, and the bytes of each upload."""
    with pretending() as gpu, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (free, free))
        return cli(*command, "--device", "cuda", "--dtype", "float32"), gpu.uploads


@pytest.mark.parametrize("name", ["evaluate", "measure-sparsity"])
def test_a_model_is_uploaded_once_if_it_fits(cli, checkpoint, text_file, name):
    model, comparing = checkpoint(), name == "evaluate"
    command = [name, model, "--data", text_file, "--seq-len", 64, "--tokens", 128 if comparing else 1100]
    command += ["--baseline", checkpoint("llama", 1)] if comparing else []
    size = sum(each.nbytes for each in relufy.load_model(model).parameters()) * (2 if comparing else 1)
    (resident, few), (streamed, many) = (run_with_free_memory(cli, free, *command) for free in (10**9, size))
    assert resident == streamed and size <= sum(few) < 1.1 * size and sum(many) >= 2 * size


def test_sampling_and_scoring_avoid_cudnn_attention(cli, checkpoint, text_file, monkeypatch):
    attend, allowed = functional.scaled_dot_product_attention, []

    def watching(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    model = checkpoint()
    monkeypatch.setattr(functional, "scaled_dot_product_attention", watching)
    sample_with_transformers(relufy.load_model(model), [Request([5], 3, "seed")], lambda done: None)
    assert allowed == 4 * [False]
    cli("evaluate", model, "--data", text_file, "--tokens", 64)
    assert len(allowed) > 4 and not any(allowed) and torch.backends.cuda.cudnn_sdp_enabled()


def test_calibrations_head_is_uploaded_once_if_it_fits(checkpoint, tmp_path, monkeypatch):
    pipeline = replace(pipeline_for(checkpoint(), tmp_path), compute=Compute(GPU, torch.float32))
    size = relufy.load_model(checkpoint()).get_output_embeddings().weight.nbytes
    states = torch.randn(300, pipeline.source.family.config.hidden_size, generator=torch.Generator().manual_seed(0))
    gradients, uploads = [], []
    for free in 10**9, size:
        with pretending() as gpu, monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "mem_get_info", lambda device, free=free: (free, free))
            gradients.append(pipeline.head().fisher_gradient(states))
        uploads.append(gpu.uploads.count(size))
    assert uploads == [1, 4] and torch.equal(*gradients)  # Two chunks, each forward and backward.
