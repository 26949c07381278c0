"""Choosing a launch configuration by timing it. Choices are stored in Triton's cache, for each GPU."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import triton
from triton.runtime.cache import get_cache_manager

from relufy.formats.weights import Matrix
from relufy.kernels.triton.tiles import Tile

MIN_GAIN = 1.05  # Kernels overlap in a real step, so a smaller gain in isolation says nothing.
CHOICE_FILE = "choice.txt"


class Tuner:
    def __init__(self, activation: str) -> None:
        self._activation = activation  # It decides how many rows are live.
        self.chosen: dict[str, Tile] = {}

    def fastest(self, launch: Callable[[Tile], None], choices: list[Tile], matrix: Matrix, y: torch.Tensor) -> Tile:
        """Return the first choice, unless another is clearly faster. A trial may add to `y`, so `y` is restored."""
        case = repr((matrix.inputs, matrix.outputs, matrix.format.name, bool(matrix.threshold), choices))
        if len(choices) > 1 and case not in self.chosen:
            key = repr((case, self._activation, triton.__version__, device_name(y.device)))
            cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
            if not cache.get_file(CHOICE_FILE):
                before = y.clone()
                times = [time_launch(partial(launch, tile), y.device) for tile in choices]
                y.copy_(before)
                times[0] /= MIN_GAIN
                cache.put(str(times.index(min(times))), CHOICE_FILE)
            self.chosen[case] = choices[int(Path(cache.get_file(CHOICE_FILE)).read_text())]
        return self.chosen.get(case, choices[0])


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def time_launch(launch: Callable[[], None], device: torch.device) -> float:
    """Return the milliseconds of a launch in a CUDA graph, when its weights are not in the L2 cache.

    Triton's own timer clears the cache by writing, and the kernel then pays for writing those lines back.
    """
    filler = torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size // 2, device=device)

    def cold(work: Callable[[], object]) -> float:
        return triton.testing.do_bench_cudagraph(lambda: (filler.sum(), work()), rep=3, return_mode="median")

    with torch.cuda.device(device):
        return cold(launch) - cold(lambda: None)
