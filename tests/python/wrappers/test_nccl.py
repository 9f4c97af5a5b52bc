"""Programs that reach for NCCL itself: symmetric tensors, memory pools and groups of its own."""

import ctypes
import functools
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, fully_shard

import fsdp_backend as fb
from harness import each, on_ranks
from harness.data import assert_same
from wrappers import toy


def with_nccl_windows(body):
    """NCCL has no windows between ranks that share a GPU. torch fixes its choice for a process."""
    size = 2 if torch.cuda.device_count() > 1 else 1
    return pytest.mark.cuda_only(on_ranks(size, fresh=True)(body))


@functools.cache
def _nccl_callbacks():
    # Found among the process's symbols, as by a linked library, so that a preloaded NCCL answers.
    ctypes.CDLL("libnccl.so.2", ctypes.RTLD_GLOBAL)
    nccl, pointer, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t

    @ctypes.CFUNCTYPE(pointer, size, ctypes.c_int, pointer)
    def allocate(count, device, stream):
        data = pointer()
        nccl.ncclMemAlloc(ctypes.byref(data), size(count))
        return data.value

    @ctypes.CFUNCTYPE(None, pointer, size, ctypes.c_int, pointer)
    def free(data, count, device, stream):
        nccl.ncclMemFree(pointer(data))

    return allocate, free


@functools.cache
def allocator_on_nccl():
    """What Megatron takes a minute to compile. torch's own `mem_allocator` needs multicast."""
    addresses = (ctypes.cast(callback, ctypes.c_void_p).value for callback in _nccl_callbacks())
    return torch._C._cuda_customAllocator(*addresses)


def assert_reduces(rank, buffer, path):
    inputs = rank.everyones(buffer.shape)
    shard = torch.empty(buffer.numel() // rank.size, device=rank.device)
    buffer.copy_(inputs[rank.index])
    with rank.record() as activity:
        dist.reduce_scatter_tensor(shard, buffer, group=rank.group)
    assert activity.calls == {("reduce_scatter", path): 1}
    assert_same(shard, sum(inputs).chunk(rank.size)[rank.index])


@with_nccl_windows
@each("flavour", ["NCCL", "CUDA"])
def test_torchs_symmetric_memory(rank, flavour):
    import torch.distributed._symmetric_memory as symmetric

    if symmetric.get_backend(rank.device) != flavour:  # torch refuses to set its default
        symmetric.set_backend(flavour)
    for member in (rank.within(dist.group.WORLD), rank.in_new_group()):
        name = member.group.group_name
        buffer = symmetric.empty(4096, device=rank.device).fill_(rank.index + 1)
        symmetric.rendezvous(buffer, member.group)
        handle = symmetric.rendezvous(buffer, name)
        assert (handle.rank, handle.world_size) == (rank.index, rank.size)
        dist.barrier(member.group)
        peer = (rank.index + 1) % rank.size
        assert handle.get_buffer(peer, (4096,), torch.float32).eq(peer + 1).all()
        dist.barrier(member.group)

        assert dist.distributed_c10d._resolve_process_group(name) is member.group
        assert_reduces(member, buffer, "staged")


@pytest.mark.skipif(
    not hasattr(FSDPModule, "set_symm_mem_for_comm"), reason="this torch's FSDP2 lacks it"
)
@with_nccl_windows
def test_fsdp2_with_symmetric_memory(rank):
    model = toy.Toy().to(rank.device)
    for module in (*model.blocks, model):
        fully_shard(module).set_symm_mem_for_comm()
    toy.train(rank, model, toy.sgd(model.parameters()))
    toy.assert_trained_as_one(rank, model)
    if rank.size > 1:  # or FSDP2 makes no calls
        assert set(fb.report()["paths"]["all_gather"]) == {"staged"}


def pool_with_buffer(rank, allocator):
    pool = torch.cuda.MemPool(allocator)
    with torch.cuda.use_mem_pool(pool):
        # The ranks' buffers lie at different offsets.
        return pool, torch.empty(4096, device=rank.device)[rank.index : rank.index + 2002]


@pytest.mark.cuda_only
@on_ranks(2)
@each("symm", [False, True])
def test_a_registered_pool_is_direct_until_it_is_freed(rank, symm):
    member = rank.in_new_group(small_call_size=0)  # whose NCCL has not yet connected
    backend = member.group._get_backend(rank.device)
    # Each pool is likely to get the addresses of the one before.
    for _ in range(2):
        pool, buffer = pool_with_buffer(rank, allocator_on_nccl())
        assert_reduces(member, buffer, "staged")
        backend.register_mem_pool(pool, symm=symm)
        assert_reduces(member, buffer, "direct")
        dist.all_reduce(buffer.fill_(rank.index + 1), group=member.group)
        assert buffer.eq(3).all()

        backend.deregister_mem_pool(pool)
        dist.barrier(member.group)
        del buffer, pool
        torch.cuda.empty_cache()
    assert not fb.report(member.group)["fallbacks"]


@pytest.mark.cuda_only
@on_ranks(2)
def test_a_pool_that_cannot_be_shared_is_staged(rank):
    member = rank.in_new_group()
    backend = member.group._get_backend(rank.device)
    pool, buffer = pool_with_buffer(rank, None)  # from cudaMalloc
    with member.record() as activity:
        backend.register_mem_pool(pool)
    ((op, reason),) = activity.fallbacks
    assert op == "register_mem_pool"
    assert "ncclMemAlloc" in reason
    assert_reduces(member, buffer, "staged")
    backend.deregister_mem_pool(pool)


@pytest.mark.cuda_only
@on_ranks(3, backend=None)
def test_a_real_nccl_group_beside_ours_that_is_bound_to_a_gpu(rank):
    rank.process.init("fsdp", device_id=rank.device)
    pair = dist.new_group([0, 2], backend="nccl")
    if rank.index != 1:
        total = torch.tensor(rank.index + 1, device=rank.device)
        dist.all_reduce(total, group=pair)
        assert total.item() == 4
        assert pair._get_backend(rank.device).name() in ("nccl", "nccl2")
    dist.barrier()


@pytest.mark.cuda_only
@on_ranks(1, backend=None)
def test_aborting_all_groups_aborts_their_nccl_together(rank):
    rank.process.init()
    groups = [dist.group.WORLD, dist.new_group()]
    backends = [group._get_backend(rank.device) for group in groups]
    for group in groups:
        dist.all_reduce(torch.ones(1, device=rank.device), group=group)
    failed = []

    def note(frame, event, function):
        if event == "c_call" and function.__name__ in ("_group_start", "_group_end"):
            failed.append([backend.get_error().name != "SUCCESS" for backend in backends])

    sys.setprofile(note)
    dist.distributed_c10d._abort_process_group()
    sys.setprofile(None)
    assert all(backend.get_error().name != "SUCCESS" for backend in backends)
    if hasattr(backends[0]._nccl, "_group_start"):  # later releases' NCCL backend has none
        assert failed == [[False, False], [True, True]]
