"""Model FLOPs utilization (MFU): the FLOPs that training needs, as a share of the GPU's peak."""

from typing import NamedTuple

import torch

from relufy.hardware import Compute
from relufy.models.cost import site_weights
from relufy.models.spec import SITES, ModelConfig
from relufy.training.settings import Settings

# Dense 16-bit tensor-core peaks with fp32 accumulation. The first name that fits a GPU applies.
PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "A10G": 70,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


def peak_flops(compute: Compute) -> float | None:
    """Return None for a CPU, for fp32, and for a GPU that is not in the table."""
    if compute.device.type != "cuda" or compute.dtype == torch.float32:
        return None
    words = set(torch.cuda.get_device_name(compute.device).replace("-", " ").split())
    if words & {"Laptop", "Ti", "MIG"}:  # These share a listed GPU's name, but not its peak.
        return None
    return next((1e12 * peak for name, peak in PEAK_TFLOPS.items() if words >= set(name.split())), None)


class Flops(NamedTuple):
    """For one token."""

    projections: int  # With the LM head.
    attention: int


def flops_per_token(
    student: ModelConfig, teacher: ModelConfig | None, settings: Settings, seq_len: int, recomputed: bool = False
) -> Flops:
    """Count matmuls as PaLM does, with attention in full despite its causal mask.

    A frozen weight has no gradient to compute, and LoRA's adapters are too small to count. The second forward pass of
    gradient checkpointing counts only if `recomputed`, since MFU leaves it out.
    """
    in_blocks, attention = _weights_at(student, SITES), _attention_multiply_adds(student, seq_len)
    trained = _weights_at(student, settings.sites) + _head_weights(student) * (settings.train == "all")
    # The forward pass, the gradients of the inputs, and those of the weights.
    projections = 2 * (in_blocks + _head_weights(student)) + (0 if settings.lora else trained)
    recomputed &= settings.gradient_checkpointing
    projections, attention = projections + in_blocks * recomputed, attention * (3 + recomputed)
    if teacher:
        projections += _weights_at(teacher, SITES) + _head_weights(teacher)
        attention += _attention_multiply_adds(teacher, seq_len)
    return Flops(2 * projections, 2 * attention)


def _weights_at(config: ModelConfig, sites: tuple[str, ...]) -> int:
    return sum(site_weights(config, layer)[site] for layer in range(config.layers) for site in sites)


def _head_weights(config: ModelConfig) -> int:
    return config.vocab * config.hidden_size


def _attention_multiply_adds(config: ModelConfig, seq_len: int) -> int:
    return 2 * len(config.attentions) * config.heads * config.head_size * seq_len
