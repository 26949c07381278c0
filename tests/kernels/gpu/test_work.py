"""How the kernels' work grows, counted in the interpreter with the launch configurations of a GPU."""

import pytest
import torch

import relufy
import tiny
from relufy.formats.weights import Matrix

triton = pytest.importorskip("triton")
from triton.runtime.interpreter import InterpreterBuilder  # noqa: E402

from relufy.kernels.triton import gemm, input_sparse, output_sparse, tiles  # noqa: E402
from relufy.kernels.triton.backend import TritonBackend  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.skipif(tiny.TRITON_DEVICE.type != "cpu", reason="it needs the interpreter")]


@pytest.mark.parametrize(
    ("module", "decoder", "in_out", "tokens", "height"),
    [
        (input_sparse, "subnormal_levels", True, 1, 2048),
        (output_sparse, "subnormal_levels", False, 1, 64),
        (gemm, "decode_tile", True, 4, 2048),
    ],
    ids=["input-sparse", "output-sparse", "gemm"],
)
def test_the_trip_count_follows_the_live_rows(checkpoint, monkeypatch, module, decoder, in_out, tokens, height):
    weights = relufy.Engine.load(checkpoint(), backend="reference").model.weights
    backend, decode, steps = TritonBackend(weights, torch.float32, False, False), getattr(module, decoder), []
    backend.launcher._gpu = tiles.Gpu(cores=1, capability=8)
    monkeypatch.setattr(tiles, "for_rows", lambda matrix, outputs, _: [tiles.rows_tile(matrix, outputs, 1, 1, 2, 32)])
    monkeypatch.setattr(module, decoder, lambda *args: steps.append(1) or decode(*args))
    stored, packing, _ = tiny.random_packed(height, 256 if module is input_sparse else 32, 4)
    matrix, counts = Matrix(stored, packing, in_out=in_out), []
    for every in 1, 4:
        live = (torch.arange(height) % every == 0).repeat(tokens, 1)
        steps.clear()
        backend.linear(live.float() if in_out else torch.ones(1, 32), None, matrix, None, None if in_out else live)
        counts.append(len(steps))
    assert counts[0] == 4 * counts[1] > 0


def test_prefill_reads_the_kv_cache_once_for_each_tile_of_queries(tmp_path, monkeypatch):
    """So the bytes grow with the square of the prompt, and no faster."""
    path = tiny.make_model(tmp_path, num_hidden_layers=1, max_position_embeddings=256)
    engine, load, addresses = relufy.Engine.load(path, backend="triton"), InterpreterBuilder.create_masked_load, []
    config, rows = engine.manifest.config, 64

    def noting(self, pointers, mask, *args):
        addresses.append(torch.from_numpy(pointers.data[mask.data].astype("int64")))
        return load(self, pointers, mask, *args)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", noting)
    monkeypatch.setattr(tiles, "for_prefill_attention", lambda *_: {"ROWS": rows, "KEYS": 64})
    engine.generate(tiny.token_ids(160), 1)
    values, loaded = engine.cache.layer(0).values, torch.cat(addresses)
    read = ((loaded >= values.data_ptr()) & (loaded < values.data_ptr() + values.nbytes)).sum()
    tile = rows // (config.heads // config.kv_heads)
    positions = sum(min(first + tile, 160) for first in range(0, 160, tile))
    assert read == positions * config.kv_heads * config.head_size
