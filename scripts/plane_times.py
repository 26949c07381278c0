"""Time the CPU's bit-plane GEMV on random weights at several densities, and fit the allocator's cost of a gap."""

import argparse
from dataclasses import replace
from statistics import median
from time import perf_counter

import numpy as np
import torch

from relufy.calibration.optimize.plane_costs import Samples, estimate_planes, trimmed
from relufy.formats.bit_planes import PLANES
from relufy.hardware import use_threads
from relufy.jit import share_threads_with_numba
from relufy.kernels.cpu import isa
from relufy.kernels.cpu.arguments import NO_NORM, SET, make_scratch
from relufy.kernels.cpu.backend import bind
from relufy.kernels.cpu.launch import CALL_WORDS, replay
from relufy.kernels.cpu.pages import prefer_huge_pages

# The percent of each plane that is skipped.
STEPS = (
    (0, 0, 0),
    (0, 0, 99),
    (0, 99, 99),
    (0, 0, 50),
    (0, 0, 80),
    (0, 50, 99),
    (10, 25, 80),
    (25, 50, 90),
    (50, 50, 99),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=[2048, 8192], metavar=("INPUTS", "OUTPUTS"))
    parser.add_argument("--megabytes", type=int, default=800, help="of all copies of the matrix together")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    use_threads(args.threads)
    (inputs, outputs), scratch = args.shape, make_scratch(max(args.shape), 1, share_threads_with_numba(), False)
    x, y, dense = torch.randn(256, inputs), np.empty((1, outputs), np.float32), np.zeros(1, bool)
    samples = Samples(x, torch.randn(len(x), outputs), torch.zeros(len(x), dtype=torch.bool))
    matrix, costs = estimate_planes(torch.randn(inputs, outputs), [samples], len(x))
    matrix = replace(trimmed(matrix, PLANES, 0), in_out=True)
    stored = matrix.format.to_stored(matrix.weight)
    copies = stored.repeat(args.megabytes * 10**6 // stored.nbytes, 1, 1, 1)
    prefer_huge_pages([copies])
    tapes, kernels = np.zeros((len(STEPS), len(copies) * CALL_WORDS + 1), np.intp), []
    for steps, tape in zip(STEPS, tapes, strict=True):
        cutoffs = tuple(costs.cutoffs[range(PLANES), steps].tolist())
        for index, copy in enumerate(copies):
            own = replace(matrix, weight=matrix.format.from_stored(copy), cutoffs=cutoffs)
            kernels.append(bind(own, isa.available()[0], scratch))  # The tape needs their arrays to stay alive.
            kernels[-1](tape, NO_NORM, x.numpy()[index % len(x) :][:1], dense, y[:0], y, SET)

    def timed(tape: np.ndarray) -> float:
        started = perf_counter()
        replay(tape, scratch.team)
        return 1e3 * (perf_counter() - started)

    times = [median(each) for each in zip(*(list(map(timed, tapes)) for _ in range(args.rounds)), strict=True)]
    densities = 1 - np.array(STEPS) / 100
    for density, milliseconds in zip(densities, times, strict=True):
        print(f"{density}: {milliseconds:.2f} ms, {density.mean() * copies.nbytes / milliseconds / 1e6:.1f} GB/s")
    terms = np.stack([np.ones(len(STEPS)), densities.sum(1), (densities * (1 - densities)).sum(1)], 1)
    fixed, plane, gaps = np.linalg.lstsq(terms, times)[0]
    print(f"{fixed:.2f} ms, and {plane:.2f} ms for each plane read in order. GAP_COST would be {gaps / plane:.2f}.")


if __name__ == "__main__":
    main()
