"""The perplexity of a model with its blocks quantized and not trained: by round-to-nearest, and by GPTQ.

The first is the usual peer of `relufy compress`, and the second is what its training starts from.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import torch

from relufy import load_model
from relufy.calibration.pipeline.budget import round_to_nearest
from relufy.data.corpus import Corpus
from relufy.evaluation.compare import compare
from relufy.evaluation.scorers import through_transformers
from relufy.formats.storage import metadata_of
from relufy.formats.translate import describe, projection_weights
from relufy.hardware import Compute
from relufy.models.block import blocks_of
from relufy.progress import silent
from relufy.recipes.compress import STARTING_TOKENS
from relufy.training.dkm.student import starting_clusters


def quantize_with_gptq(model: Any, name: str, bits: int, windows: list[torch.Tensor], compute: Compute) -> None:
    """The matrices that `compress` keeps in int8 stay as they are."""
    layers, layouts = starting_clusters(name, bits, windows, compute, silent), describe(model, None).layouts
    for block, layer, layout in zip(blocks_of(model), layers, layouts, strict=True):
        for key, matrix in layer.items():
            parts = [block.weight(each) for each in block.projections(key)]
            weights = projection_weights(matrix.packed(matrix.parameters()).dequantize(), block, key, layout[key])
            for part, rounded in zip(parts, weights.split([len(part) for part in parts]), strict=True):
                part.copy_(rounded)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", required=True, help="the calibration text for GPTQ")
    parser.add_argument("--text", required=True, help="held-out text")
    parser.add_argument("--tokens", type=int, default=16384, help="of --text")
    parser.add_argument("--bits", type=int, default=3)
    parser.add_argument("--dtype", help="of GPTQ's matmuls")
    args = parser.parse_args()

    exact, compute = Compute.choose(dtype="float32"), Compute.choose(dtype=args.dtype)
    held_out = Corpus(metadata_of(args.model), [args.text], None, None).read("held-out", args.tokens, 0, exact, silent)
    windows = Corpus(metadata_of(args.model), [args.data], None, None).read(
        "train", STARTING_TOKENS, 0, compute, silent
    )

    def models() -> Iterator[tuple[str, Any]]:
        for block in blocks_of(model := load_model(args.model, dtype=torch.float32)):
            round_to_nearest(block, args.bits, 64)
        yield "Round-to-nearest in groups of 64", model
        quantize_with_gptq(
            model := load_model(args.model, dtype=torch.float32), args.model, args.bits, windows, compute
        )
        yield "GPTQ", model

    for name, model in models():
        print(
            f"{name}: {compare(through_transformers(model, exact), None, held_out, silent)['perplexity']:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
