"""One rank's part in the benchmark: measures each case, and prints its rows as it finishes."""

from collections.abc import Sequence
from itertools import groupby

import torch.distributed as dist

import fsdp_backend as fb
from fsdp_backend._launch import TIMEOUT, Rank
from fsdp_backend.bench import table
from fsdp_backend.bench.measurement import Case, measure


def run_sweep(rank: Rank, cases: Sequence[Case], buffers: Sequence[str]) -> bool:
    """Returns whether all values were right."""
    layout = rank.layout
    rank.print(table.format_preamble(layout))

    all_right = True
    # The ranks agree on counts and verdicts over the stock backend, not the one on trial.
    with rank.process_group(layout.stock_backend):
        our_group = dist.new_group(backend="fsdp", timeout=TIMEOUT)
        for op, cases_of_op in groupby(cases, key=lambda case: case.op):
            rank.print(table.format_heading(op, layout))
            for case in cases_of_op:
                stock, *our_results = measure(case, buffers, our_group, rank.device)
                for ours in our_results:
                    rank.print(table.format_row(case, ours, stock, layout))
                    all_right &= ours.right and stock.right
        rank.print(table.format_closing(fb.report(our_group)))

    if not all_right:
        rank.print("FAILED: the rows marked WRONG differ from the reference.")
    return all_right
