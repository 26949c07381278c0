"""FSDP: each process keeps a slice of every weight, gradient and moment, and gathers a block as it needs it.

torch's `fully_shard` is called directly. accelerate ignores its own FSDP plugin on CPUs, so that could not be tested.
"""

from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor


def shard(root: nn.Module, blocks: Iterable[nn.Module], device: torch.device) -> None:
    """Blocks move to the device one at a time, so the whole model is never there."""
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    for block in blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(root, mesh=mesh)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """On the CPU. If it is sharded, every process must call this."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def sliced_like(weight: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """This process's part of a whole `tensor` that goes with `weight`."""
    if not isinstance(weight, DTensor) or not tensor.ndim:
        return tensor
    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
