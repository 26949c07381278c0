"""What prefill costs on a GPU, in memory and in launches."""

import weakref
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from pretend_gpu import tensors_in, using_gpu
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import relufy
import tiny
from relufy.engine.memory import needs, working_bytes
from relufy.formats.packing import Packing
from relufy.formats.storage import metadata_of
from relufy.formats.weights import Matrix
from relufy.kernels import reference

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu
REAL = tiny.TRITON_DEVICE.type == "cuda"


class Peak(TorchDispatchMode):
    """Counts the most bytes that the tensors made inside held at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.bytes = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {tensor.untyped_storage() for tensor in tensors_in(args, kwargs)}
        self.alive |= {tensor.untyped_storage() for tensor in tensors_in(result)} - given
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.alive))
        return result


@pytest.fixture
def cudas_choice_of_attention(monkeypatch):
    """Use torch's plain attention wherever CUDA has no fused kernel, by the rules of its sdp_utils.cpp."""
    attend = functional.scaled_dot_product_attention

    def choose(queries, keys, values, attn_mask=None, **options):
        plain = queries.shape[3] % 8 or (attn_mask is not None and queries.shape[1] != keys.shape[1])
        with sdpa_kernel(SDPBackend.MATH) if plain else nullcontext():
            return attend(queries, keys, values, attn_mask, **options)

    if not REAL:
        monkeypatch.setattr(functional, "scaled_dot_product_attention", choose)


@pytest.mark.usefixtures("cudas_choice_of_attention")
@pytest.mark.parametrize(
    ("variant", "head_size", "dtype"),
    [("llama", 16, "float32"), ("llama", 16, "bfloat16"), ("llama", 18, "float32"), ("gemma2", 16, "float32")],
)
def test_a_full_context_stays_within_the_estimate(tmp_path, variant, head_size, dtype):
    sizes = {"head_dim": head_size, "max_position_embeddings": 1024, "num_attention_heads": 12}
    model, ids = tiny.make_model(tmp_path, variant, **sizes), tiny.token_ids(1024)
    with using_gpu():
        decoder = relufy.Engine.load(model, "cuda", dtype, "reference")._decoder
        with Peak() as peak:
            logits = decoder.prefill(ids).cpu()
    assert 0 < peak.bytes <= needs(metadata_of(str(model)), 1024, getattr(torch, dtype))["prefill"]
    if dtype == "float32":
        tiny.assert_near(logits, tiny.logits_of(relufy.load_model(model), ids)[-1], 1e-3)


def packed_product(inputs, outputs, in_out, unpack):
    """Multiply two tokens by a matrix of zeros in int8, on the GPU."""
    height, packing = (inputs, Packing(outputs)) if in_out else (outputs, Packing(inputs))
    stored = torch.zeros(1, packing.row_bytes, dtype=torch.uint8, device="cuda").expand(height, -1)
    cache = SimpleNamespace(keys=torch.zeros(1, device="cuda"))
    backend = reference.ReferenceBackend(SimpleNamespace(manifest=SimpleNamespace(config=None)), cache, unpack)
    backend.multiply(torch.zeros(2, inputs, device="cuda"), Matrix(stored, None, in_out, packing=packing))


def test_a_packed_7b_block_is_unpacked_in_a_few_slabs_that_the_estimate_counts(checkpoint):
    slabs = []
    with using_gpu(), Peak() as peak:
        for sizes in ((4096, 12288), (4096, 4096), (4096, 11008), (4096, 11008), (11008, 4096)):
            packed_product(*sizes, sizes[0] > 4096, lambda matrix, first, slab: slabs.append(slab.numel()))
    assert len(slabs) == 9 and sum(slabs) == 4096 * (12288 + 4096 + 3 * 11008)
    metadata = metadata_of(str(checkpoint()))
    config = replace(metadata.config, hidden_size=4096, intermediate_size=11008, heads=32, kv_heads=32, head_size=128)
    metadata = replace(metadata, config=config)
    # With so short a context, the slab is nearly all that prefill needs.
    prefill = needs(metadata, 16, torch.float32)["prefill"]
    assert 0.9 * prefill < peak.bytes <= prefill < working_bytes(metadata, 16, torch.float32)


def test_unpacking_in_torch_takes_less_than_another_slab():
    stored, packing, weights = tiny.random_packed(64, 4096, 4)
    slab = torch.empty(reference.GPU_SLAB // 4096, 4096)
    matrix = Matrix(stored.repeat(len(slab) // 64, 1), None, False, packing=packing)
    with Peak() as peak:
        reference.unpack_in_torch(matrix, 0, slab)
    assert peak.bytes < slab.nbytes / 2 and torch.equal(slab[-64:], weights)
