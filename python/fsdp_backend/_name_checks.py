"""A few places in torch.distributed test a backend's name for what ours can do too.

Each replacement acts on "fsdp" groups alone, and leaves all others to the original.
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch.distributed import distributed_c10d as c10d

from fsdp_backend._process_group import ProcessGroupFSDP, find_backend

_Function = Callable[..., Any]


def _backend_if_ours(group: object) -> ProcessGroupFSDP | None:
    group = c10d._get_default_group() if group is None else group
    return find_backend(group) if isinstance(group, dist.ProcessGroup) else None


def _default_timeout(original: _Function, backend: str) -> Any:
    """A job that moves over from NCCL keeps NCCL's timeout."""
    ours = any(part.split(":")[-1] == "fsdp" for part in str(backend).split(","))
    return original(dist.Backend.NCCL if ours and dist.is_nccl_available() else backend)


def _set_timeout(original: _Function, timeout: timedelta, group: Any = None) -> Any:
    backend = _backend_if_ours(group)
    if backend is None:
        return original(timeout, group)
    (group or c10d._get_default_group()).set_timeout(timeout)
    return backend.set_timeout(timeout)


def _monitored_barrier(
    original: _Function, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> Any:
    backend: Any = _backend_if_ours(group)
    if backend is None:
        return original(group, timeout, wait_all_ranks)
    if isinstance(timeout, int | float):
        timeout = timedelta(seconds=timeout)
    return backend.monitored_barrier(timeout or backend._options._timeout, wait_all_ranks)


def _all_gather_base_backward(original: _Function, context: Any, gradient: torch.Tensor) -> Any:
    backend = _backend_if_ours(context.group)
    if backend is None:
        return original(context, gradient)
    shard = gradient.new_empty(gradient.size(0) // backend.size(), *gradient.shape[1:])
    reduced = differentiable._Reduce_Scatter.apply(
        dist.ReduceOp.SUM, context.group, shard, *gradient.chunk(backend.size())
    )
    return None, reduced, None


def _wrap(original: _Function, replacement: _Function) -> _Function:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return wrapper


def widen_name_checks() -> None:
    for name, replacement in [
        ("_get_default_timeout", _default_timeout),
        ("_set_pg_timeout", _set_timeout),
        ("monitored_barrier", _monitored_barrier),
    ]:
        for module in (c10d, dist):
            if hasattr(module, name):
                setattr(module, name, _wrap(getattr(module, name), replacement))  # type: ignore[arg-type]
    function: Any = differentiable._AllGatherBase
    function.backward = staticmethod(_wrap(function.backward, _all_gather_base_backward))
