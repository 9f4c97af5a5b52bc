"""Measures one op, dtype and size on both backends. The default group is the stock backend's."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.distributed as dist

import fsdp_backend as fb
from fsdp_backend._launch import Layout, Rank
from fsdp_backend.bench import nccl_windows
from fsdp_backend.bench.ops import OPS, Allocate, Op
from fsdp_backend.bench.results import Result
from fsdp_backend.bench.timing import time_interleaved
from fsdp_backend.bench.values import Values

BUFFERS = ("ordinary", "symmetric")

# A group, and the kind and the source of its buffers.
_Contender = tuple[dist.ProcessGroup, str, Allocate]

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


@dataclass(frozen=True)
class Comparison:
    case: Case
    ours: Result
    stock: Result  # its best with such buffers

    @property
    def is_loss(self) -> bool:
        return self.ours.path != "stock" and self.ours.seconds > self.stock.seconds


def measure(
    case: Case, buffers: Sequence[str], our_group: dist.ProcessGroup, rank: Rank, timed: bool = True
) -> list[Result]:
    """Returns the stock backend's results, then ours for each kind of `buffers`."""
    stock_group, device, layout = dist.group.WORLD, rank.device, rank.layout
    assert stock_group is not None
    nbytes = case.nbytes(layout.world_size)

    def ordinary(numel: int) -> torch.Tensor:
        return torch.empty(numel, dtype=case.dtype, device=device)

    def symmetric(numel: int) -> torch.Tensor:
        tensor = fb.empty(numel, dtype=case.dtype, device=device, group=our_group)
        fb.register(tensor, group=our_group)
        return tensor

    with ExitStack() as stack:
        contenders: list[_Contender] = [(stock_group, "ordinary", ordinary)]
        wants_window = "symmetric" in buffers and has_nccl_windows(layout)
        if wants_window and nccl_windows.can_allocate(stock_group, device):
            in_window = nccl_windows.window(stock_group, nbytes, case.dtype, device)
            contenders.append((stock_group, "symmetric", stack.enter_context(in_window)))
        for kind in buffers:
            contenders.append((our_group, kind, ordinary if kind == "ordinary" else symmetric))
        return _race(case, contenders, our_group, rank, timed)


def has_nccl_windows(layout: Layout) -> bool:
    return layout.device_type == "cuda" and layout.world_size > 1 and not layout.shares_gpus


def compare(case: Case, results: Sequence[Result]) -> list[Comparison]:
    """Sets each of ours beside the stock backend. A program with ordinary tensors has no others."""
    comparisons = []
    for ours in (result for result in results if result.backend == "fsdp"):
        rivals = [
            result
            for result in results
            if result.backend != "fsdp" and result.buffers in ("ordinary", ours.buffers)
        ]
        # A wrong one comes first, so that the table shows it.
        comparisons.append(Comparison(case, ours, min(rivals, key=lambda r: (r.right, r.seconds))))
    return comparisons


def _race(
    case: Case,
    contenders: Sequence[_Contender],
    our_group: dist.ProcessGroup,
    rank: Rank,
    timed: bool,
) -> list[Result]:
    device, ranks = rank.device, rank.layout.world_size
    nbytes = case.nbytes(ranks)
    numel = nbytes // case.dtype.itemsize
    ops = [OPS[case.op](group, numel, allocate) for group, _, allocate in contenders]

    right_before = [_check(op, case.dtype, device) for op in ops]
    seconds = time_interleaved([op.run for op in ops], device) if timed else [math.nan] * len(ops)

    results = []
    for op, (_, kind, _), time, right in zip(ops, contenders, seconds, right_before, strict=True):
        calls_before = _count_calls_by_path(our_group)
        right_after = _check(op, case.dtype, device)
        paths = _count_calls_by_path(our_group) - calls_before
        results.append(
            Result(
                op=case.op,
                dtype=str(case.dtype).removeprefix("torch."),
                bytes=nbytes,
                tensors=op.tensors,
                ranks=ranks,
                backend="fsdp" if op.group is our_group else rank.layout.stock_backend,
                buffers=kind,
                path="+".join(paths),
                seconds=time,
                right=right and right_after,
            )
        )
    return results


def _check(op: Op, dtype: torch.dtype, device: torch.device) -> bool:
    right = op.check(Values(op.group.size(), dtype, device, seed=next(_seeds)))
    wrong_ranks = torch.tensor([int(not right)], device=device)
    dist.all_reduce(wrong_ranks)
    return int(wrong_ranks) == 0


def _count_calls_by_path(group: dist.ProcessGroup) -> Counter[str]:
    calls: Counter[str] = Counter()
    for paths in fb.report(group)["paths"].values():
        calls.update({path: total["calls"] for path, total in paths.items()})
    return calls
