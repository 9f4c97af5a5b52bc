"""The benchmark's output."""

from typing import Any

from fsdp_backend._launch import Layout
from fsdp_backend.bench.bandwidth import algorithm_bandwidth, bus_bandwidth
from fsdp_backend.bench.measurement import Case, Result
from fsdp_backend.bench.ops import OPS
from fsdp_backend.bench.timing import BATCHES

_ROW = "{:>9}  {:<9} {:<10} {:<7}{} {} {:>8}  {}"
_TIMING = "{:>10}{:>8}{:>8}"


def format_preamble(layout: Layout) -> str:
    return (
        f"{layout.describe()}\n"
        f"Time per blocking call: the median of {BATCHES} interleaved batches, "
        "on each batch's slowest rank.\n"
        "Size is that of the full tensor. algbw and busbw are in GB/s, as in nccl-tests."
    )


def format_heading(op: str, layout: Layout) -> str:
    stock = layout.stock_backend
    title = op
    if OPS[op].tensors > 1:
        title += f": {OPS[op].tensors} tensors, which {stock} needs packed first"
    timings = (_TIMING.format(f"{name} us", "algbw", "busbw") for name in ("fsdp", stock))
    columns = _ROW.format("size", "dtype", "buffers", "path", *timings, "ratio", "values")
    return f"\n{title}\n{columns}"


def format_row(case: Case, ours: Result, stock: Result, layout: Layout) -> str:
    results = {"fsdp": ours, layout.stock_backend: stock}
    wrong = [name for name, result in results.items() if not result.right]
    return _ROW.format(
        format_size(case.size),
        str(case.dtype).removeprefix("torch."),
        ours.buffers,
        ours.path,
        *(_format_timing(case, result.seconds, layout.world_size) for result in results.values()),
        f"{stock.seconds / ours.seconds:.2f}x",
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


def _format_timing(case: Case, seconds: float, world_size: int) -> str:
    nbytes = case.nbytes(world_size)
    return _TIMING.format(
        f"{seconds * 1e6:.1f}",
        f"{algorithm_bandwidth(nbytes, seconds):.3f}",
        f"{bus_bandwidth(case.op, nbytes, seconds, world_size):.3f}",
    )
