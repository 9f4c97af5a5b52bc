"""The host's all-gather: one call from the shards into the parameters, with no other pass.

The unsharded parameters get their storage from the pool. That makes the call direct, and the next
layer reuses pages that are already mapped, where the heap would fault in new ones.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fsdp_backend import _functions
from fsdp_backend._native import native
from fsdp_backend.fsdp2 import seams
from fsdp_backend.fsdp2.buffers import forbidden_by_strict
from fsdp_backend.fsdp2.link import Link


class PooledParameters:
    """A unit's unsharded parameters. FSDP2 frees and restores them by resizing their storage."""

    def __init__(self, unit: Any) -> None:
        self.unit = unit
        self._outputs: dict[Any, torch.Tensor] = {}

    def can_take_shards(self) -> bool:
        unpacker = getattr(self.unit, "_all_gather_output_fn", None)
        by_default = unpacker is seams.stock("_default_all_gather_output_fn")
        return by_default and all(map(self._is_plain, self.unit.fsdp_params))

    def _is_plain(self, parameter: Any) -> bool:
        outputs, shard = parameter.all_gather_outputs, parameter._sharded_param_data
        dtype = parameter.param_dtype or shard.dtype
        narrows = shard.is_floating_point() and dtype.itemsize < shard.itemsize
        return (
            parameter.fsdp_placement.dim == 0
            and type(shard) is torch.Tensor
            and (dtype == shard.dtype or narrows)  # else peers would not read the parameters
            and not hasattr(parameter._sharded_local_tensor, "fsdp_pre_all_gather")
            # Storage that FSDP2 made before we came cannot move to the pool.
            and (not outputs or outputs[0] is self._outputs.get(parameter))
        )

    def shards(self) -> list[torch.Tensor]:
        if self.are_post_forward():
            return [each._sharded_post_forward_param_data for each in self.unit.fsdp_params]
        return [each._sharded_param_data for each in self.unit.fsdp_params]

    def allocate(self, link: Link) -> list[torch.Tensor]:
        for parameter in self.unit.fsdp_params:
            if parameter.all_gather_outputs:
                parameter.alloc_all_gather_outputs()
                continue
            shard = parameter._sharded_param_data
            output = torch.empty(0, dtype=parameter.param_dtype or shard.dtype, device=link.device)
            if link.wants_symmetric:
                # Grown from nothing, it returns to the pool later even if that is full now.
                output = _functions.empty(
                    0, dtype=output.dtype, device=link.device, group=link.group
                )
            self._outputs[parameter] = output.resize_(shard.numel() * link.group.size())
            parameter.all_gather_outputs = [output]
        return list(self._outputs.values())

    def are_post_forward(self) -> bool:
        """Whether `reshard_after_forward=n` has left them sharded over fewer ranks."""
        return bool(self.unit.fsdp_params[0].sharded_state.name != "SHARDED")

    def were_freed(self) -> bool:
        return any(out.untyped_storage().nbytes() < out.nbytes for out in self._outputs.values())

    def free(self) -> None:
        for output in self._outputs.values():
            output.untyped_storage().resize_(0)


class StraightGather:
    def __init__(self, parameters: PooledParameters, link: Link) -> None:
        self._parameters, self._link = parameters, link
        self._work: Any = None
        self._symmetric = False
        self.result: Any = None

    def start(self, async_op: bool) -> bool:
        """False, on every rank, if the unit must go through a flat buffer instead."""
        link, parameters = self._link, self._parameters
        if not parameters.can_take_shards():
            return False
        outputs = parameters.allocate(link)
        self._symmetric = all(native.is_symmetric(out) for out in outputs if out.numel())
        # FSDP2 frees post-forward parameters without a wait, and a refusal must be known now.
        async_op = async_op and not parameters.are_post_forward() and not link.strict
        shards = parameters.shards()
        # Autograd has saved the parameters, and must not count this as a change.
        outputs = [output.data for output in outputs]
        try:
            self._work = _functions.all_gather(outputs, shards, group=link.group, async_op=async_op)
        except dist.DistBackendError as error:
            if not forbidden_by_strict(error):
                raise
            parameters.free()
            return False
        nothing = torch.empty(0, device=link.device)
        self.result = seams.stock("AllGatherResult")(nothing, None, self._work, [], [], [])
        if link.wants_symmetric and not self._symmetric:
            link.count_full_pool()
        return True

    def describe(self) -> str:
        return f"{'direct' if self._symmetric else 'staged'}, straight into the parameters"

    def finish(self, copy_out: Callable[[], None]) -> None:
        self._wait()
        if self._parameters.were_freed():
            raise RuntimeError("fsdp: the module was resharded between its unshard and the wait")

    def abandon(self) -> None:
        self._wait()
        if not self._parameters.unit.is_unsharded:
            self._parameters.free()

    def _wait(self) -> None:
        if self._work is not None:
            self._work.wait()
