"""The goals, and whether the times meet them."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby

from fsdp_backend.bench.measurement import Comparison
from fsdp_backend.bench.table import format_ratio, format_size

BLOCK_GOAL = 2


def on_block(name: str, reduction: Comparison, gather: Comparison) -> list[str]:
    verdict = "met when idle" if reduction.busy_ratio is None else "met"
    if min(reduction.ratio, reduction.busy_ratio or math.inf) < BLOCK_GOAL:
        verdict = "MISSED"
    stock = reduction.stock.backend
    return [
        f"Goal, a {name} reduced {BLOCK_GOAL} times as fast as with {stock}: {verdict}",
        f"  reduction: {_ratios(reduction)}",
        f"  gather: {_ratios(gather)}",
    ]


def _ratios(comparison: Comparison) -> str:
    busy = f"{format_ratio(comparison.busy_ratio)} beside the matmul"
    if comparison.busy_ratio is None:
        busy = "and no overlap with a matmul"
    path = f". Ours went to {comparison.stock.backend}" if comparison.is_delegated else ""
    return f"{format_ratio(comparison.ratio)} idle, {busy}{path}"


def on_sizes(comparisons: Sequence[Comparison]) -> list[str]:
    """Names each size that loses, and each that could not be judged."""
    stock = comparisons[0].stock.backend
    own = [each for each in comparisons if not each.is_delegated]
    losses = _losses(own, "idle", lambda each: each.ratio)
    losses += _losses(own, "beside the matmul", lambda each: each.busy_ratio)
    unjudged = []
    if delegated := len(comparisons) - len(own):
        unjudged.append(f"  Not judged: {delegated} of {len(comparisons)} rows went to {stock}")
    if apart := sum(each.busy_ratio is None for each in own):
        unjudged.append(f"  Not judged: {apart} of {len(own)} rows did not overlap with the matmul")
    verdict = "MISSED" if losses else "met where judged" if unjudged else "met"
    goal = f"Goal, no size slower than {stock}: {verdict if own else 'not judged'}"
    return [goal, *losses, *unjudged]


def _losses(
    comparisons: Sequence[Comparison], when: str, ratio_of: Callable[[Comparison], float | None]
) -> list[str]:
    def curve(each: Comparison) -> str:
        return f"{each.case.op}, {each.ours.dtype}, {each.ours.buffers}, {when}"

    lines = []
    for name, rows in groupby(sorted(comparisons, key=curve), key=curve):
        lost = [
            f"{format_size(each.case.size)} ({format_ratio(ratio)})"
            for each in rows
            if (ratio := ratio_of(each)) is not None and ratio < 1
        ]
        if lost:
            lines.append(f"  {name}: {', '.join(lost)}")
    return lines
