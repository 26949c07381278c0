"""Thresholds with no training: how many of its inputs each site can spare, and the level that zeroes that many.

Each site in turn loses half of its inputs while the rest of the model stays whole, and the KL of the result is its
sensitivity. At other shares, the damage is taken to follow the sum of squares of what is zeroed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from relufy.data.windows import batches
from relufy.hardware import Compute
from relufy.measuring.cost import site_weights
from relufy.models.families import SITES, Family, family_of
from relufy.models.offload import computing_on
from relufy.models.plan import THRESHOLD, Plan, Rule
from relufy.models.surgery import zero_small
from relufy.progress import Progress
from relufy.training.walk import BATCH_TOKENS, enter, visiting

# Every site's trial runs through the rest of the model, so the text is short: the openings of a few windows.
TRIAL_WINDOWS, TRIAL_LENGTH = 3, 128
LEVEL_TOKENS = 8192
SAMPLED_VALUES = 1 << 18
STEPS = 200
# A site that is this many times as sensitive as the median one, weight for weight, breaks something rather than
# blurring it. No share is safe there, so it is used last.
FRAGILE = 30


def spread_windows(windows: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """As much as the levels need, from all over the text."""
    return _evenly(windows, max(1, LEVEL_TOKENS // len(windows[0])))


def _evenly(windows: Sequence[torch.Tensor], count: int) -> list[torch.Tensor]:
    return list(windows[:: max(1, len(windows) // count)][:count])


@torch.no_grad()
def find_thresholds(
    model: Any, windows: Sequence[torch.Tensor], sparsity: float, device: torch.device, progress: Progress
) -> Plan:
    """A plan that skips `sparsity` of the blocks' weights. The model is left as it is."""
    family = family_of(model.config)
    trial = [window[:TRIAL_LENGTH] for window in _evenly(windows, TRIAL_WINDOWS)]
    kl, curves = _try_sites(model, [window for window in trial if len(window) == len(trial[0])], device, progress)
    weights = torch.tensor([site_weights(family)[site] for site in SITES] * family.shape.layers, dtype=torch.float64)
    shares = allot(kl, curves, weights, sparsity).view(-1, len(SITES))
    return _levels(model, windows, [dict(zip(SITES, each, strict=True)) for each in shares.tolist()], device, progress)


def allot(kl: torch.Tensor, curves: torch.Tensor, weights: torch.Tensor, sparsity: float) -> torch.Tensor:
    """Each site's share of zeros, cheapest steps first. `curves` has each step's damage over that of the trial."""
    harm = kl.double().clamp(min=1e-12) / weights
    harm[harm > FRAGILE * harm.median()] *= 1e12
    owners = (curves * harm[:, None]).flatten().argsort(stable=True) // curves.shape[1]
    taken = weights[owners].cumsum(0) <= (sparsity + 1e-9) * weights.sum() * curves.shape[1]
    return torch.bincount(owners[taken], minlength=len(kl)) / curves.shape[1]


def _try_sites(
    model: Any, windows: Sequence[torch.Tensor], device: torch.device, progress: Progress
) -> tuple[torch.Tensor, torch.Tensor]:
    family = family_of(model.config)
    blocks, (clean, (batch,)) = family.blocks_of(model), enter(model, windows, device)
    trials, curves = list[torch.Tensor](), list[torch.Tensor]()

    def halve(sizes: torch.Tensor) -> float:
        middle = (len(sizes) + int((sizes == 0).sum())) // 2  # of the values that are not zero already
        squares = sizes.double().square()
        steps = nn.functional.adaptive_avg_pool1d(squares[None], STEPS)[0] * len(sizes) / STEPS
        curves.append((steps / squares[:middle].sum().clamp(min=1e-30)).cpu())
        return sizes[min(middle, len(sizes) - 1)].item()

    for layer, block in enumerate(blocks):
        progress("Trying each site", layer**2, len(blocks) ** 2)
        with visiting(block, device):
            trials = [batch.through(block, hidden).cpu() for hidden in trials]
            for site in SITES:
                with _thresholding(family, block, site, halve):
                    trials.append(batch.through(block, clean).cpu())
            clean = batch.through(block, clean).cpu()
    head = nn.Sequential(model.base_model.get_submodule(family.final_norm), model.get_output_embeddings())
    with computing_on(head, Compute(device, torch.float32)):
        wanted = head(clean.to(device)).log_softmax(-1)
        kl = [(wanted.exp() * (wanted - head(each.to(device)).log_softmax(-1))).sum(-1).mean() for each in trials]
    progress("Trying each site", len(blocks) ** 2, len(blocks) ** 2)
    return torch.stack(kl).cpu(), torch.stack(curves)


def _levels(
    model: Any,
    windows: Sequence[torch.Tensor],
    shares: list[dict[str, float]],
    device: torch.device,
    progress: Progress,
) -> Plan:
    """Each batch is held to the shares as it passes, so that a site sees the zeros of those before it."""
    family, texts = family_of(model.config), batches(windows, BATCH_TOKENS)
    found: list[dict[str, list[float]]] = [{site: [] for site in SITES} for _ in shares]

    def note(levels: list[float], share: float, sizes: torch.Tensor) -> float:
        levels.append(sizes[min(int(share * len(sizes)), len(sizes) - 1)].item() if share else 0.0)
        return levels[-1]

    with computing_on(model, Compute(device, torch.float32)), ExitStack() as hooks:
        for block, wanted, levels in zip(family.blocks_of(model), shares, found, strict=True):
            for site in SITES:
                hooks.enter_context(_thresholding(family, block, site, partial(note, levels[site], wanted[site])))
        for done, ids in enumerate(texts):
            progress("Finding levels", done, len(texts))
            model.base_model(input_ids=ids.to(device), use_cache=False)
    progress("Finding levels", len(texts), len(texts))
    sizes = torch.tensor([ids.numel() for ids in texts], dtype=torch.float32)
    return Plan(
        tuple(
            {site: Rule(THRESHOLD, (torch.tensor(each) @ sizes / sizes.sum()).item()) for site, each in levels.items()}
            for levels in found
        )
    )


@contextmanager
def _thresholding(
    family: Family, block: nn.Module, site: str, choose: Callable[[torch.Tensor], float]
) -> Iterator[None]:
    """Inside, each pass zeroes the site's inputs under the level that `choose` gives for a sorted sample of sizes."""
    readers, level = family.readers(block, site), 0.0

    def zero(reader: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        nonlocal level
        if reader is readers[0]:
            values = inputs[0].flatten()
            if len(values) > SAMPLED_VALUES:
                draws = torch.randint(len(values), (SAMPLED_VALUES,), generator=torch.Generator().manual_seed(0))
                values = values[draws.to(values.device)]
            level = choose(values.abs().sort().values)
        return zero_small(inputs[0], level)

    with ExitStack() as hooks:
        for reader in readers:
            hooks.enter_context(reader.register_forward_pre_hook(zero))
        yield
