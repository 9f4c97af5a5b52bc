"""The FSDP2 adapter's symmetric memory: how little it takes, and what happens without it."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fsdp_backend as fb
from fsdp_backend import _functions
from fsdp_backend.fsdp2.buffers import Buffers
from fsdp_backend.fsdp2.flat_gather import FlatGather
from harness import each, on_ranks
from harness.adapter import (
    LAYERS,
    STEPS,
    assert_all_direct,
    check_against_unattached,
    stack,
    startup_lines,
    step,
    train,
    usual_calls,
)

DEEP = (64,) * 13
LAYER_BYTES = 64 * 65 * 4
POOL_LIMIT = 4 << 20
# About 10 ms, in which the host enqueues the next writes.
STALL_CYCLES = 20_000_000


def used_bytes(rank):
    return rank.memory()["pool_used_bytes"]


@pytest.mark.both_devices
@on_ranks(2)
@each("rootless", [False, True])
def test_layers_share_two_layers_worth_until_the_model_is_deleted(rank, rootless):
    gc.collect()
    before, seen = used_bytes(rank), []
    model = stack(rank, DEEP, reshard_after_forward=True)
    if rootless:  # each layer is then a root
        model = torch.nn.Sequential(*model)
    for layer in model:
        layer.register_forward_pre_hook(lambda *_: seen.append(used_bytes(rank) - before))
    with rank.record() as activity:
        train(rank, model)
    assert_all_direct(activity)
    assert LAYER_BYTES <= max(seen) < 2.1 * LAYER_BYTES

    del model, layer
    for _ in range(3):  # a tensor's hooks are freed only by the collection after its own
        gc.collect()
    assert used_bytes(rank) == before


@contextlib.contextmanager
def pairings_used(rank):
    """Checks that each gather is into a paired tensor, and that all ranks use the same pairing."""
    paired, used, registered = {}, [], []

    def register(tensor, group, original=_functions.register):
        registered.append(tensor.nbytes)
        paired[tensor.data_ptr(), tensor.nbytes] = len(registered)
        original(tensor, group=group)

    def gather(self, output_tensor, original=FlatGather.__call__, **arguments):
        used.append(paired[output_tensor.data_ptr(), output_tensor.nbytes])
        return original(self, output_tensor=output_tensor, **arguments)

    with (
        mock.patch.object(_functions, "register", register),
        mock.patch.object(FlatGather, "__call__", gather),
    ):
        yield registered
    everyones = [None] * rank.size
    dist.all_gather_object(everyones, used, group=rank.process.cached_group("gloo"))
    assert used and everyones == [used] * rank.size


@pytest.mark.cuda_only
@on_ranks(2)
def test_a_buffer_is_paired_once_for_each_size(rank):
    with pairings_used(rank) as registered:
        model = train(rank, stack(rank))
        settled = len(registered)
        train(rank, model)
    assert len(registered) == settled <= 1 + 2 * LAYERS


@pytest.mark.cuda_only
@on_ranks(2)
def test_ranks_that_delete_models_at_different_times_choose_the_same_buffers(rank):
    kept = []
    with pairings_used(rank), rank.record() as activity:
        for turn, widths in enumerate([(7, 300, 90, 3), (7, 9, 11, 3), (7, 400, 200, 3), DEEP]):
            model = train(rank, stack(rank, widths))
            model[1].unshard(async_op=True)  # takes a buffer that it never gives back
            kept = [*kept, model] if turn % rank.size == rank.index else []
            del model
            gc.collect()
    assert_all_direct(activity)


@pytest.mark.cuda_only
@on_ranks(2)
def test_a_buffer_waits_for_its_last_reader_and_the_largest_is_not_doubled(rank):
    buffers = Buffers(rank.process_group, rank.device)
    writer, reader = torch.cuda.current_stream(), torch.cuda.Stream()
    for _ in range(2):  # the first pairs the buffers, which holds the host back
        taken, read = [], []
        for turn, size in enumerate((9000, 1000, 800, 1000, 9000, 1000)):
            taken.append(buffer := buffers.take(size, usual_size=1000))
            buffer.memory.fill_(turn)
            reader.wait_stream(writer)
            with torch.cuda.stream(reader):
                torch.cuda._sleep(STALL_CYCLES)
                read.append(buffer.memory.clone())
                buffers.give_back(buffer)
        torch.cuda.synchronize()
        assert [buffer.memory.numel() for buffer in taken] == [9000, 1000] * 3
        assert [copy.cpu().unique().tolist() for copy in read] == [[turn] for turn in range(6)]


def fill_the_pool(rank):
    blocks = []
    for size in (POOL_LIMIT // 2, 1 << 16, 512):
        while fb._C.is_symmetric(block := rank.via("direct").empty((size,), torch.uint8)):
            blocks.append(block)
    return blocks


@pytest.mark.both_devices
@on_ranks(2, fresh=True)
def test_a_full_pool_on_any_ranks_means_staged_and_counted(rank):
    lenient, strict = (rank.in_new_group(pool_limit=POOL_LIMIT, strict=s) for s in (False, True))
    blocks = fill_the_pool(lenient)
    for full in ((0, 1), (1,)):
        if rank.index not in full:
            blocks.clear()
        for limited in (lenient, strict):
            with startup_lines() as lines:
                activity = check_against_unattached(limited, lambda r: train(r, stack(r)))
            assert activity.calls == usual_calls("staged")
            counted = sum(n for (op, _), n in activity.fallbacks.items() if op == "all_gather")
            assert counted == 2 * LAYERS * STEPS
            assert all("all-gather staged" in line for line in lines if 0 in full)

    blocks.clear()
    if rank.on_cuda:  # freed blocks return once a fence, set by the next allocation, has passed
        lenient.via("direct").empty((1,))
        torch.cuda.synchronize()
    with lenient.record() as activity:
        step(lenient, stack(lenient))
    assert_all_direct(activity)
