"""What one call gave in the forward pass, kept so that it can be given again."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch._ops import OpOverload
from torch.utils._pytree import tree_map, tree_map_only

from fsdp_backend._finished_work import FinishedWork
from fsdp_backend.checkpointing.call_sites import CallSite


class _BoxableWork(FinishedWork, dist.Work):
    def __init__(self, outputs: list[torch.Tensor]) -> None:
        dist.Work.__init__(self)
        FinishedWork.__init__(self, outputs)


@dataclass(frozen=True)
class _Written:
    """Stands in a result for one of the arguments that the call wrote to."""

    position: int


_WORK = object()  # a real Work would keep the call's tensors alive


@dataclass(eq=False)
class SavedCall:
    """Holds copies: the originals may be changed, reused or freed in ways that no version shows."""

    op: OpOverload
    site: CallSite
    arguments: str
    result: Any = None
    written: list[torch.Tensor] = field(default_factory=list)

    @torch.no_grad()
    def keep(self, result: Any, written: list[torch.Tensor]) -> None:
        positions = {id(tensor): position for position, tensor in enumerate(written)}

        def kept(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return _Written(positions[id(value)]) if id(value) in positions else value.clone()
            return _WORK if isinstance(value, torch.ScriptObject) else value

        self.result = tree_map(kept, result)
        self.written = [tensor.clone() for tensor in written]

    @torch.no_grad()
    def give(self, written: list[torch.Tensor], works: list[dist.Work]) -> Any:
        """Fills `written`. A Work is added to `works`, as C++ does not keep its Python half."""
        for tensor, saved in zip(written, self.written, strict=True):
            (tensor if tensor.shape == saved.shape else tensor.resize_(saved.shape)).copy_(saved)

        def given(value: Any) -> Any:
            if value is _WORK:
                works.append(_BoxableWork(written))
                return works[-1].boxed()
            return written[value.position] if isinstance(value, _Written) else value

        return tree_map(given, tree_map_only(torch.Tensor, torch.clone, self.result))
