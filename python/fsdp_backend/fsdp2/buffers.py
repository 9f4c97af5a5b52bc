"""Flat, registered all-gather buffers that layers take turns with.

Copy engines need every rank to pass the very tensors that were paired, and pairing is collective.
So which buffer serves a call follows from the sequence of calls alone: never from an event's
state, from garbage collection, or from what one rank's pool happens to hold.
"""

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from fsdp_backend import _functions

# One is being filled while the other is being copied out.
_ENOUGH_TO_OVERLAP = 2
# Sizes past this many stay unpaired. They are still direct, by a kernel.
_MOST_PAIRED_SIZES = 64


def forbidden_by_strict(error: dist.DistBackendError) -> bool:
    """The option guards the user's own requests, and nobody asked for the adapter's buffers."""
    return "the option strict" in str(error)


def why_unpaired(tensor: torch.Tensor, group: dist.ProcessGroup) -> str | None:
    """Registers the tensor. Says why it could not be paired, which all ranks then agree on."""

    def refusals() -> Counter[str]:
        fallbacks = _functions.report(group)["fallbacks"]
        return Counter({f["reason"]: f["count"] for f in fallbacks if f["op"] == "register"})

    before = refusals()
    try:
        _functions.register(tensor, group=group)
    except dist.DistBackendError as error:
        if not forbidden_by_strict(error):
            raise
        return str(error)
    return next(iter(refusals() - before), None)


@dataclass(eq=False)
class Buffer:
    memory: torch.Tensor  # bytes; on some ranks more than `capacity`
    capacity: int
    last_read: Any = None  # an event, on a device that has them
    paired_sizes: set[int] = field(default_factory=set)


class Buffers:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._device = group, device
        self._free: list[Buffer] = []  # the one that was given back last is last
        self._taken: list[Buffer] = []
        self._refused_capacity = float("inf")
        # Memory for new buffers. It may differ between ranks, so it decides nothing.
        self._spare: list[Buffer] = []

    def start_over(self) -> None:
        self._spare += self._free
        self._free, self._taken, self._refused_capacity = [], [], float("inf")

    def take(self, size: int, usual_size: int) -> Buffer | None:
        """A buffer that the current stream may write, or None if some rank's pool is full."""
        fitting = [buffer for buffer in self._free if buffer.capacity >= size]
        capacity = max(size, usual_size)
        too_few = len(self._free) + len(self._taken) < _ENOUGH_TO_OVERLAP
        buffer = None
        if (too_few or not fitting) and capacity < self._refused_capacity:
            self._spare += [small for small in self._free if small not in fitting]
            self._free = list(fitting)
            buffer = self._make(capacity, size)
        if buffer is None:
            if not fitting:
                return None
            buffer = fitting[0]
            self._free.remove(buffer)

        self._taken.append(buffer)
        if len(self._free) + len(self._taken) >= _ENOUGH_TO_OVERLAP:
            self._spare.clear()
        if size not in buffer.paired_sizes and len(buffer.paired_sizes) < _MOST_PAIRED_SIZES:
            _functions.register(buffer.memory[:size], group=self._group)
            buffer.paired_sizes.add(size)
        if buffer.last_read is not None:
            self._current_stream().wait_event(buffer.last_read)
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        """The current stream has been given the last work that touches it."""
        if buffer in self._taken:  # else it is from before `start_over`
            buffer.last_read = self._current_stream().record_event()
            self._taken.remove(buffer)
            self._free.append(buffer)

    def _make(self, capacity: int, size: int) -> Buffer | None:
        spares = [spare for spare in self._spare if spare.memory.numel() >= capacity]
        if spare := min(spares, key=lambda spare: spare.memory.numel(), default=None):
            self._spare.remove(spare)
            buffer = Buffer(spare.memory, capacity, spare.last_read)
        else:
            buffer = Buffer(self._allocate(capacity), capacity)
        if why_unpaired(buffer.memory[:size], self._group) is not None:
            self._refused_capacity = capacity
            return None
        buffer.paired_sizes.add(size)
        return buffer

    def _allocate(self, size: int) -> torch.Tensor:
        # A buffer made for an evaluation is written in training too.
        with torch.inference_mode(False):
            with contextlib.suppress(dist.DistBackendError):  # a full pool, under `strict`
                return _functions.empty(
                    size, dtype=torch.uint8, device=self._device, group=self._group
                )
            return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _current_stream(self) -> Any:
        return torch.get_device_module(self._device).current_stream(self._device)
