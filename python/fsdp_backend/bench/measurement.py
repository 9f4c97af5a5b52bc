"""Measures one op, dtype and size on both backends. The default group is the stock backend's."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

import fsdp_backend as fb
from fsdp_backend.bench.ops import OPS, Op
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


@dataclass(frozen=True)
class Result:
    buffers: str
    path: str
    seconds: float
    right: bool  # on every rank, both before and after the timed calls


def measure(
    case: Case, buffers: Sequence[str], our_group: dist.ProcessGroup, device: torch.device
) -> list[Result]:
    """Returns the stock backend's result, then ours for each kind of `buffers`."""
    stock_group = dist.group.WORLD
    assert stock_group is not None
    contenders = [(stock_group, "ordinary"), *((our_group, kind) for kind in buffers)]
    ops = [_make_op(case, kind, group, device) for group, kind in contenders]

    right_before = [_check(op, case.dtype, device) for op in ops]
    seconds = time_interleaved([op.run for op in ops], device)

    results = []
    for op, (_, kind), time, right in zip(ops, contenders, seconds, right_before, strict=True):
        calls_before = _count_calls_by_path(our_group)
        right_after = _check(op, case.dtype, device)
        paths = _count_calls_by_path(our_group) - calls_before
        results.append(Result(kind, "+".join(paths), time, right and right_after))
    return results


def _make_op(case: Case, buffers: str, group: dist.ProcessGroup, device: torch.device) -> Op:
    def allocate(numel: int) -> torch.Tensor:
        if buffers == "ordinary":
            return torch.empty(numel, dtype=case.dtype, device=device)
        tensor = fb.empty(numel, dtype=case.dtype, device=device, group=group)
        fb.register(tensor, group=group)
        return tensor

    return OPS[case.op](group, case.nbytes(group.size()) // case.dtype.itemsize, allocate)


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
