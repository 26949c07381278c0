"""Skip each layer's smallest inputs of `down`, and print the KL and the repetition loops that this causes.

Run it on a mixture of experts and on a dense model, to compare how many of their active neurons can be skipped.
"""

import argparse
from collections import defaultdict
from dataclasses import replace

import torch

from relufy import Engine
from relufy.data.corpus import Corpus
from relufy.engine.loading import LoadedModel, load
from relufy.engine.options import RuntimeOptions
from relufy.evaluation.answers import through_engine
from relufy.evaluation.compare import compare
from relufy.evaluation.repetition import loops
from relufy.evaluation.scorers import through_runtime
from relufy.evaluation.tracing import Matmul, traced_engine
from relufy.formats.storage import metadata_of
from relufy.formats.weights import Matrix
from relufy.hardware import Compute
from relufy.progress import silent

WINDOW, CALIBRATION_WINDOWS, TEST_WINDOWS = 512, 1, 2
OPTIONS = RuntimeOptions("cpu", max_context=WINDOW)


def read_windows(name: str, text: str, count: int) -> list[torch.Tensor]:
    corpus = Corpus(metadata_of(name), [text], None, WINDOW)
    return corpus.read("held-out", count * WINDOW, 0, Compute.choose("cpu"), silent)


def sorted_magnitudes(model: LoadedModel, windows: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return those of each layer's inputs of `down`."""
    seen, downs = defaultdict[Matrix, list[torch.Tensor]](list), [layer.down for layer in model.weights.layers]

    def record(matmul: Matmul) -> None:
        if matmul.matrix in downs:
            seen[matmul.matrix].append(matmul.inputs.abs().flatten())

    engine = traced_engine(model, OPTIONS, record)
    engine.wait([engine.add_scoring(each.tolist(), len(each) - 1) for each in windows])
    return [torch.cat(seen[down]).sort().values for down in downs]


def skipping(model: LoadedModel, magnitudes: list[torch.Tensor], share: float) -> LoadedModel:
    layers = [
        replace(layer, down=replace(layer.down, threshold=each[int(share * len(each))].item()))
        for layer, each in zip(model.weights.layers, magnitudes, strict=True)
    ]
    return replace(model, weights=replace(model.weights, layers=layers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", required=True, help="the text that sets the thresholds")
    parser.add_argument("--text", required=True, help="held-out")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.5, 0.7, 0.9])
    args = parser.parse_args()
    model, windows = load(args.model, OPTIONS), read_windows(args.model, args.text, TEST_WINDOWS)
    magnitudes = sorted_magnitudes(model, read_windows(args.model, args.data, CALIBRATION_WINDOWS))
    original = Engine(args.model, model, OPTIONS)
    for share in 0, *args.shares:
        engine = Engine(args.model, skipping(model, magnitudes, share), OPTIONS) if share else original
        kl = compare(through_runtime(engine), through_runtime(original), windows, silent)["kl"] if share else 0
        looping = loops(through_engine(engine), windows)
        print(f"{share:.0%} skipped: KL {kl:.3f}, and {sum(looping)} of {len(looping)} continuations loop.", flush=True)


if __name__ == "__main__":
    main()
