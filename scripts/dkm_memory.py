"""The bytes that clustering one matrix saves for the backward pass, compared with the paper's naive DKM."""

import argparse
import json
from collections.abc import Callable

import torch

from relufy.training.dkm.kmeans import ITERATIONS, soft_weights


def naive(
    weights: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, centroids: torch.Tensor, temperature: float
) -> torch.Tensor:
    def attention() -> torch.Tensor:
        return ((weights.view(-1, 1) - centroids).square() / -temperature).softmax(1)

    for _ in range(ITERATIONS):
        shares = attention()
        centroids = weights.view(-1) @ shares / shares.sum(0)
    return (attention() @ centroids).view_as(weights) * rows[:, None] * columns


def kept(cluster: Callable[..., torch.Tensor], size: int, bits: int) -> dict[str, int]:
    """Each storage counts once. The weights are a parameter, so they are in memory anyway."""
    weights, scales = (
        torch.randn(size, size, requires_grad=True),
        [torch.ones(size, requires_grad=True) for _ in range(2)],
    )
    storages: dict[int, torch.UntypedStorage] = {}

    def note(tensor: torch.Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        cluster(weights, *scales, torch.linspace(-2, 2, 2**bits), 0.03)
    total = sum(storage.nbytes() for storage in storages.values())
    return {"besides_weights": total - weights.nbytes, "with_weights": total}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096, help="the side of the square matrix; 4096 needs about 7 GB")
    parser.add_argument("--bits", type=int, default=3)
    args = parser.parse_args()
    print(json.dumps({"naive": kept(naive, args.size, args.bits), "relufy": kept(soft_weights, args.size, args.bits)}))


if __name__ == "__main__":
    main()
