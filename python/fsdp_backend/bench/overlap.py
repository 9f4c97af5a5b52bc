"""Times calls while a matmul runs on another stream, and finds what the matmul loses to them.

An idle GPU has SMs to spare, which favours collectives that are kernels. In training it has none.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch

from fsdp_backend.bench.model import feed_forward_width
from fsdp_backend.bench.timing import BATCH_SECONDS, BATCHES, Call, slowest_rank

_FEWEST_MATMULS = 8
# With their events, about as many as CUDA queues before it makes the host wait.
_MOST_MATMULS = 512
# How much longer than the calls the matmuls are planned to last.
_RESERVE = 1.25


@dataclass(frozen=True)
class Timeline:
    """One batch on one rank, in seconds on the device.

    The timed calls lie between two untimed ones, and no rank ends a collective before all have
    begun it. So if each rank's matmuls last from before the first of those until after the second,
    all ranks' matmuls run during all ranks' timed calls.
    """

    matmuls: Sequence[float]  # when each ended. The calls wait for the first
    start: float  # of the timed calls
    end: float
    finish: float  # of the untimed call after them

    @property
    def overlaps(self) -> bool:
        return self.finish <= self.matmuls[-1]

    def lost_seconds(self, matmul_seconds: float) -> float:
        """How far the matmuls fell behind during the timed calls, given what one takes alone."""
        done = sum(
            (min(end, self.end) - max(start, self.start)) / (end - start)
            for start, end in pairwise(self.matmuls)
            if end > self.start and start < self.end
        )
        return self.end - self.start - done * matmul_seconds


class Matmul:
    """A block's feed-forward projection in bf16, repeated on a stream of its own."""

    def __init__(self, tokens: int, width: int, device: torch.device) -> None:
        hidden = feed_forward_width(width)
        self.device = device
        self.shape = (tokens, width, hidden)
        # Not zeros, which draw less power and so run at a higher clock.
        self._input, self._weight, self._output = (
            torch.randn(size, dtype=torch.bfloat16, device=device)
            for size in ((tokens, width), (hidden, width), (tokens, hidden))
        )
        self._compute = torch.cuda.Stream(device)
        self._communication = torch.cuda.Stream(device, priority=-1)  # as FSDP2's are

    @contextmanager
    def running(self, count: int = 2) -> Iterator[list[torch.cuda.Event]]:
        """Runs the block on another stream beside `count` matmuls, and gives each one's end."""
        torch.cuda.synchronize(self.device)
        ends = []
        with torch.cuda.stream(self._compute):
            for _ in range(count):
                torch.mm(self._input, self._weight.t(), out=self._output)
                ends.append(_mark())
        self._communication.wait_event(ends[0])
        with torch.cuda.stream(self._communication):
            yield ends
        torch.cuda.synchronize(self.device)

    def seconds_alone(self, count: int) -> float:
        with self.running(count + 1) as ends:
            pass
        return ends[0].elapsed_time(ends[-1]) / 1e3 / count

    def record(self, call: Call, calls: int, matmuls: int) -> Timeline:
        with self.running(matmuls) as ends:
            call()
            start = _mark()
            for _ in range(calls):
                call()
            end = _mark()
            call()
            finish = _mark()
        times = [ends[0].elapsed_time(event) / 1e3 for event in (*ends, start, end, finish)]
        return Timeline(times[:-3], *times[-3:])


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


class _Batch:
    """How many calls and matmuls make a contender's batch. All ranks choose the same."""

    def __init__(self, call: Call, matmul: Matmul) -> None:
        self._call, self._matmul = call, matmul
        self.calls = 1
        self._matmuls = _FEWEST_MATMULS

    def calibrate(self, matmul_seconds: float) -> None:
        """Beside the matmul, since there a small call may wait a whole matmul for an SM."""
        while (timeline := self.run()) is not None:
            span = float(slowest_rank([timeline.end - timeline.start], self._matmul.device))
            seconds = span / self.calls
            is_long = span >= BATCH_SECONDS / 4
            self.calls = math.ceil(BATCH_SECONDS / seconds) if is_long else 4 * self.calls
            needed = math.ceil(_RESERVE * (self.calls + 2) * seconds / matmul_seconds)
            self._matmuls = min(_FEWEST_MATMULS + needed, _MOST_MATMULS)
            if is_long:
                return

    def run(self) -> Timeline | None:
        """Repeats with more matmuls until they outlast the calls on every rank, if they can."""
        while self._matmuls:
            timeline = self._matmul.record(self._call, self.calls, self._matmuls)
            if not slowest_rank([float(not timeline.overlaps)], self._matmul.device):
                return timeline
            is_most = self._matmuls == _MOST_MATMULS
            self._matmuls = 0 if is_most else min(2 * self._matmuls, _MOST_MATMULS)
        return None


def time_beside(calls: Sequence[Call], matmul: Matmul) -> list[tuple[float, float] | None]:
    """Returns each call's seconds and the matmul's lost seconds per call, as `time_interleaved`.

    None is for a call that does not overlap with the matmul, such as one that waits for its end.
    """
    alone = float(slowest_rank([matmul.seconds_alone(_FEWEST_MATMULS)], matmul.device))
    batches = [_Batch(call, matmul) for call in calls]
    for batch in batches:
        batch.calibrate(alone)

    samples: list[list[list[float]]] = [[] for _ in batches]
    for _ in range(BATCHES):
        # Anew, for as long as a batch and on each GPU: clocks follow power and temperature.
        own = matmul.seconds_alone(min(math.ceil(BATCH_SECONDS / alone), _MOST_MATMULS))
        for batch, rows in zip(batches, samples, strict=True):
            if (timeline := batch.run()) is not None:
                totals = (timeline.end - timeline.start, timeline.lost_seconds(own))
                rows.append([total / batch.calls for total in totals])
    return [_medians(rows, matmul.device) if len(rows) == BATCHES else None for rows in samples]


def _medians(rows: list[list[float]], device: torch.device) -> tuple[float, float]:
    seconds, lost = slowest_rank(rows, device).median(dim=0).values.tolist()
    return seconds, lost
