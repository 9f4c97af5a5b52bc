"""The pool gives memory back. These tests look at the device or the kernel, not at the report."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fsdp_backend as fb
from fsdp_backend import _C
from harness import each, on_ranks
from harness.calls import AllGather, Entry, ReduceScatter, ahead_of_peers
from harness.marks import NO_PACKETS
from hygiene.inspection import eventually, shared_windows
from wrappers.test_nccl import allocator_on_nccl

MIB = 2**20
# The segment that the pool leaves in torch's cache, and those of the tests' small tensors.
SLACK = 6 * MIB
SMALL_GPU = NO_PACKETS | {"VGPU_MEMORY_MB": "128", "FSDP_BACKEND_STAGING_SIZE": "1MiB"}
ALLOCATORS = {
    "native": SMALL_GPU,
    "expandable": SMALL_GPU | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
}


def held(rank):
    """The memory in use on this rank's GPU. On the host, that of all windows that it maps."""
    if rank.on_cuda:
        free, total = torch.cuda.mem_get_info()
        return total - free
    ranges = [addresses.split("-") for addresses in shared_windows()]
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


def pooled(rank, size):
    tensor = fb.empty(size, dtype=torch.uint8, device=rank.device)
    assert _C.is_symmetric(tensor)
    return tensor


def reduce_from(rank, memory, seed=0, path="direct"):
    call = ReduceScatter(rank, Entry((1000,)), seed=seed)
    call.inputs = [memory[-4000:].view(torch.float32).copy_(call.inputs[0])]
    with rank.record() as activity:
        call.complete()
    call.verify()
    assert activity.calls == {("reduce_scatter", path): 1}


def share(rank, memory, seed=0):
    fb.register()
    reduce_from(rank, memory, seed)


def settled(rank):
    """What is held once the group is in use, and the caches are empty."""
    share(rank, pooled(rank, 4000))
    torch.cuda.empty_cache()
    if not rank.on_cuda:
        eventually(lambda: held(rank) < 2 * MIB + rank.size * rank.memory()["staging_bytes"])
    return held(rank)


def empty_cache_at_once(rank):
    start = settled(rank)
    for empty_cache in (torch.cuda.empty_cache, torch.accelerator.empty_cache):
        kept, dropped = pooled(rank, 20 * MIB), pooled(rank, 40 * MIB).fill_(1)
        kept[-1] = 7
        del dropped
        empty_cache()
        assert 20 * MIB - SLACK <= held(rank) - start <= 20 * MIB + SLACK
        assert kept[-1] == 7
        del kept
        empty_cache()
        assert held(rank) <= start


def a_shortage_in_torch(rank):
    for is_mapped in (False, True):
        for after_empty_cache in (False, True):
            dropped = pooled(rank, 60 * MIB)
            if is_mapped:
                share(rank, dropped)
            if after_empty_cache:
                torch.cuda.empty_cache()
            del dropped
            torch.empty(90 * MIB, dtype=torch.uint8, device=rank.device)
            torch.cuda.empty_cache()


def a_cache_miss_with_room_to_spare(rank):
    share(rank, pooled(rank, 10 * MIB))
    torch.empty(50 * MIB, dtype=torch.uint8, device=rank.device)
    reduce_from(rank, pooled(rank, 10 * MIB))


def a_shortage_of_ours(rank):
    def fill_torchs_cache():
        free = torch.cuda.mem_get_info()[0]
        torch.empty(free - 30 * MIB, dtype=torch.uint8, device=rank.device)

    torch.cuda.empty_cache()
    fill_torchs_cache()
    pooled(rank, 50 * MIB)
    pooled(rank, 90 * MIB)  # which fits only once the window before it is gone
    torch.cuda.empty_cache()
    call = ReduceScatter(rank.in_new_group(staging_size=64 * MIB), Entry((MIB,)))
    fill_torchs_cache()
    assert not call.check("staged").fallbacks


def every_shortage(rank):
    empty_cache_at_once(rank)
    a_shortage_in_torch(rank)
    a_cache_miss_with_room_to_spare(rank)
    a_shortage_of_ours(rank)


@pytest.mark.virtual_gpu_only
@each("allocator", ALLOCATORS)
def test_torch_and_the_pool_make_room_for_each_other(launcher, allocator):
    with launcher.fresh(2, env=ALLOCATORS[allocator]) as ranks:
        ranks.run(every_shortage)
        ranks.leave()


