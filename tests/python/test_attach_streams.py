"""The FSDP2 adapter on a GPU, with each of FSDP2's streams held up in turn."""

import contextlib
from unittest import mock

import pytest
import torch

from fsdp_backend import _functions
from fsdp_backend.fsdp2.flat_gather import FlatGather
from harness import each, on_ranks
from harness.adapter import BF16, assert_all_direct, check_against_unattached, stack, train
from harness.gpus import VIRTUAL, device_work

pytestmark = pytest.mark.cuda_only

# Layers are alike, so that freed memory is reused at once. Wide ones take the copy engines.
NARROW, WIDE = 256, 2944
# About 10 ms, in which the host enqueues the next layers.
STALL_CYCLES = 20_000_000
# Each is called on the stream that it stands for.
STALL_BEFORE = {
    "nothing": None,
    "reduce_scatter": (_functions, "reduce_scatter"),
    "all_gather": (FlatGather, "__call__"),
    "copy_in": (FlatGather, "allocate"),
    "copy_out": (FlatGather, "finish"),
}


def stalling(rank, where):
    if STALL_BEFORE[where] is None:
        return contextlib.nullcontext()
    owner, name = STALL_BEFORE[where]
    original = getattr(owner, name)

    def stalled(*args, **kwargs):
        torch.cuda._sleep(STALL_CYCLES // (1 + 3 * rank.index))
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, stalled)


def check_training(rank, widths, where, prefetch):
    def program(rank):
        model = stack(rank, widths, mp_policy=BF16)
        layers = list(model)
        model._set_unshard_async_op(prefetch == "asynchronous")
        for index, layer in enumerate(layers if prefetch != "implicit" else []):
            layer.set_modules_to_forward_prefetch(layers[index + 1 : index + 3])
        return train(rank, model)

    with stalling(rank, where):
        assert_all_direct(check_against_unattached(rank, program))


@on_ranks(2)
@each("where", STALL_BEFORE)
@each("prefetch", ["implicit", "explicit", "asynchronous"])
def test_a_stalled_stream_changes_no_bit(rank, where, prefetch):
    # Only the race detector finds a missing wait among short kernels.
    check_training(rank, (NARROW if VIRTUAL else WIDE,) * 6, where, prefetch)


@on_ranks(2)
@each("prefetch", ["implicit"], slow=["explicit", "asynchronous"])
def test_training_on_the_copy_engines(rank, prefetch):
    check_training(rank, (WIDE,) * 4, "reduce_scatter", prefetch)


@on_ranks(2)
def test_large_gathers_launch_no_kernel_of_ours(rank):
    model = stack(rank, (WIDE,) * 3, mp_policy=BF16)
    inputs = torch.ones(5, WIDE, device=rank.device)
    with torch.no_grad():
        model(inputs)
        with device_work() as work:
            model(inputs)
    assert work.copies >= len(model) and work.our_kernel == 0, work
