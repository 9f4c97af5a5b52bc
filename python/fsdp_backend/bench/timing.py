"""Times calls in alternating batches, so that a machine's slow spells fall on all of them alike."""

import math
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

BATCHES = 7
BATCH_SECONDS = 0.02

Call = Callable[[], None]


def time_interleaved(calls: Sequence[Call], device: torch.device) -> list[float]:
    """Returns each call's seconds: the median over batches, of the slowest rank in each."""
    counts = [_warm_up(call, device) for call in calls]
    batches = [
        [_time_batch(call, count, device) for call, count in zip(calls, counts, strict=True)]
        for _ in range(BATCHES)
    ]
    return slowest_rank(batches, device).median(dim=0).values.tolist()


def _warm_up(call: Call, device: torch.device) -> int:
    """Runs ever longer batches, and returns how many calls fill one: the same on every rank."""
    count = 1
    while True:
        # The better of two, so that one stall does not leave the batches too short.
        tries = [_time_batch(call, count, device) for _ in range(2)]
        seconds = float(slowest_rank(tries, device).min())
        if count * seconds >= BATCH_SECONDS / 4:
            return math.ceil(BATCH_SECONDS / seconds)
        count *= 4


def _time_batch(call: Call, count: int, device: torch.device) -> float:
    # Untimed: it lines the ranks up more closely than a barrier on another backend would.
    call()
    _wait_for(device)
    started = time.perf_counter()
    for _ in range(count):
        call()
    _wait_for(device)
    return (time.perf_counter() - started) / count


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def slowest_rank(seconds: Sequence[float | list[float]], device: torch.device) -> torch.Tensor:
    slowest = torch.tensor(seconds, dtype=torch.float64, device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.cpu()