@pytest.mark.both_devices
@on_ranks(3, env=NO_PACKETS)
def test_peers_unmap_a_window_while_their_programs_wait(rank):
    start = settled(rank)
    memory = pooled(rank, 40 * MIB)
    share(rank, memory)
    shared = held(rank)
    assert shared - start >= 40 * MIB - SLACK
    rank.process.meet("measured")
    pending = AllGather(rank, Entry((3000,)))
    if rank.index == 0:
        rank.process.wait_for("called", 1, 2)
        del memory
        torch.cuda.empty_cache()
        eventually(lambda: held(rank) <= shared - 40 * MIB + SLACK)
        rank.process.signal("released")
        pending.complete()
    else:
        work = pending.issue(async_op=True)  # on CUDA, a kernel that waits for rank 0's host
        rank.process.signal("called")
        rank.process.wait_for("released", 0)
        if not rank.on_cuda:
            eventually(lambda: held(rank) == shared - 40 * MIB)
        work.wait()
    pending.verify()


@pytest.mark.virtual_gpu_only
@on_ranks(2, env=NO_PACKETS)
def test_empty_cache_does_not_wait_for_a_stopped_peer(rank):
    start = settled(rank)
    processes = [None] * 2
    dist.all_gather_object(processes, os.getpid())
    share(rank, pooled(rank, 40 * MIB))
    with ahead_of_peers(rank) as is_ahead:
        if is_ahead:
            os.kill(processes[1], signal.SIGSTOP)
            try:
                eventually(
                    lambda: "\nState:\tT" in Path(f"/proc/{processes[1]}/status").read_text()
                )
                torch.cuda.empty_cache()
                assert held(rank) - start >= 40 * MIB - SLACK
            finally:
                os.kill(processes[1], signal.SIGCONT)
            eventually(lambda: held(rank) <= start + SLACK)


@pytest.mark.both_devices
@on_ranks(2, env=NO_PACKETS)
def test_a_new_window_is_never_read_through_the_mapping_of_an_old_one(rank):
    for seed in range(4):
        memory = pooled(rank, 4 * MIB)
        if rank.on_cuda and seed > 0:
            reduce_from(rank, memory, seed, "staged")
        share(rank, memory, seed)
        del memory
        if rank.index == seed % 2:
            torch.cuda.empty_cache()


@pytest.mark.virtual_gpu_only
@on_ranks(2, env=NO_PACKETS)
def test_a_graph_keeps_its_windows_while_others_come_and_go(rank):
    dropped, kept = pooled(rank, 4 * MIB), pooled(rank, 4 * MIB)
    share(rank, dropped)
    del dropped
    source, output = kept[:8].view(torch.float32), torch.zeros(1, device=rank.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which empties the cache, so peers unmap during the capture
        fb.reduce_scatter(output, source)
    with rank.record() as activity:
        for step in range(3):
            source.fill_(step + rank.index)
            graph.replay()
            assert output.item() == 2 * step + 1
            other = pooled(rank, 4 * MIB)
            fb.register()
            del other
            torch.cuda.empty_cache()
    assert activity.calls == {("reduce_scatter", "direct"): 1}


@pytest.mark.virtual_gpu_only
@on_ranks(2, env=NO_PACKETS)
def test_the_segments_of_a_registered_pool_are_freed_with_it(rank):
    start = settled(rank)
    backend = rank.process_group._get_backend(rank.device)
    pool = torch.cuda.MemPool(allocator_on_nccl())
    with torch.cuda.use_mem_pool(pool):
        memory = torch.empty(40 * MIB, dtype=torch.uint8, device=rank.device)
    backend.register_mem_pool(pool)
    reduce_from(rank, memory)
    backend.deregister_mem_pool(pool)
    assert held(rank) - start >= 40 * MIB - SLACK
    del memory, pool
    torch.cuda.empty_cache()
    eventually(lambda: held(rank) <= start + SLACK)


@pytest.mark.both_devices
@on_ranks(2, env=NO_PACKETS)
def test_growing_sizes_leave_about_the_largest(rank):
    start = settled(rank)
    for size in range(1, 33):
        memory = pooled(rank, size * MIB)
        if size % 8 == 0:
            share(rank, memory, size)
        del memory
    owners = 1 if rank.on_cuda else rank.size
    eventually(lambda: held(rank) - start <= owners * 32 * MIB + SLACK)
    assert rank.memory()["pool_bytes"] == 32 * MIB
