"""Measurements as plain data, and their JSON file."""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path

from fsdp_backend.bench.bandwidth import algorithm_bandwidth, bus_bandwidth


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

    @property
    def is_timed(self) -> bool:
        return not math.isnan(self.seconds)

    @property
    def algbw(self) -> float:
        return algorithm_bandwidth(self.bytes, self.seconds)

    @property
    def busbw(self) -> float:
        return bus_bandwidth(self.op, self.bytes, self.seconds, self.ranks)


def write_json(path: Path, setup: str, results: list[Result]) -> None:
    rows = []
    for result in results:
        times = {"seconds": result.seconds, "algbw": result.algbw, "busbw": result.busbw}
        rows.append(
            dataclasses.asdict(result) | (times if result.is_timed else dict.fromkeys(times))
        )
    path.write_text(json.dumps({"setup": setup, "results": rows}, indent=1) + "\n")


def read_json(path: Path) -> tuple[str, list[Result]]:
    document = json.loads(path.read_text())
    names = [field.name for field in dataclasses.fields(Result)]
    rows = document["results"]
    for row in rows:
        if row["seconds"] is None:
            row["seconds"] = math.nan
    return document["setup"], [Result(*(row[name] for name in names)) for row in rows]
