"""What units share: within a model, and among all models on one group and device."""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from fsdp_backend._functions import report
from fsdp_backend._process_group import ProcessGroupFSDP, unwrapped_backend
from fsdp_backend.fsdp2.buffers import Buffers, why_unpaired


def has_streams(device: torch.device) -> bool:
    """Whether a call returns before its work is done, and memory belongs to a stream."""
    return device.type != "cpu"


def backend_on(group: dist.ProcessGroup, device: torch.device) -> ProcessGroupFSDP | None:
    """Our backend, if it is the one that gets this group's tensors on this device."""
    if all(known.type != device.type for known in group._device_types):
        return None
    backend = unwrapped_backend(group, device)
    return backend if isinstance(backend, ProcessGroupFSDP) else None


class Link:
    """An "fsdp" group on one device. It lives, with its buffers, while a model uses it."""

    def __init__(
        self, group: dist.ProcessGroup, backend: ProcessGroupFSDP, device: torch.device
    ) -> None:
        self.group, self.backend, self.device = group, backend, device
        self.buffers = Buffers(group, device)
        self.why_stock: str | None = None
        self.spans_nodes = False
        self.strict = backend._options._strict
        self._path = backend._options._path.name

    @property
    def wants_symmetric(self) -> bool:
        return self._path != "staged"

    def admit_model(self) -> None:
        """Collective. Leaves a link that outlived a deleted model in the same state as a new one.

        Ranks collect garbage at different times, so some may have the one and some the other.
        """
        self.buffers.start_over()
        if self._path == "stock":
            self.why_stock = "the option path asks for it"
        else:
            self.why_stock = why_unpaired(torch.empty(0, device=self.device), self.group)
            node = report(self.group)["node"].get(self.device.type, ())
            self.spans_nodes = 0 < len(node) < self.group.size()

    def count_full_pool(self) -> None:
        self.backend._count_fallback(
            "all_gather", "FSDP2's parameters do not fit the pool on every rank (pool_limit)"
        )


_links: weakref.WeakValueDictionary[tuple[int, torch.device], Link] = weakref.WeakValueDictionary()


class Model:
    """The attached units under one root."""

    def __init__(self) -> None:
        self.announced = False
        self.units: set[Any] = set()
        self._usual_bytes: dict[dist.ProcessGroup, int] = {}
        self._links: dict[dist.ProcessGroup, Link | None] = {}

    @staticmethod
    def of(unit: Any) -> "Model":
        model: Model = vars(unit.comm_ctx).setdefault("_fsdp_backend", Model())
        if unit not in model.units:
            model.units.add(unit)
            model._usual_bytes.clear()
        return model

    def link(self, group: dist.ProcessGroup | None, device: torch.device) -> Link | None:
        """None for another backend's group. Collective at the model's first call on a group."""
        if group is None:
            return None
        if group not in self._links:
            link = None
            if (backend := backend_on(group, device)) is not None:
                link = _links.setdefault((id(group), device), Link(group, backend, device))
                link.admit_model()
            self._links[group] = link
        return self._links[group]

    def usual_bytes(self, group: dist.ProcessGroup) -> int:
        """What holds any unit but the largest, which is often a root with far larger embeddings."""
        if group not in self._usual_bytes:
            sizes = sorted(_gathered_bytes(u) for u in self.units if _gathers_over(u, group))
            self._usual_bytes[group] = sizes[-2] if len(sizes) > 1 else 0
        return self._usual_bytes[group]


def _gathers_over(unit: Any, group: dist.ProcessGroup) -> bool:
    meshes = (unit.mesh_info, getattr(unit, "post_forward_mesh_info", None))
    return any(getattr(mesh, "shard_process_group", None) is group for mesh in meshes)


def _gathered_bytes(unit: Any) -> int:
    shard_bytes = 0
    for parameter in unit.fsdp_params:
        dtype = getattr(parameter, "param_dtype", None) or parameter._sharded_param_data.dtype
        shard_bytes += parameter.padded_sharded_param_size.numel() * dtype.itemsize
    return int(shard_bytes * unit.mesh_info.shard_process_group.size())
