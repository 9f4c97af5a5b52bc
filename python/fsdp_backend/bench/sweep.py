"""The part `sizes`: measures each case, and prints its rows as it finishes."""

from collections.abc import Sequence

import torch.distributed as dist

import fsdp_backend as fb
from fsdp_backend.bench import advice, table, verdicts
from fsdp_backend.bench.measurement import Case, Comparison, compare, find_wrong, measure
from fsdp_backend.bench.ops import OPS
from fsdp_backend.bench.results import Result
from fsdp_backend.bench.session import Outcome, Session
from fsdp_backend.options import SIZED_OPS


def run_sweep(session: Session, cases: Sequence[Case], buffers: Sequence[str]) -> Outcome:
    with session.group() as our_group:
        results, comparisons = _measure_all(session, cases, buffers, our_group)
        session.rank.print(table.format_closing(fb.report(our_group)))
    outcome = Outcome(results, find_wrong(results))
    if session.timed and not outcome.problem:
        outcome.verdicts = verdicts.on_sizes(comparisons) if session.matmul else []
        _advise(session, advice.against_ordinary(comparisons, results), buffers, outcome)
    return outcome


def _measure_all(
    session: Session, cases: Sequence[Case], buffers: Sequence[str], our_group: dist.ProcessGroup
) -> tuple[list[Result], list[Comparison]]:
    rank = session.rank
    results: list[Result] = []
    comparisons: list[Comparison] = []
    for index, case in enumerate(cases):
        if index == 0 or case.op != cases[index - 1].op:
            rank.print(table.format_heading(_title(case.op, rank.layout.stock_backend), session))
        doing = f"{case.op}, {table.format_size(case.size)} of {case.dtype}"
        with session.progress(index, len(cases), doing):
            measured = measure(case, buffers, our_group, session)
        results += measured
        for comparison in compare(case, measured):
            rank.print(table.format_row(comparison, session))
            comparisons.append(comparison)
    return results, comparisons


def _title(op: str, stock: str) -> str:
    tensors = OPS[op].tensors
    return op if tensors == 1 else f"{op}: {tensors} tensors, which {stock} needs packed first"


def _advise(
    session: Session, comparisons: Sequence[Comparison], buffers: Sequence[str], outcome: Outcome
) -> None:
    """Tries `stock_sizes` before it gives a value. All ranks have the same times to go by."""
    stock = session.rank.layout.stock_backend
    lost = list(dict.fromkeys(each.case for each in comparisons if each.is_loss))
    curable = [case for case in lost if OPS[case.op].collective in SIZED_OPS]
    if not lost and not outcome.verdicts:
        outcome.verdicts.append(f"No size of ours loses to {stock}, so no option is needed.")
    if curable != lost:
        outcome.verdicts.append(
            f"all_to_all loses to {stock} at some sizes, but cannot be sent there by size. "
            "FSDP_BACKEND_PATH=stock sends every call."
        )
    if not curable:
        return

    value = ",".join(filter(None, [fb.Options().stock_sizes, advice.stock_sizes(comparisons)]))
    session.rank.print(
        f"\nThe sizes that lose, now sent to {stock} after the ranks have compared calls:"
    )
    with session.group(stock_sizes=value) as group:
        results, _ = _measure_all(session, curable, buffers, group)
    session.rank.print("\nOf stock_sizes below, keep the ranges whose rows it has made faster.")
    outcome.problem = find_wrong(results)
    outcome.overrides["stock_sizes"] = value
