"""The processes of a run, on one machine or many, as accelerate finds them."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
from accelerate import Accelerator, DistributedType

from relufy.errors import UserError
from relufy.hardware import Compute

# Collectives time out in ten minutes, so that a hung process is noticed. Sampling or saving can take longer.
LONG_WAIT = timedelta(days=7)
_PRECISIONS = {torch.float32: "no", torch.bfloat16: "bf16", torch.float16: "fp16"}


class Processes:
    def __init__(self, compute: Compute, fsdp: bool) -> None:
        # `accelerate launch --use_fsdp` asks for what sharding.py does. Left set, the model would be wrapped twice.
        fsdp |= os.environ.pop("ACCELERATE_USE_FSDP", "").lower() == "true"
        if compute.dtype == torch.float16 and (fsdp or compute.device.type == "cpu"):
            raise UserError("Training in float16 needs a GPU, and no FSDP. Use --dtype bfloat16 or float32.")
        if compute.device.index is not None:
            torch.cuda.set_device(compute.device)
        self.accelerator = Accelerator(cpu=compute.device.type == "cpu", mixed_precision=_PRECISIONS[compute.dtype])
        kind = self.accelerator.distributed_type
        if kind not in (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU):
            raise UserError(f"Training does not support {kind.value}. Use one process, DDP or FSDP.")
        self.rank, self.count = self.accelerator.process_index, self.accelerator.num_processes
        self.device, self.main = self.accelerator.device, self.accelerator.is_main_process
        self.compute = Compute(self.device, compute.dtype)
        self.sharded = fsdp and self.count > 1
        self._long_wait_group = torch.distributed.new_group(timeout=LONG_WAIT) if self.count > 1 else None

    def wait(self) -> None:
        """A barrier with a long timeout, for when one process works alone."""
        if self._long_wait_group:
            torch.distributed.barrier(
                self._long_wait_group, device_ids=[self.device.index] if self.device.type == "cuda" else None
            )

    @contextmanager
    def main_first(self) -> Iterator[None]:
        if not self.main:
            self.wait()
        yield
        if self.main:
            self.wait()
        self.wait()

    def total(self, values: Sequence[float]) -> list[float]:
        """Sum each value over the processes. Every process must call this."""
        if self.count == 1:  # A round trip to the GPU would wait for all the work that is queued there.
            return list(values)
        return self.accelerator.reduce(torch.tensor(values, dtype=torch.float64, device=self.device), "sum").tolist()

    def placed(self, value: float) -> list[float]:
        """Return a list whose `total` holds every process's value."""
        return [value * (rank == self.rank) for rank in range(self.count)]

    def keep(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Keep a tensor that was gathered for a checkpoint only in the main process."""
        return tensor if self.main else None

    def finish(self) -> None:
        # DDP must be freed before its process group. As the last owner, it would join gloo's threads holding the GIL,
        # and hang if one of them still has a tensor to free.
        self.wait()
        self._long_wait_group = None
        self.accelerator.free_memory()
        gc.collect()
        self.accelerator.end_training()
