"""What differs between real GPUs and the virtual ones."""

import contextlib
import importlib.util
from types import SimpleNamespace

VIRTUAL = importlib.util.find_spec("virtual_gpu") is not None


@contextlib.contextmanager
def device_work():
    """The block's `copies`, and the launches of `our_kernel`, filled in when it ends."""
    import torch

    work = SimpleNamespace()
    if VIRTUAL:
        from virtual_gpu import counting

        with counting() as counts:
            yield work
        work.copies, work.our_kernel = counts.copies, counts.launches["fsdpCollective"]
        return
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield work
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    work.copies = sum("Memcpy" in name for name in names)
    work.our_kernel = sum("fsdpCollective" in name for name in names)


def take_free_blocks():
    """Fills with ones all that the allocator has cached for the current stream's small tensors."""
    import torch

    own, piece = torch.cuda.current_stream().cuda_stream, 2**20
    sizes = [
        min(block["size"] - start, piece)
        for segment in torch.cuda.memory_snapshot()
        if (segment["stream"], segment["segment_type"]) == (own, "small")
        and not any(segment["segment_pool_id"])
        for block in segment["blocks"]
        if block["state"] == "inactive"
        for start in range(0, block["size"], piece)
    ]
    return [torch.ones(size, dtype=torch.uint8, device="cuda") for size in sorted(sizes)[::-1]]


def never_finished():
    """On virtual GPUs, keeps a finished operation from hiding a race with it."""
    if not VIRTUAL:
        return contextlib.nullcontext()
    from virtual_gpu import behind_the_host

    return behind_the_host()
