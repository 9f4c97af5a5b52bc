"""The host's speed targets, each as a ratio of times from one case."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from fsdp_backend.bench.measurement import BUFFERS
from fsdp_backend.bench.results import Result
from fsdp_backend.bench.table import format_size

KIB, MIB = 2**10, 2**20
SHARDED = ("reduce_scatter", "all_gather")
# The least geometric mean of MPI's time over ours.
AGAINST_MPI = {
    ("reduce_scatter", "symmetric"): 3,
    ("all_gather", "symmetric"): 1.5,
    ("reduce_scatter", "ordinary"): 1.5,
    ("all_gather", "ordinary"): 1,
}

# What was timed side by side.
Case = Sequence[Result]
# A ratio, and the result of ours that it is for.
Ratio = tuple[float, Result]


@dataclass(frozen=True)
class Verdict:
    target: str
    ratio: float
    bound: float
    at_least: bool
    where: str = ""

    @property
    def holds(self) -> bool:
        return self.ratio >= self.bound if self.at_least else self.ratio <= self.bound

    def __str__(self) -> str:
        bound = f"{'>=' if self.at_least else '<='} {self.bound:g}"
        word = "holds" if self.holds else "MISSED"
        return f"{self.target:<66}{self.ratio:>7.2f} {bound:<8}{word:<7} {self.where}".rstrip()


def against_mpi(cases: Sequence[Case]) -> Iterator[Verdict]:
    for (op, buffers), bound in AGAINST_MPI.items():
        gains = _gains_over("mpi", cases, op, buffers)
        gains = [(gain, ours) for gain, ours in gains if ours.dtype == "float32"]
        name = f"{op}, {buffers}: MPI / ours"
        yield Verdict(f"{name}, geometric mean", geometric_mean(g for g, _ in gains), bound, True)
        if buffers == "symmetric":
            large = [(gain, ours) for gain, ours in gains if ours.bytes >= 64 * KIB]
            yield _worst(f"{name}, least from 64 KiB", large, 1, at_least=True)


def against_floor(cases: Sequence[Case]) -> Iterator[Verdict]:
    for op in SHARDED:
        gains = _gains_over("floor", cases, op, "symmetric")
        costs = [(1 / gain, ours) for gain, ours in gains if ours.bytes >= MIB]
        yield _worst(f"{op}, symmetric: ours / floor, most from 1 MiB", costs, 1.25, at_least=False)


def second_against_first(name: str, case: Case, bound: float) -> Verdict:
    """For a case that has each of our contenders on one list, and then each on another."""
    firsts, seconds = case[: len(case) // 2], case[len(case) // 2 :]
    costs = [(b.seconds / a.seconds, b) for a, b in zip(firsts, seconds, strict=True)]
    return _worst(f"{case[0].op}: {name}", costs, bound, at_least=False)


def against_gloo(results: Sequence[Result]) -> Iterator[Verdict]:
    keys = dict.fromkeys((result.op, result.bytes) for result in results)
    cases = [[result for result in results if (result.op, result.bytes) == key] for key in keys]
    for op in dict.fromkeys(result.op for result in results):
        gains = [gain for kind in BUFFERS for gain in _gains_over("gloo", cases, op, kind)]
        yield _worst(f"{op}, {results[0].ranks} ranks: Gloo / ours, least", gains, 3, at_least=True)


def _gains_over(backend: str, cases: Sequence[Case], op: str, buffers: str) -> list[Ratio]:
    return [
        (min(rival.seconds for rival in case if rival.backend == backend) / ours.seconds, ours)
        for case in cases
        for ours in case
        if (ours.backend, ours.op, ours.buffers) == ("fsdp", op, buffers)
    ]


def _worst(target: str, ratios: Sequence[Ratio], bound: float, at_least: bool) -> Verdict:
    ratio, ours = (min if at_least else max)(ratios, key=lambda pair: pair[0])
    where = f"at {format_size(ours.bytes)}, {ours.dtype}, {ours.buffers}"
    return Verdict(target, ratio, bound, at_least, where)
