"""Model FLOPs utilization (MFU): the FLOPs that training needs, as a share of the GPU's peak."""

import torch

from relufy.hardware import Compute
from relufy.models.cost import block_weights, dense_multiply_adds, site_weights
from relufy.models.spec import ModelConfig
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


def flops_per_token(student: ModelConfig, teacher: ModelConfig | None, settings: Settings, seq_len: int) -> int:
    """Count matmuls as PaLM does: attention in full despite its causal mask, and nothing that is recomputed.

    A frozen weight has no gradient to compute, and LoRA's adapters are too small to count.
    """
    if settings.lora:
        trained = 0
    elif settings.train == "mlp":
        trained = sum(site_weights(student, layer)[site] for layer in range(student.layers) for site in settings.sites)
    else:
        trained = dense_multiply_adds(student) if settings.train == "all" else block_weights(student)
    backward = dense_multiply_adds(student) + trained + 2 * _attention_multiply_adds(student, seq_len)
    return 2 * backward + sum(forward_flops(model, seq_len) for model in (student, teacher) if model)


def forward_flops(config: ModelConfig, seq_len: int) -> int:
    return 2 * (dense_multiply_adds(config) + _attention_multiply_adds(config, seq_len))


def _attention_multiply_adds(config: ModelConfig, seq_len: int) -> int:
    return 2 * config.layers * config.heads * config.head_size * seq_len
