"""One rank's part in the benchmark: measures each case, and prints its rows as it finishes."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch.distributed as dist

import fsdp_backend as fb
from fsdp_backend._launch import TIMEOUT, Rank, has_timer
from fsdp_backend.bench import advice, plot, table
from fsdp_backend.bench.measurement import Case, Comparison, compare, measure
from fsdp_backend.bench.ops import OPS
from fsdp_backend.bench.progress import progress
from fsdp_backend.bench.results import Result, write_json
from fsdp_backend.options import SIZED_OPS


def run_sweep(
    rank: Rank,
    cases: Sequence[Case],
    buffers: Sequence[str],
    json: Path | None = None,
    picture: Path | None = None,
    timed: bool = True,
) -> bool:
    """Returns whether all values were right."""
    layout = rank.layout
    timed = timed and has_timer(rank.device)
    rank.print(table.format_preamble(layout, timed))

    # The ranks agree on counts and verdicts over the stock backend, not the one on trial.
    with rank.process_group(layout.stock_backend):
        our_group = dist.new_group(backend="fsdp", timeout=TIMEOUT)
        results, comparisons = _measure_all(rank, cases, buffers, our_group, timed)
        rank.print(table.format_closing(fb.report(our_group)))
        if json and rank.index == 0:
            write_json(json, layout.describe(timed), results)
        all_right = all(result.right for result in results)
        if all_right and timed:
            all_right = _advise(rank, comparisons, buffers)

    if picture and not timed:
        rank.print(f"{picture} is not drawn: the device gives no times.")
    elif picture and rank.index == 0:
        plot.draw(picture, layout.describe(), results)
    if not all_right:
        rank.print("FAILED: the rows marked WRONG differ from the reference.")
    return all_right


def _measure_all(
    rank: Rank,
    cases: Sequence[Case],
    buffers: Sequence[str],
    our_group: dist.ProcessGroup,
    timed: bool = True,
) -> tuple[list[Result], list[Comparison]]:
    results: list[Result] = []
    comparisons: list[Comparison] = []
    for index, case in enumerate(cases):
        if index == 0 or case.op != cases[index - 1].op:
            rank.print(table.format_heading(case.op, rank.layout, timed))
        doing = f"{case.op}, {table.format_size(case.size)} of {case.dtype}"
        with progress(index, len(cases), doing) if rank.index == 0 else nullcontext():
            measured = measure(case, buffers, our_group, rank, timed)
        results += measured
        for comparison in compare(case, measured):
            rank.print(table.format_row(comparison))
            comparisons.append(comparison)
    return results, comparisons


def _advise(rank: Rank, comparisons: Sequence[Comparison], buffers: Sequence[str]) -> bool:
    """Tries the option before it prints it, and returns whether the values were right with it.

    All ranks have the same times, so all take the same turns here.
    """
    stock = rank.layout.stock_backend
    lost = list(dict.fromkeys(each.case for each in comparisons if each.is_loss))
    curable = [case for case in lost if OPS[case.op].collective in SIZED_OPS]
    if not lost:
        rank.print(f"\nNo size of ours loses to {stock}, so no option is needed.")
    if curable != lost:
        rank.print(
            f"\nall_to_all loses to {stock} at some sizes, but cannot be sent there by size. "
            "FSDP_BACKEND_PATH=stock sends every call."
        )
    if not curable:
        return True

    value = ",".join(filter(None, [fb.Options().stock_sizes, advice.stock_sizes(comparisons)]))
    rank.print(f"\nThe sizes that lose, now sent to {stock} after the ranks have compared calls:")
    group = dist.new_group(
        backend="fsdp", timeout=TIMEOUT, pg_options=fb.Options(stock_sizes=value)
    )
    results, _ = _measure_all(rank, curable, buffers, group)
    rank.print(
        f"\nThis sends them to {stock}. Keep the ranges whose rows it has made faster:\n"
        f"FSDP_BACKEND_STOCK_SIZES={value}"
    )
    return all(result.right for result in results)
