"""Times steps and the collectives within them, in the same way on any backend."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from fsdp_backend import _functions

# What FSDP2 calls, up to torch 2.12 and after it.
_STOCK_CALLS = (
    ("all_gather_single", "reduce_scatter_single")
    if hasattr(dist, "all_gather_single")
    else ("all_gather_into_tensor", "reduce_scatter_tensor")
)
_ADAPTER_CALLS = ("all_gather", "reduce_scatter")


class Stopwatch:
    """Records spans: by the clock on CPU, by events on the current stream on CUDA."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._readings: list[Callable[[], float]] = []

    @contextmanager
    def span(self) -> Iterator[None]:
        if self._device.type == "cuda":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            yield
            end.record()
            # Read later: waiting here would stop FSDP2 from overlapping its streams.
            self._readings.append(lambda: start.elapsed_time(end) / 1e3)
        else:
            started = time.perf_counter()
            yield
            seconds = time.perf_counter() - started
            self._readings.append(lambda: seconds)

    def seconds(self) -> list[float]:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return [read() for read in self._readings]


@contextmanager
def time_collectives(stopwatch: Stopwatch) -> Iterator[None]:
    """Records a span for each collective of FSDP2. They are blocking calls, so it covers them."""
    with ExitStack() as patches:
        for module, names in ((dist, _STOCK_CALLS), (_functions, _ADAPTER_CALLS)):
            for name in names:
                timed = stopwatch.span()(getattr(module, name))
                patches.enter_context(mock.patch.object(module, name, timed))
        yield
