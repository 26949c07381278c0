"""What prefill costs on a GPU, in memory and in launches."""

import weakref
from dataclasses import replace

import pytest
import torch
from pretend_gpu import tensors_in, using_gpu
from torch.utils._python_dispatch import TorchDispatchMode

import relufy
import tiny
from relufy.engine.cache.memory import needs, size_cache
from relufy.engine.options import RuntimeOptions
from relufy.formats.storage import metadata_of
from relufy.formats.weight_formats import Int8
from relufy.formats.weights import Matrix
from relufy.models.spec import AttentionSpec, LayerSpec, MlpSpec

pytest.importorskip("triton")
from relufy.kernels.triton import prefill
from relufy.kernels.triton.launch import Launcher

pytestmark = pytest.mark.gpu
REAL = tiny.TRITON_DEVICE.type == "cuda"


class Peak(TorchDispatchMode):
    """Tracks the peak memory of the tensors that are created inside it."""

    def __init__(self):
        super().__init__()
        self.alive, self.bytes = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {tensor.untyped_storage() for tensor in tensors_in(args, kwargs)}
        self.alive |= {tensor.untyped_storage() for tensor in tensors_in(result)} - given
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.alive))
        return result


@pytest.mark.parametrize(
    ("variant", "head_size", "dtype"),
    [("llama", 16, "float32"), ("llama", 16, "bfloat16"), ("llama", 18, "float32"), ("gemma2", 16, "float32")],
)
def test_a_full_context_stays_within_the_estimate(tmp_path, monkeypatch, variant, head_size, dtype):
    sizes = {"head_dim": head_size, "max_position_embeddings": 1024, "num_attention_heads": 12}
    model, ids = tiny.make_model(tmp_path, variant, **sizes), tiny.token_ids(1024)
    if not REAL:  # The interpreter would take an hour over the kernels, and they allocate nothing.
        monkeypatch.setattr(Launcher, "_launch", lambda *_: None)
    with using_gpu():
        engine = relufy.Engine.load(model, "cuda", dtype, "triton", max_sequences=1)
        with Peak() as peak:
            sequence = engine.add_scoring(ids, 512)
            engine.step(), engine.step(), engine.step()
    estimate = needs(metadata_of(str(model)), engine.options, getattr(torch, dtype), 1024, 1024)
    assert sequence.finish_reason and 0 < peak.bytes <= sum(estimate.values()) - estimate["the weights"]
    if REAL and dtype == "float32":
        tiny.assert_near(sequence.logits, tiny.logits_of(relufy.load_model(model), ids)[512:], 1e-3)


@pytest.fixture
def llama_7b(checkpoint):
    metadata = metadata_of(str(checkpoint()))
    sizes = {"hidden_size": 4096, "heads": 32, "kv_heads": 32, "head_size": 128}
    return replace(
        metadata,
        config=replace(
            metadata.config, **sizes, specs=32 * (LayerSpec(AttentionSpec(), MlpSpec(11008)),), context=1 << 20
        ),
        weight_bytes=14 * 10**9,
    )


def test_a_packed_7b_block_is_unpacked_in_a_few_slabs_that_the_estimate_counts(llama_7b):
    slabs = []
    with using_gpu(), Peak() as peak:
        for inputs, outputs in ((4096, 12288), (4096, 4096), (4096, 11008), (4096, 11008), (11008, 4096)):
            height, packing = (inputs, Int8(outputs)) if inputs > 4096 else (outputs, Int8(inputs))
            stored = torch.zeros(1, packing.row_bytes, dtype=torch.uint8, device="cuda").expand(height, -1)
            matrix, x = Matrix(stored, packing, in_out=inputs > 4096), torch.zeros(2, inputs, device="cuda")
            prefill.multiply(x, matrix, lambda matrix, first, slab: slabs.append(slab.numel()))
    assert len(slabs) == 9 and sum(slabs) == 4096 * (12288 + 4096 + 3 * 11008)
    # With so short a context, the slab is nearly all that a step needs.
    step = needs(llama_7b, RuntimeOptions(max_sequences=1), torch.float32, 16, 16)["a step"]
    assert 0.9 * step < peak.bytes <= step


def test_the_default_context_is_cut_to_what_the_gpu_holds_but_a_given_one_is_not(llama_7b, monkeypatch):
    warnings, gpu = [], torch.device("cuda")
    monkeypatch.setattr("relufy.engine.cache.memory.free_memory", lambda _: 80 * 10**9)
    monkeypatch.setattr("relufy.engine.cache.memory.log.warning", warnings.append)
    # A token takes half a MiB, so 66 GB could hold 126,000.
    context, tokens = size_cache(llama_7b, RuntimeOptions(), torch.bfloat16, gpu)
    assert 60_000 < context == tokens < 110_000 and f"{context:,} tokens" in warnings.pop()
    assert size_cache(llama_7b, RuntimeOptions(max_context=1000), torch.bfloat16, gpu) == (1000, 32_000)
    assert size_cache(llama_7b, RuntimeOptions(max_context=500_000), torch.bfloat16, gpu) == (500_000, 500_000)
    assert not warnings
