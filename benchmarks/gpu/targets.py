"""The table of times, of which several processes print a few rows each."""

import math
import operator

from timers import without_nans

_ROW = "{:<46}{:>12}  {:<38}{:>10}  {:<18}{}"


def heading() -> None:
    print("\n" + _ROW.format("", "Ours", "Its peer", "Result", "Target", "").rstrip(), flush=True)


def row(
    what: str,
    ours: float,
    peer: tuple[str, float],
    result: float,
    form: str,
    *,
    least: float | None = None,
    most: float | None = None,
) -> None:
    """Times are in microseconds. `form` formats the result and its bound."""
    bound, words, holds = (
        (most, "at most", operator.le) if least is None else (least, "at least", operator.ge)
    )
    verdict = "not measured" if math.isnan(result) else "met" if holds(result, bound) else "MISSED"
    cells = [f"{ours:,.1f} us", f"{peer[0]}: {peer[1]:,.1f} us", form.format(result)]
    target = f"{words} {form.format(bound)}"
    print(_ROW.format(what, *map(without_nans, cells), target, verdict), flush=True)
