"""An all-gather in place in a registered buffer, between FSDP2's own copy-in and copy-out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fsdp_backend.fsdp2.buffers import Buffer
from fsdp_backend.fsdp2.link import Link, Model


class FlatGather:
    """Stands in for FSDP2's default all-gather hook during one call."""

    def __init__(self, default_hook: Any, link: Link, model: Model) -> None:
        self._default_hook, self._link, self._model = default_hook, link, model
        self._buffer: Buffer | None = None
        self.result: Any = None

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        link, size_bytes = self._link, math.prod(size) * dtype.itemsize
        if link.wants_symmetric and size_bytes > 0:
            self._buffer = link.buffers.take(size_bytes, self._model.usual_bytes(link.group))
            if self._buffer is not None:
                return self._buffer.memory[:size_bytes].view(dtype)
            link.count_full_pool()
        ordinary: torch.Tensor = self._default_hook.allocate(size, dtype=dtype, device=device)
        return ordinary

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._default_hook(*args, **kwargs)

    def describe(self) -> str:
        return "staged" if self._buffer is None else "direct, into registered buffers"

    def finish(self, copy_out: Callable[[], None]) -> None:
        copy_out()
        self._give_back()

    def abandon(self) -> None:
        if self._buffer is not None and self.result is not None:
            if (event := self.result.all_gather_event) is not None:
                event.wait()
            if (work := self.result.all_gather_work) is not None:
                work.wait()
        self._give_back()

    def _give_back(self) -> None:
        if self._buffer is not None:
            self._link.buffers.give_back(self._buffer)
