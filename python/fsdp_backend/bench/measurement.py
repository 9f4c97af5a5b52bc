"""Measures one op, dtype and size on both backends. The default group is the stock backend's."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist

import fsdp_backend as fb
from fsdp_backend.bench import nccl_windows
from fsdp_backend.bench.ops import OPS, Allocate
from fsdp_backend.bench.overlap import time_beside
from fsdp_backend.bench.results import Result
from fsdp_backend.bench.session import Session
from fsdp_backend.bench.timing import time_interleaved
from fsdp_backend.bench.values import Values

BUFFERS = ("ordinary", "symmetric")

# Each check has new data, so that what an earlier call left in staging cannot pass it.
_seeds = itertools.count()


@dataclass(frozen=True)
class Case:
    op: str
    dtype: torch.dtype
    size: int

    def granule(self, world_size: int) -> int:
        """Returns the bytes that give each rank one element of each tensor."""
        return OPS[self.op].tensors * world_size * self.dtype.itemsize

    def nbytes(self, world_size: int) -> int:
        """Returns the size that is run: the stock backends need equal shards."""
        return self.size - self.size % self.granule(world_size)


class Collective(Protocol):
    """What `race` needs of an `ops.Op`."""

    group: dist.ProcessGroup

    def run(self) -> None: ...

    def check(self, values: Values) -> bool: ...


@dataclass(frozen=True)
class Contender:
    op: Collective
    buffers: str


@dataclass(frozen=True)
class Comparison:
    """A ratio is above 1 where ours is the faster."""

    case: Case
    ours: Result
    stock: Result

    @property
    def ratio(self) -> float:
        return self.stock.seconds / self.ours.seconds

    @property
    def busy_ratio(self) -> float | None:
        ours, stock = self.ours.busy_seconds, self.stock.busy_seconds
        return None if ours is None or stock is None else stock / ours

    @property
    def is_delegated(self) -> bool:
        return self.ours.path == "stock"

    @property
    def is_loss(self) -> bool:
        """Whether training would be better off with the stock backend at this size."""
        return not self.is_delegated and self.ours.gain_over(self.stock) < 1


def measure(
    case: Case, buffers: Sequence[str], our_group: dist.ProcessGroup, session: Session
) -> list[Result]:
    """Returns the stock backend's results, then ours for each kind of `buffers`."""
    stock_group, device, layout = dist.group.WORLD, session.rank.device, session.rank.layout
    assert stock_group is not None
    nbytes = case.nbytes(layout.world_size)

    def ordinary(numel: int) -> torch.Tensor:
        return torch.empty(numel, dtype=case.dtype, device=device)

    def symmetric(numel: int) -> torch.Tensor:
        tensor = fb.empty(numel, dtype=case.dtype, device=device, group=our_group)
        fb.register(tensor, group=our_group)
        return tensor

    def contender(group: dist.ProcessGroup, kind: str, allocate: Allocate) -> Contender:
        return Contender(OPS[case.op](group, nbytes // case.dtype.itemsize, allocate), kind)

    with ExitStack() as stack:
        contenders = [contender(stock_group, "ordinary", ordinary)]
        wants_window = "symmetric" in buffers and layout.has_peer_gpus
        if wants_window and nccl_windows.can_allocate(stock_group, device):
            window = nccl_windows.window(stock_group, nbytes, case.dtype, device)
            contenders.append(contender(stock_group, "symmetric", stack.enter_context(window)))
            stack.callback(contenders.clear)  # or the window's memory would outlive its pool
        for kind in buffers:
            allocate = ordinary if kind == "ordinary" else symmetric
            contenders.append(contender(our_group, kind, allocate))
        return race(case, nbytes, OPS[case.op].tensors, contenders, session)


def compare(case: Case, results: Sequence[Result]) -> list[Comparison]:
    """Sets each of ours beside the stock backend on the same kind of buffers, if it has that."""
    stock = {result.buffers: result for result in results if result.backend != "fsdp"}
    return [
        Comparison(case, ours, stock.get(ours.buffers, stock["ordinary"]))
        for ours in results
        if ours.backend == "fsdp"
    ]


def find_wrong(results: Sequence[Result]) -> str | None:
    wrong = dict.fromkeys(f"{each.op} on {each.backend}" for each in results if not each.right)
    return f"values differ from the reference: {', '.join(wrong)}." if wrong else None


def race(
    case: Case, nbytes: int, tensors: int, contenders: Sequence[Contender], session: Session
) -> list[Result]:
    """Checks each one's values before it is timed, and again afterwards beside the matmul."""
    device, layout, matmul = session.rank.device, session.rank.layout, session.matmul
    calls = [contender.op.run for contender in contenders]

    right_before = [_check(contender.op, case.dtype, device) for contender in contenders]
    idle = time_interleaved(calls, device) if session.timed else [math.nan] * len(calls)
    busy = time_beside(calls, matmul) if session.timed and matmul else [None] * len(calls)

    results = []
    for contender, right, seconds, beside in zip(contenders, right_before, idle, busy, strict=True):
        group = contender.op.group
        calls_before = _count_calls_by_path(group)
        with matmul.running() if matmul else nullcontext():
            right_after = _check(contender.op, case.dtype, device)
        results.append(
            Result(
                op=case.op,
                dtype=str(case.dtype).removeprefix("torch."),
                bytes=nbytes,
                tensors=tensors,
                ranks=layout.world_size,
                backend=dist.get_backend(group),
                buffers=contender.buffers,
                path="+".join(_count_calls_by_path(group) - calls_before),
                seconds=seconds,
                right=right and right_after,
                busy_seconds=beside[0] if beside else None,
                matmul_lost_seconds=beside[1] if beside else None,
            )
        )
    return results


def _check(op: Collective, dtype: torch.dtype, device: torch.device) -> bool:
    right = op.check(Values(op.group.size(), dtype, device, seed=next(_seeds)))
    wrong_ranks = torch.tensor([int(not right)], device=device)
    dist.all_reduce(wrong_ranks)
    return int(wrong_ranks) == 0


def _count_calls_by_path(group: dist.ProcessGroup) -> Counter[str]:
    calls: Counter[str] = Counter()
    if dist.get_backend(group) == "fsdp":
        for paths in fb.report(group)["paths"].values():
            calls.update({path: total["calls"] for path, total in paths.items()})
    return calls
