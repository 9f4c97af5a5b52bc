"""The counts of work, against what each call must move."""

import pytest
import torch
import torch.distributed as dist

from harness import on_ranks
from harness.calls import AllGather, Entry

pytestmark = pytest.mark.virtual_gpu_only

MIB = 2**20


@on_ranks(2)
def test_each_stream_has_its_own_counts(rank):
    from virtual_gpu import counting

    first, second = torch.ones(2, 1000, device="cuda")
    pinned, side = torch.empty(1000, pin_memory=True), torch.cuda.Stream()
    with counting() as counts:
        first.mul_(2)
        with torch.cuda.stream(side):
            pinned.copy_(second, non_blocking=True)
    main, other = counts.streams[0], counts.streams[side.cuda_stream]
    assert (main.launches, main.kernel_bytes) == ({"aten::mul_": 1}, {"local": 8000})
    assert (other.copies, other.copy_bytes) == (1, {"local": 4000, "host": 4000})
    assert (main.driver_calls, other.driver_calls) == (1, 1)
    assert (main.copies, other.launches) == (0, {})


@on_ranks(2)
def test_bytes_to_peers_are_those_of_the_gather(rank):
    from virtual_gpu import counting

    call = AllGather(rank, Entry((65536,)))
    call.check()
    with rank.expect(all_gather=1), counting() as ours:
        call.issue()
    assert (ours.launches, ours.kernel_bytes["peer"]) == ({"fsdpCollective": 1}, 32768 * 4)
    group = rank.stock_group
    with counting() as stock:
        dist.all_gather_into_tensor(call.outputs[0], call.inputs[0], group)
    assert (stock.launches, stock.kernel_bytes["peer"]) == ({"ncclAllGather": 1}, 32768 * 4)


@on_ranks(2, fresh=True)
def test_the_peak_includes_memory_outside_torchs_allocator(rank):
    from virtual_gpu import counting

    with counting() as counts:
        AllGather(rank, Entry((4096,))).check()
        torch.cuda.empty_cache()
        torch.empty(40 * MIB, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
    ours = rank.memory()["staging_bytes"]
    assert ours > 0
    assert counts.memory >= torch.cuda.memory_reserved() + ours
    assert counts.peak_memory == counts.memory + 40 * MIB
