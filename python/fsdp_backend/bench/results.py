"""Measurements as plain data, and their JSON file."""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsdp_backend.bench.bandwidth import algorithm_bandwidth, bus_bandwidth

# Times that differ by less than this factor may differ by chance.
MARGIN = 1.05


@dataclass(frozen=True)
class Result:
    """One contender's time for one call."""

    op: str
    dtype: str
    bytes: int  # of the full tensors together
    tensors: int
    ranks: int
    backend: str
    buffers: str
    path: str
    seconds: float  # NaN if it was not timed, which is null in the file
    right: bool  # on every rank
    # Beside the matmul: the call's time, and how far the matmul falls behind for each call.
    # None if there was no matmul, or if the two did not overlap.
    busy_seconds: float | None = None
    matmul_lost_seconds: float | None = None

    @property
    def is_timed(self) -> bool:
        return not math.isnan(self.seconds)

    @property
    def algbw(self) -> float:
        return algorithm_bandwidth(self.bytes, self.seconds)

    @property
    def busbw(self) -> float:
        return bus_bandwidth(self.op, self.bytes, self.seconds, self.ranks)

    def gain_over(self, other: "Result") -> float:
        """Above 1 if training is better off with this one.

        Beside the matmul, a call costs its own time and what the matmul loses. The times on an
        idle GPU decide only where those costs are close or unknown.
        """
        if (own := self._busy_cost()) and (theirs := other._busy_cost()):
            gain = theirs / own
            if max(gain, 1 / gain) > MARGIN:
                return gain
        return other.seconds / self.seconds

    def _busy_cost(self) -> float | None:
        if self.busy_seconds is None or self.matmul_lost_seconds is None:
            return None
        return self.busy_seconds + max(self.matmul_lost_seconds, 0)


def write_json(path: Path, setup: str, results: list[Result], **parts: object) -> None:
    document = {"setup": setup, "results": results, **parts}
    path.write_text(json.dumps(document, indent=1, default=_as_row) + "\n")


def _as_row(item: Any) -> dict[str, Any]:
    row = dataclasses.asdict(item)
    if isinstance(item, Result):
        times = {"seconds": item.seconds, "algbw": item.algbw, "busbw": item.busbw}
        row |= times if item.is_timed else dict.fromkeys(times)
    return row


def read_json(path: Path) -> tuple[str, list[Result]]:
    """Reads the results of the part `sizes`."""
    document = json.loads(path.read_text())
    names = [field.name for field in dataclasses.fields(Result)]
    results = []
    for row in document["results"]:
        if row["seconds"] is None:
            row["seconds"] = math.nan
        results.append(Result(**{name: row[name] for name in names if name in row}))
    return document["setup"], results
