"""Memory depends neither on the size of a message nor on the number of calls."""

import math
import random
import resource
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_to_all_single
from torch.utils.checkpoint import checkpoint

import fsdp_backend as fb
from harness import OUR_PATHS, each, on_ranks
from harness.calls import ahead_of_peers, check_group_works
from hygiene.inspection import heap_bytes, private_bytes

MIB = 2**20


def peak_bytes(rank):
    if rank.on_cuda:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@on_ranks(2, fresh=True)
def test_a_large_message_needs_only_the_staging(rank):
    check_group_works(rank)
    fb.all_gather(rank.empty((2 * MIB,)), rank.empty((MIB,)))  # CUDA's staging comes with this
    full = rank.empty((2, 32 * MIB), torch.bfloat16).fill_(rank.index + 1)
    part = rank.empty((32 * MIB,)).zero_()
    before, peak = rank.memory(), peak_bytes(rank)
    with rank.expect(reduce_scatter=1, all_gather=1, all_reduce=1, all_to_all=1):
        dist.all_to_all_single(part.view(torch.bfloat16).view_as(full), full)
        fb.reduce_scatter(part, full, dim=1)
        # On the host, an asynchronous call takes a copy of its input.
        work = fb.all_gather(full, part.add_(rank.index), async_op=rank.on_cuda)
        if work:
            work.wait()
        dist.all_reduce(part)
    assert peak_bytes(rank) - peak < 16 * MIB  # the smallest whole copy would be 64 MiB
    assert rank.memory() == before
    assert [full.amin(1).tolist(), full.amax(1).tolist()] == [[3, 4], [3, 4]]
    assert (part.min().item(), part.max().item()) == (7, 7)


def assert_levels_off(rank, step, steps):
    """Runs `step` so many times, and compares memory after the first quarter and at the end."""
    levels = []
    for number in range(1, steps + 1):
        step(number)
        if number in (steps // 4, steps):
            levels.append((private_bytes(rank), rank.memory()))
    (early, early_report), (late, late_report) = levels
    assert late - early < 8 * MIB
    assert late_report["staging_bytes"] == early_report["staging_bytes"]
    # How many calls are in flight at once varies, and with it the pool's peak.
    assert late_report["pool_bytes"] <= 2 * early_report["pool_bytes"]


@on_ranks(2, paths=OUR_PATHS, fresh=True, seconds=400)
@each("wait", [True, False])
@each("calls", [2000, pytest.param(10_000, marks=pytest.mark.slow)])
def test_calls_of_changing_sizes(rank, wait, calls):
    sizes = random.Random(0)

    def step(number):
        # About 100 KiB a call: keeping even one call in ten alive would pass the limit.
        count = sizes.randrange(1, 16_000)
        source, output = rank.empty((2 * count,)).fill_(number + rank.index), rank.empty((count,))
        work = fb.reduce_scatter(output, source, async_op=True)
        if wait or number % 20 == 0:  # a longer queue has a test of its own
            work.wait()
            assert output[-1].item() == 2 * number + 1

    rank.empty((4 * MIB,))  # grows the pool once, before peers map it
    with rank.expect(reduce_scatter=calls):
        assert_levels_off(rank, step, calls)


@pytest.mark.host_only("on CUDA the driver's queue holds the caller back")
@on_ranks(2, paths=["direct"], fresh=True, seconds=400)
def test_a_rank_that_never_waits_is_held_back_by_a_slow_peer(rank):
    sizes, peak, total = random.Random(0), 0, torch.zeros(1000)
    with rank.expect(reduce_scatter=10_000):
        for number in range(10_000):
            count = sizes.randrange(500, 1000)
            source = rank.empty((2 * count,)).fill_(1 + rank.index)
            work = fb.reduce_scatter(total[:count], source, accumulate=True, async_op=True)
            if rank.index == 1:
                work.wait()
                time.sleep(1e-4)
            elif number % 100 == 0:
                peak = max(peak, rank.memory()["pool_used_bytes"])
        work.wait()
    assert (total[:500] == 30_000).all()
    assert peak < 1100 * 8192  # all of the calls' inputs take 60 MB


@pytest.mark.slow
@pytest.mark.host_only("on CUDA the driver's queue holds the caller back")
@on_ranks(2)
def test_a_rank_is_not_held_back_for_good_by_a_peer_that_waits_for_it(rank):
    check_group_works(rank)
    tensors = [torch.tensor([number + rank.index]) for number in range(1500)]
    with rank.expect(all_reduce=len(tensors)):
        with ahead_of_peers(rank):
            works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        works[-1].wait()
    assert torch.cat(tensors).tolist() == list(range(1, 3000, 2))


@on_ranks(2, paths=OUR_PATHS, seconds=400)
@each("count", [5000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_call_has_no_limit_on_its_tensors(rank, count):
    values = torch.arange(2.0 * count, device=rank.device)
    inputs, output = rank.place(values + rank.index), rank.empty((count,)).zero_()
    with rank.expect(reduce_scatter=1):
        fb.reduce_scatter(output.split(1), inputs.split(2))
    assert torch.equal(output, 2 * values[rank.index :: 2] + 1)


@on_ranks(2, fresh=True, seconds=400)
def test_all_to_all_with_new_splits_at_every_call(rank):
    source, output = rank.empty((40_000,)).fill_(rank.index), rank.empty((40_000,))

    def step(number):
        splits = [number, 40_000 - number][:: -1 if rank.index else 1]
        dist.all_to_all_single(output, source, splits, splits)

    calls = 400 if rank.on_cuda else 20_000
    with rank.expect(all_to_all=calls):
        assert_levels_off(rank, step, calls)
    assert output.sum().item() == (calls if rank.index else 40_000 - calls)


@pytest.mark.host_only("about waits inside Gloo")
@on_ranks(2, env={"TORCH_FR_BUFFER_SIZE": "10"})
@each("call", ["broadcast", "send"])
def test_a_wait_inside_gloo_leaves_nothing_on_the_heap(rank, call):
    tensor, calls, levels = torch.zeros(1), 3000, []
    transfer = dist.recv if rank.index else dist.send
    op = "recv" if call == "send" and rank.index else call
    with rank.expect(**{op: 2 * calls + 1}):
        for number in range(2 * calls + 1):
            tensor.fill_(-1 if rank.index else number)
            dist.broadcast(tensor, 0) if call == "broadcast" else transfer(tensor, 1 - rank.index)
            assert tensor.item() == number
            if number % calls == 0:
                levels.append(heap_bytes())
    assert levels[2] - levels[1] < 40 * calls  # a new thread for each wait costs 120 bytes


@on_ranks(2, fresh=True)
def test_all_to_all_under_activation_checkpointing(rank):
    def layer(x):
        return all_to_all_single(torch.empty_like(x), x * x).sin()

    def step(number):
        x = rank.empty((2, 25_000)).fill_(rank.index + 1).requires_grad_()
        (checkpoint(layer, x, use_reentrant=False).sum() * (rank.index + 3)).backward()
        # Row r went to rank r, whose loss has the weight r + 3.
        slope = 2 * (rank.index + 1) * math.cos((rank.index + 1) ** 2)
        torch.testing.assert_close(
            x.grad, x.new_tensor([[3 * slope], [4 * slope]]).expand_as(x.grad)
        )

    with rank.expect(all_to_all=3 * 200):  # forward, again to recompute, and backward
        assert_levels_off(rank, step, 200)
