"""The backend's Python face: what c10d and wrappers expect of a backend beyond its C++ methods."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from fsdp_backend._native import native
from fsdp_backend.options import copy_of

ProcessGroupFSDP = native.ProcessGroupFSDP
_Backend = TypeVar("_Backend")


def _skip_nocolor_split(backend: ProcessGroupFSDP, device: torch.device) -> None:
    """A new group makes its own communicator, so ranks outside it have nothing to do."""


def connected_nccl(backend: ProcessGroupFSDP) -> Any:
    """Collective. Programs count on an earlier call having connected NCCL, but it was ours."""
    nccl: Any = backend._nccl
    if nccl._comm_ptr() == 0:
        cast(Any, backend).allreduce([torch.zeros(1, device="cuda")]).wait()
    return nccl


def _register_mem_pool(backend: ProcessGroupFSDP, pool: Any, symm: bool = False) -> None:
    """Collective. Lets peers map the pool's segments, and registers them with NCCL too."""
    nccl = connected_nccl(backend)
    segments = pool.snapshot(include_traces=False)
    problems = {native.adopt_segment(segment["device"], segment["address"]) for segment in segments}
    for problem in filter(None, problems):
        backend._count_fallback("register_mem_pool", problem)
    backend._register([torch.empty(0, device="cuda")])
    nccl.register_mem_pool(pool, symm)


def _if_gpu(name: str, method: Callable[..., Any]) -> property:
    def get(backend: ProcessGroupFSDP) -> Any:
        if backend._nccl is None:
            raise AttributeError(f"{name} belongs to NCCL, which needs a GPU")
        return functools.partial(method, backend)

    return property(get)


_NCCL_METHODS: dict[str, Callable[..., Any]] = {
    "register_mem_pool": _register_mem_pool,
    # Peers keep a segment until torch frees it, as Megatron registers anew for every buffer.
    "deregister_mem_pool": lambda backend, pool: backend._nccl.deregister_mem_pool(pool),
    "_comm_ptr": lambda backend: backend._nccl._comm_ptr(),
}
# On the class itself, since c10d may hand back a new Python object for the same backend.
_ADDITIONS = {
    "options": property(lambda backend: copy_of(backend._options)),
    "perform_nocolor_split": _skip_nocolor_split,
    **{name: _if_gpu(name, method) for name, method in _NCCL_METHODS.items()},
}
for _name, _member in _ADDITIONS.items():
    setattr(ProcessGroupFSDP, _name, _member)


def unwrapped_backend(group: dist.ProcessGroup, device: torch.device) -> object:
    backend = group._get_backend(device)
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    return getattr(backend, "wrapped_pg", backend)


def find_backend(group: dist.ProcessGroup, kind: type[_Backend]) -> _Backend | None:
    """The group's backend of this class, for either kind of device."""
    if is_dynamo_compiling():  # breaks the graph, where later releases would fail to trace this
        return torch.compiler.disable(find_backend)(group, kind)
    for device in group._device_types:
        backend = unwrapped_backend(group, device)
        if isinstance(backend, kind):
            return backend
    return None


def backend_of(group: dist.ProcessGroup | None) -> ProcessGroupFSDP:
    if group is None:
        group = dist.distributed_c10d._get_default_group()
    if cast(object, group) == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("fsdp: this rank is not a member of the group")
    backend = find_backend(group, ProcessGroupFSDP)
    if backend is None:
        raise ValueError(
            f'fsdp: the group has the backend "{dist.get_backend(group)}"; make it with "fsdp"'
        )
    return backend
