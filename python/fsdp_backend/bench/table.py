"""The benchmark's output."""

from typing import Any

from fsdp_backend._launch import Layout
from fsdp_backend.bench.measurement import Comparison, has_nccl_windows
from fsdp_backend.bench.ops import OPS
from fsdp_backend.bench.results import Result
from fsdp_backend.bench.timing import BATCHES

_ROW = "{:>9}  {:<9} {:<10} {:<7}{}  {}"
_TIMINGS = "{} {} {:>8}"
_TIMING = "{:>10}{:>8}{:>8}"


def format_preamble(layout: Layout, timed: bool) -> str:
    if not timed:
        return f"{layout.describe(timed)}\nSize is that of the full tensor."
    windows = (
        "\nBeside our symmetric buffers, NCCL's time is the better of ordinary tensors and, "
        "on GPUs with multicast, registered symmetric windows."
    )
    return (
        f"{layout.describe()}\n"
        f"Time per blocking call: the median of {BATCHES} interleaved batches, "
        "on each batch's slowest rank.\n"
        "Size is that of the full tensor. algbw and busbw are in GB/s, as in nccl-tests."
        f"{windows if has_nccl_windows(layout) else ''}"
    )


def format_heading(op: str, layout: Layout, timed: bool) -> str:
    stock = layout.stock_backend
    title = op
    if OPS[op].tensors > 1:
        title += f": {OPS[op].tensors} tensors, which {stock} needs packed first"
    timings = (_TIMING.format(f"{name} us", "algbw", "busbw") for name in ("fsdp", stock))
    times = _TIMINGS.format(*timings, "ratio") if timed else ""
    columns = _ROW.format("size", "dtype", "buffers", "path", times, "values")
    return f"\n{title}\n{columns}"


def format_row(comparison: Comparison) -> str:
    ours, stock = comparison.ours, comparison.stock
    wrong = [result.backend for result in (ours, stock) if not result.right]
    ratio = f"{stock.seconds / ours.seconds:.2f}x"
    return _ROW.format(
        format_size(comparison.case.size),
        ours.dtype,
        ours.buffers,
        ours.path,
        _TIMINGS.format(_format_timing(ours), _format_timing(stock), ratio)
        if ours.is_timed
        else "",
        f"WRONG on {' and '.join(wrong)}" if wrong else "ok",
    )


def format_closing(report: dict[str, Any]) -> str:
    memory = report["memory"]
    lines = [
        f"\nMemory on rank 0: {format_size(memory['staging_bytes'])} of staging, "
        f"{format_size(memory['copied_bytes'])} copied through temporaries."
    ]
    for fallback in report["fallbacks"]:
        lines.append(f"Fallback of {fallback['op']} (x{fallback['count']}): {fallback['reason']}")
    return "\n".join(lines)


def format_size(nbytes: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.4g} {unit}"
    return f"{nbytes} B"


def _format_timing(result: Result) -> str:
    return _TIMING.format(
        f"{result.seconds * 1e6:.1f}", f"{result.algbw:.3f}", f"{result.busbw:.3f}"
    )
