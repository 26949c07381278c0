"""FSDP: each process keeps a shard of every weight, gradient and moment, and gathers a block as it needs it.

torch's `fully_shard` is called directly. accelerate ignores its own FSDP plugin on CPUs, so that could not be tested.
"""

from collections.abc import Iterable

import torch
from accelerate.state import AcceleratorState
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor


def shard(root: nn.Module, blocks: Iterable[nn.Module], device: torch.device) -> None:
    """Blocks move to the device one at a time, so the whole model is never there."""
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    # Blocks are gathered in the dtype of the matmuls. Left to autocast, each would be cast after it was gathered, and
    # autograd would keep the casts of all blocks. Clustering needs its parameters in fp32.
    narrow = AcceleratorState().mixed_precision == "bf16"
    for block in blocks:
        dtype = torch.bfloat16 if narrow and not hasattr(block, "clustered") else None
        fully_shard(block, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32))
    fully_shard(root, mesh=mesh)


def reshard(root: nn.Module) -> None:
    """FSDP keeps the root's weights gathered until a backward pass, so a restored checkpoint would go to copies."""
    if isinstance(root, FSDPModule):
        root.reshard()


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Return the full tensor on the CPU. If it is sharded, every process must call this."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def sliced_like(weight: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Return this process's shard of a full `tensor`, sharded like `weight`."""
    if not isinstance(weight, DTensor) or not tensor.ndim:
        return tensor
    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
