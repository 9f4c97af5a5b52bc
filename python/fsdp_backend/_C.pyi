from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch._C._distributed_c10d import Backend, Store, Work

built_with_cuda: bool

class Path:
    __members__: ClassVar[dict[str, Path]]
    @property
    def name(self) -> str: ...

class Options(Backend.Options):
    _staging_size: int
    _pool_limit: int
    _sm_limit: int
    _strict: bool
    _path: Path
    _attach: bool
    _verify: int
    def __init__(self, other: Options = ...) -> None: ...

class ProcessGroupFSDP(Backend):
    def __init__(
        self, store: Store, gloo: Backend, nccl: Backend | None, options: Options
    ) -> None: ...
    @property
    def _options(self) -> Options: ...
    @property
    def _nccl(self) -> Backend | None: ...
    @property
    def _bound_device(self) -> torch.device | None: ...
    def _reduce_scatter(
        self,
        outputs: object,
        inputs: object,
        op: object,
        scale: object,
        dim: object,
        accumulate: bool,
        async_op: bool,
    ) -> Work | None: ...
    def _all_gather(
        self, outputs: object, inputs: object, dim: object, async_op: bool
    ) -> Work | None: ...
    def _empty(self, size: Sequence[int], like: torch.Tensor) -> torch.Tensor: ...
    def _register(self, tensors: Sequence[torch.Tensor]) -> None: ...
    def _count_fallback(self, op: str, reason: str) -> None: ...
    def _fall_back(self, op: str, reason: str) -> None: ...
    def _report(self) -> dict[str, Any]: ...

def set_ucx_directory(directory: str) -> None: ...
def await_host_calls() -> None: ...
def host_provider() -> str: ...
