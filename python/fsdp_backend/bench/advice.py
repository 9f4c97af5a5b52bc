"""The value of the option stock_sizes that sends the sizes that we lose to the stock backend."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from fsdp_backend.bench.measurement import Comparison
from fsdp_backend.bench.ops import OPS
from fsdp_backend.bench.results import Result
from fsdp_backend.options import SIZED_OPS


def against_ordinary(
    comparisons: Sequence[Comparison], results: Sequence[Result]
) -> list[Comparison]:
    """What the option can gain: to NCCL our symmetric buffers are ordinary, not in its windows."""
    ordinary = {
        (each.op, each.dtype, each.bytes): each
        for each in results
        if each.backend != "fsdp" and each.buffers == "ordinary"
    }
    return [
        Comparison(each.case, each.ours, ordinary[each.ours.op, each.ours.dtype, each.ours.bytes])
        for each in comparisons
    ]


def stock_sizes(comparisons: Sequence[Comparison]) -> str:
    """A size is lost if any dtype or kind of buffers loses at it."""
    ranges = []
    for name in SIZED_OPS:
        own = [each for each in comparisons if OPS[each.case.op].collective == name]
        ranges += [f"{name}:{spell(least)}-{spell(most)}" for least, most in _lost_ranges(own)]
    return ",".join(ranges)


def _lost_ranges(comparisons: Sequence[Comparison]) -> Iterator[tuple[int, int]]:
    """Each reaches halfway to the nearest sizes that we win, but never past those measured."""
    sizes = sorted({each.case.size for each in comparisons})
    losses = [each for each in comparisons if each.is_loss]
    lost = {each.case.size for each in losses}
    for is_lost, run in groupby(range(len(sizes)), key=lambda index: sizes[index] in lost):
        if is_lost:
            indices = list(run)
            first, last = indices[0], indices[-1]
            least = math.isqrt(sizes[max(first - 1, 0)] * sizes[first])
            most = math.isqrt(sizes[last] * sizes[min(last + 1, len(sizes) - 1)])
            # What ran was rounded down to equal shards.
            ran = [each.ours.bytes for each in losses if each.case.size == sizes[first]]
            yield min(least, *ran), most


def spell(nbytes: int) -> str:
    """Exactly, as an option takes it."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes and nbytes % scale == 0:
            return f"{nbytes // scale}{unit}"
    return str(nbytes)
