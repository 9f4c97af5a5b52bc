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
