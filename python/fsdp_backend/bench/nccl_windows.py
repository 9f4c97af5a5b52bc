"""Buffers in NCCL's symmetric windows, on which it runs its fastest kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from fsdp_backend._process_group import unwrapped_backend
from fsdp_backend.bench.ops import Allocate

_ALIGNMENT = 512
# No op has more buffers, nor more bytes in them than this many full tensors.
_MOST_BUFFERS = 32
_MOST_FULL_TENSORS = 3


def can_allocate(group: dist.ProcessGroup, device: torch.device) -> bool:
    """torch offers NCCL's allocator only on GPUs with multicast."""
    nccl: Any = unwrapped_backend(group, device)
    return bool(nccl.supports_tensor_alloc(device))


@contextmanager
def window(
    group: dist.ProcessGroup, nbytes: int, dtype: torch.dtype, device: torch.device
) -> Iterator[Allocate]:
    """Collective. Has room for one op on a full tensor of `nbytes`. `group` must be connected."""
    nccl: Any = unwrapped_backend(group, device)
    pool = torch.cuda.MemPool(nccl.mem_allocator)
    # NCCL needs the same offsets on all ranks, which the caching allocator does not promise. So
    # the buffers are cut from one block.
    with torch.cuda.use_mem_pool(pool):
        room = _MOST_FULL_TENSORS * nbytes + _MOST_BUFFERS * _ALIGNMENT
        rest = torch.empty(room, dtype=torch.uint8, device=device)
    nccl.register_mem_pool(pool, symm=True)

    def allocate(numel: int) -> torch.Tensor:
        nonlocal rest
        size = numel * dtype.itemsize
        tensor, rest = rest.narrow(0, 0, size), rest[size + -size % _ALIGNMENT :]
        return tensor.view(dtype)

    yield allocate
    # Not after an exception, when the device may never finish.
    torch.cuda.synchronize(device)
    nccl.deregister_mem_pool(pool)
    del rest  # before its pool, which only then gives the memory back
