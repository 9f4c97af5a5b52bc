"""The adapter's state for one unit, and the choice of how each of its collectives runs."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from fsdp_backend.fsdp2 import seams
from fsdp_backend.fsdp2.flat_gather import FlatGather
from fsdp_backend.fsdp2.gradients import ListReduction, plain_tensors
from fsdp_backend.fsdp2.labels import labelled, names_in
from fsdp_backend.fsdp2.link import Link, Model, backend_on, has_streams
from fsdp_backend.fsdp2.seams import Function
from fsdp_backend.fsdp2.startup import announce
from fsdp_backend.fsdp2.straight_gather import PooledParameters, StraightGather

_USERS_HOOK = "left to your hook"


class Attachment:
    """Hooks stay where FSDP2 keeps them. The adapter stands in for a default one, call by call."""

    def __init__(self, unit: Any) -> None:
        self._unit = unit
        self._pooled = PooledParameters(unit)
        self._pending: FlatGather | StraightGather | None = None
        self.join_model()

    def join_model(self) -> None:
        """A unit that is unsharded before its root first runs has a model to itself until then."""
        self._model = Model.of(self._unit)
        self._names: dict[Any, str] = {}

    def reducing_groups(self) -> list[Any]:
        mesh = self._unit.mesh_info
        return [mesh.shard_process_group, getattr(mesh, "replicate_process_group", None)]

    def naming(self, parameters: list[Any], groups: list[Any]) -> AbstractContextManager[None]:
        """Labels the block's calls on these groups, also those of FSDP2 or of a user's hook."""
        # Not earlier, as units join the model one by one.
        self._names = self._names or names_in(self._unit, self._model.units)
        backends = (backend_on(group, self._unit.device) for group in groups if group is not None)
        label = "".join(self._names[parameter] for parameter in parameters)
        return labelled([backend for backend in backends if backend is not None], label)

    def gather(
        self,
        original: Function,
        fsdp_params: list[Any],
        group: dist.ProcessGroup,
        async_op: bool,
        all_gather_copy_in_stream: torch.Stream,
        all_gather_stream: torch.Stream,
        device: torch.device,
        all_gather_comm: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def gather_with(comm: Any) -> Any:
            streams = (all_gather_copy_in_stream, all_gather_stream)
            return original(fsdp_params, group, async_op, *streams, device, comm, *args, **kwargs)

        self.abandon_gather()
        link = self._model.link(group, device)
        if link is None:
            return gather_with(all_gather_comm)

        if link.why_stock is not None:
            self._say(f"FSDP2 is left as it is, on the stock path: {link.why_stock}")
            return gather_with(all_gather_comm)
        if type(all_gather_comm) is not seams.stock("DefaultAllGather"):
            self._say_attached(link, _USERS_HOOK)
            return gather_with(all_gather_comm)

        pending: FlatGather | StraightGather
        self._pending = pending = StraightGather(self._pooled, link)
        # On a GPU the parameters belong to the compute stream, which the gather must not wait for.
        if has_streams(device) or not pending.start(async_op):
            self._pending = pending = FlatGather(all_gather_comm, link, self._model)
            pending.result = gather_with(pending)
        self._say_attached(link, pending.describe())
        return pending.result

    def finish_gather(self, result: Any, copy_out: Callable[[], None]) -> None:
        if self._pending is None or self._pending.result is not result:
            copy_out()
            return
        self._pending.finish(copy_out)
        self._pending = None

    def abandon_gather(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.abandon()

    def reduce(
        self,
        original: Function,
        fsdp_params: list[Any],
        unsharded_grads: list[torch.Tensor],
        reduce_scatter_group: dist.ProcessGroup | None,
        reduce_scatter_stream: torch.Stream,
        reduce_scatter_comm: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        comm = reduce_scatter_comm
        link = self._model.link(reduce_scatter_group, self._unit.device)
        if link is not None and link.why_stock is None and self._reduces_by_default():
            if (gradients := plain_tensors(unsharded_grads)) is None:
                link.backend._count_fallback(
                    "reduce_scatter", "FSDP2 packs gradients that are tensor subclasses"
                )
            else:
                comm = ListReduction(fsdp_params, gradients, has_streams(link.device))
                unsharded_grads[:] = comm.shapes_for_fsdp()
                del gradients  # or they would count as held by someone else
        leading = (fsdp_params, unsharded_grads, reduce_scatter_group, reduce_scatter_stream)
        return original(*leading, comm, *args, **kwargs)

    def _reduces_by_default(self) -> bool:
        packer = getattr(self._unit, "_prepare_reduce_scatter_inputs", None)
        default_comm = type(self._unit._reduce_scatter_comm) is seams.stock("DefaultReduceScatter")
        return default_comm and packer is seams.stock("_default_reduce_scatter_input_fn")

    def _say_attached(self, link: Link, gather: str) -> None:
        if self._model.announced:
            return
        path = "network" if link.spans_nodes else "staged"
        ours = f"{path}, from autograd's gradients with no packing"
        if path == "network":
            gather = re.sub("^(direct|staged)", path, gather)
        self._say(
            f"attached to FSDP2 on {link.group.size()} {link.device.type} ranks; "
            f"all-gather {gather}; "
            f"reduce-scatter {ours if self._reduces_by_default() else _USERS_HOOK}"
        )

    def _say(self, text: str) -> None:
        if not self._model.announced:
            self._model.announced = True
            announce(text)
