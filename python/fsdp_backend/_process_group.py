"""The backend's Python face: what c10d and wrappers expect of a backend beyond its C++ methods."""

from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from fsdp_backend._native import native
from fsdp_backend.options import copy_of

ProcessGroupFSDP = native.ProcessGroupFSDP
_Backend = TypeVar("_Backend")


def _skip_nocolor_split(backend: ProcessGroupFSDP, device: torch.device) -> None:
    """A new group makes its own communicator, so ranks outside it have nothing to do."""


def _forward_to_nccl(name: str) -> property:
    def get(backend: ProcessGroupFSDP) -> Any:
        if backend._nccl is None:
            raise AttributeError(f"{name} belongs to NCCL, which needs a GPU")
        return getattr(backend._nccl, name)

    return property(get)


# On the class itself, since c10d may hand back a new Python object for the same backend.
_ADDITIONS = {
    "options": property(lambda backend: copy_of(backend._options)),
    "perform_nocolor_split": _skip_nocolor_split,
    **{
        name: _forward_to_nccl(name)
        for name in ["register_mem_pool", "deregister_mem_pool", "_comm_ptr"]
    },
}
for _name, _member in _ADDITIONS.items():
    setattr(ProcessGroupFSDP, _name, _member)


def find_backend(group: dist.ProcessGroup, kind: type[_Backend]) -> _Backend | None:
    """The group's backend of this class, for either kind of device."""
    for device in group._device_types:
        backend = group._get_backend(device)
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
        backend = getattr(backend, "wrapped_pg", backend)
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
