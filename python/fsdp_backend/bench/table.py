"""The benchmark's output."""

import math
from typing import Any

from fsdp_backend.bench.measurement import Comparison
from fsdp_backend.bench.results import Result
from fsdp_backend.bench.session import Session
from fsdp_backend.bench.timing import BATCHES

_ROW = "{:>9}  {:<9} {:<10} {:<7}{}  {}"
_TIMINGS = "{} {} {:>8}"
_TIMING = "{:>10}{:>8}{:>8}"
# With a matmul: the call on an idle GPU, the call beside the matmul, and what the matmul loses.
_GPU_TIMINGS = "{:>9}{:>9}{:>8}{:>7} |{:>9}{:>9}{:>8} |{:>9}{:>9}"
_GPU_HEADINGS = "{:^33} |{:^26} |{:^18}"


def format_preamble(session: Session) -> str:
    lines = [session.rank.layout.describe(session.timed)]
    if not session.timed:
        return "\n".join([*lines, "Size is that of the full tensor."])
    lines.append(
        f"Time per blocking call: the median of {BATCHES} interleaved batches, "
        "on each batch's slowest rank."
    )
    if session.matmul is None:
        lines.append(
            "Size is that of the full tensor. algbw and busbw are in GB/s, as in nccl-tests."
        )
    else:
        lines += [
            "Size is that of the full tensor. busbw is ours, in GB/s, as in nccl-tests.",
            f"The matmul is {' x '.join(map(str, session.matmul.shape))} in bf16, on another "
            "stream. Its loss is how far it falls behind for each call.",
            "A dash means that the calls would not overlap with it on every rank.",
            "Our symmetric buffers face NCCL's registered windows, or on GPUs without multicast "
            "its ordinary tensors.",
        ]
    return "\n".join(lines)


def format_heading(title: str, session: Session, names: tuple[str, str] | None = None) -> str:
    """`names` are the contenders', if they are not ours and the stock backend."""
    names = names or ("fsdp", session.rank.layout.stock_backend)
    lines, times = ["", title], ""
    if session.timed and session.matmul:
        groups = _GPU_HEADINGS.format("idle GPU, us", "beside the matmul, us", "matmul loses, us")
        lines.append(_ROW.format("", "", "", "", groups, "").rstrip())
        times = _GPU_TIMINGS.format(*names, "ratio", "busbw", *names, "ratio", *names)
    elif session.timed:
        timings = (_TIMING.format(f"{name} us", "algbw", "busbw") for name in names)
        times = _TIMINGS.format(*timings, "ratio")
    return "\n".join([*lines, _ROW.format("size", "dtype", "buffers", "path", times, "values")])


def format_row(comparison: Comparison, session: Session) -> str:
    ours, stock = pair = comparison.ours, comparison.stock
    times = ""
    if session.timed and session.matmul:
        times = _GPU_TIMINGS.format(
            *(_microseconds(result.seconds) for result in pair),
            format_ratio(comparison.ratio),
            f"{ours.busbw:.1f}",
            *(_microseconds(result.busy_seconds) for result in pair),
            format_ratio(comparison.busy_ratio),
            *(_microseconds(result.matmul_lost_seconds) for result in pair),
        )
    elif session.timed:
        times = _TIMINGS.format(*map(_format_timing, pair), format_ratio(comparison.ratio))
    wrong = [result.backend for result in (ours, stock) if not result.right]
    values = f"WRONG on {' and '.join(wrong)}" if wrong else "ok"
    size = format_size(comparison.case.size)
    return _ROW.format(size, ours.dtype, ours.buffers, ours.path, times, values)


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


def format_ratio(ratio: float | None) -> str:
    """Rounded down, so that a narrow miss does not read as 1.00x or 2.00x."""
    return "-" if ratio is None else f"{math.floor(round(100 * ratio, 6)) / 100:.2f}x"


def _microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:.1f}"


def _format_timing(result: Result) -> str:
    bandwidths = (f"{bandwidth:.3f}" for bandwidth in (result.algbw, result.busbw))
    return _TIMING.format(_microseconds(result.seconds), *bandwidths)
