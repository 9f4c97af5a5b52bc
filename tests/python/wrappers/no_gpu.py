"""Lets a wrapper that insists on CUDA make its own calls on CPU tensors.

Streams and events do nothing here, so this shows a wrapper's collectives and not their ordering.
"""

import contextlib
from unittest import mock

import torch


class _Idle:
    """A stream or an event."""

    device = torch.device("cpu")

    def __init__(self, *args, **kwargs):
        pass

    def __eq__(self, other):
        return isinstance(other, _Idle)

    def __getattr__(self, method):
        return _Idle


class _Host(str):
    """Serves both as a device, and as the index in f"cuda:{index}"."""

    def __format__(self, spec):
        return "0"


@contextlib.contextmanager
def cuda_or_host(rank):
    if rank.on_cuda:
        yield
        return
    streams = dict.fromkeys(["Stream", "Event", "current_stream", "synchronize"], _Idle)
    scopes = dict.fromkeys(["stream", "device"], contextlib.nullcontext)
    with (
        mock.patch.multiple(torch.cuda, current_device=lambda: _Host("cpu"), **streams, **scopes),
        mock.patch.multiple(torch.cuda.nvtx, range_push=_Idle, range_pop=_Idle),
        mock.patch.multiple(torch.Tensor, record_stream=_Idle, cuda=lambda tensor: tensor),
    ):
        yield
