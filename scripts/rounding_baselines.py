"""The perplexity of a model with its blocks rounded and not trained: plainly, and with errors made up for.

The first is the usual peer of `relufy compress`, and the second is what its training starts from.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import torch

from relufy import load_model
from relufy.calibration.pipeline.budget import round_plainly
from relufy.data.corpus import Corpus
from relufy.evaluation.compare import compare
from relufy.evaluation.scorers import through_transformers
from relufy.formats.storage import metadata_of
from relufy.formats.translate import describe, projections_of, weights_of
from relufy.hardware import Compute
from relufy.models.families.table import family_of
from relufy.progress import silent
from relufy.recipes.compress import STARTING_TOKENS
from relufy.training.dkm.student import starting_clusters


def round_with_compensation(model: Any, bits: int, windows: list[torch.Tensor], compute: Compute) -> None:
    """What `compress` keeps in 8 bits stays whole."""
    family, layouts = family_of(model.config), describe(model, None).layouts
    layers = starting_clusters(model, bits, windows, compute, silent)
    for block, layer, layout in zip(family.blocks_of(model), layers, layouts, strict=True):
        for name, matrix in layer.items():
            rows, packing = matrix.packed(matrix.parameters())
            parts = [family.matrix(each) for each in projections_of(block, family, name)]
            weights = weights_of(packing.unpack(rows), family, name, layout[name])
            for part, rounded in zip(parts, weights.split([len(part) for part in parts]), strict=True):
                part.copy_(rounded)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", required=True, help="the text that compensation learns from")
    parser.add_argument("--text", required=True, help="held-out text")
    parser.add_argument("--tokens", type=int, default=16384, help="of --text")
    parser.add_argument("--bits", type=int, default=3)
    parser.add_argument("--dtype", help="of compensation's products")
    args = parser.parse_args()

    exact, compute = Compute.choose(dtype="float32"), Compute.choose(dtype=args.dtype)
    held_out = Corpus(metadata_of(args.model), [args.text], None, None).read("held-out", args.tokens, 0, exact, silent)
    windows = Corpus(metadata_of(args.model), [args.data], None, None).read(
        "train", STARTING_TOKENS, 0, compute, silent
    )

    def models() -> Iterator[tuple[str, Any]]:
        family = family_of((model := load_model(args.model, dtype=torch.float32)).config)
        for block in family.blocks_of(model):
            round_plainly(family, block, args.bits, 64)
        yield "Plain rounding in groups of 64", model
        round_with_compensation(model := load_model(args.model, dtype=torch.float32), args.bits, windows, compute)
        yield "Error-compensated rounding", model

    for name, model in models():
        print(
            f"{name}: {compare(through_transformers(model, exact), None, held_out, silent)['perplexity']:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
