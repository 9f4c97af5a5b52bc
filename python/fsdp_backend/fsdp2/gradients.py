"""The reduce-scatter of the list of gradients that autograd made, with no packing."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from fsdp_backend import _functions


def plain_tensors(gradients: list[torch.Tensor]) -> list[torch.Tensor] | None:
    """The gradients as tensors that the backend can read, or None if one is not."""
    plain = [g.wait() if isinstance(g, AsyncCollectiveTensor) else g for g in gradients]
    return plain if all(type(gradient) is torch.Tensor for gradient in plain) else None


class GradientHistory:
    """Chooses the dtype in which a gradient travels, on which the ranks must agree.

    Its own dtype will do unless ranks use different parameters. Then one may have accumulated in
    fp32 where another has a fresh bf16 gradient. And from torch 2.15 autograd may leave a bf16
    parameter an fp32 gradient, where FSDP2 gives a rank that did not use it bf16 zeros.
    """

    def __init__(self) -> None:
        self._accumulating = self._may_differ = False
        self._sent: dict[Any, torch.dtype] = {}

    def note_backward(self, unit: Any) -> None:
        """Called as a unit's backward ends, before FSDP2 takes the gradients."""
        sends_zeros = getattr(unit, "reduce_scatter_unused_params", False)
        self._may_differ = self._accumulating or (sends_zeros and _has_free_dtypes(unit))
        self._accumulating = not unit.reduce_grads
        # While HSDP puts off its all-reduce, it also sends zeros for parameters that were used.
        if unit._partial_reduce_output is None:
            self._sent.clear()

    def wire_dtype(self, parameter: Any, own: torch.dtype, reduce: torch.dtype) -> torch.dtype:
        widens = own == reduce or torch.promote_types(own, reduce) == reduce
        keeps_own = widens and not self._may_differ and self._sent.get(parameter, own) == own
        wire = self._sent[parameter] = own if keeps_own else reduce
        return wire


def _has_free_dtypes(unit: Any) -> bool:
    unsharded = (getattr(parameter, "_unsharded_param", None) for parameter in unit.fsdp_params)
    return any(tensor is not None and tensor.grad_dtype is None for tensor in unsharded)


def _reachable_by_others(gradients: list[torch.Tensor]) -> set[int]:
    """The positions of gradients whose memory a tensor outside the list has too.

    Autograd keeps a view as a gradient: of an activation's gradient, say, or of a CUDA graph's
    output. Backward may write to that while another stream has yet to read it.
    """
    storages = [gradient.untyped_storage() for gradient in gradients]
    listed = Counter(storage._cdata for storage in storages)
    # The storage's Python object is a user too.
    shared = {key for key, count in listed.items() if torch._C._storage_Use_Count(key) > count + 1}
    return {index for index, storage in enumerate(storages) if storage._cdata in shared}


class ListReduction:
    """Stands in for FSDP2's default reduce-scatter hook during one call, and for its packed input.

    FSDP2 keeps the input until the compute stream has waited for the reduce-scatter. So the
    gradients, which this holds, return to that stream's allocator at the first safe moment.
    """

    def __init__(
        self,
        parameters: list[Any],
        gradients: list[torch.Tensor],
        history: GradientHistory,
        on_streams: bool,
    ) -> None:
        self._on_streams = on_streams
        self._parameters, self._gradients, self._history = parameters, gradients, history
        self._dims = [parameter.fsdp_placement.dim for parameter in parameters]
        self._gave_input = False
        self._scale = 1.0

    def shapes_for_fsdp(self) -> list[torch.Tensor]:
        """FSDP2 would copy gradients that are sharded along a later dimension into rank order."""
        return [
            gradient if dim == 0 else torch.empty_like(gradient, device="meta")
            for gradient, dim in zip(self._gradients, self._dims, strict=True)
        ]

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Any:
        """FSDP2 asks for the input, on the compute stream, and then for the output."""
        if self._gave_input:
            return torch.empty(*size, dtype=dtype, device=device)
        self._gave_input = True
        exposed = _reachable_by_others(self._gradients) if self._on_streams else set()
        for index, gradient in enumerate(self._gradients):
            wire = self._history.wire_dtype(self._parameters[index], gradient.dtype, dtype)
            if wire != gradient.dtype or index in exposed:
                self._gradients[index] = gradient.to(wire, copy=True)
        return self

    def div_(self, divisor: float) -> "ListReduction":
        """FSDP2 divides the input by a power of two, so that an fp16 sum does not overflow."""
        self._scale /= divisor
        return self

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: "ListReduction",
        group: dist.ProcessGroup,
        op: Any,
    ) -> None:
        _functions.reduce_scatter(
            self._shards_within(output_tensor, group),
            self._gradients,
            op=op,
            scale=self._scale,
            dim=self._dims,
            group=group,
        )
        if not self._on_streams:
            self._gradients = []

    def _shards_within(self, flat: torch.Tensor, group: dist.ProcessGroup) -> list[torch.Tensor]:
        """FSDP2's output has each shard padded to the size of rank 0's. This zeroes the padding."""
        padded_sizes = [parameter.padded_sharded_param_size for parameter in self._parameters]
        shards = list(flat.split([size.numel() for size in padded_sizes]))
        rank = group.rank()
        for index, (size, dim) in enumerate(zip(padded_sizes, self._dims, strict=True)):
            rows = max(self._gradients[index].size(dim) - rank * size[dim], 0)
            if rows < size[dim]:
                padded = shards[index].view(size)
                shards[index], padding = padded.split([rows, size[dim] - rows], dim)
                padding.zero_()
        return shards
