"""What a real device or NCCL would refuse, or could not do at once."""

import ctypes
import os
import threading

import pytest
import torch
import torch.distributed as dist

import fsdp_backend as fb
from harness import on_ranks

pytestmark = pytest.mark.virtual_gpu_only

MIB = 2**20
P = ctypes.c_void_p


class Cuda:
    """Calls by name, with streams and events as arguments. Each gives CUDA's error code."""

    def __getattr__(self, name):
        function = getattr(ctypes.CDLL("libcuda.so.1"), name)
        return lambda *given: function(*map(self._raw, given))

    @staticmethod
    def _raw(value):
        handle = getattr(value, "cuda_stream", getattr(value, "cuda_event", None))
        return value if handle is None else P(handle)


cuda = Cuda()
GLOBAL, THREAD_LOCAL = 0, 1


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def recorded():
    event = torch.cuda.Event()
    event.record()
    return event


@on_ranks(1, backend=None)
def test_the_rules_of_capture(rank):
    stream, other = torch.cuda.Stream(), torch.cuda.Stream()
    outside, inside, word = recorded(), recorded(), torch.zeros(1, device="cuda")
    context = P()
    cuda.cuCtxGetCurrent(ctypes.byref(context))

    def malloc():
        return cuda.cudaMalloc(ctypes.byref(P()), ctypes.c_size_t(8))

    def unjoined():
        cuda.cudaStreamWaitEvent(other, inside, 0)
        return cuda.cudaMemsetAsync(P(word.data_ptr()), 0, ctypes.c_size_t(4), other)

    # The mode, a call, its error, and that of the capture's end.
    for mode, call, refusal, ending in [
        (GLOBAL, lambda: 0, 0, 0),
        (GLOBAL, lambda: cuda.cudaStreamSynchronize(stream), 900, 901),
        (GLOBAL, malloc, 900, 901),
        (GLOBAL, lambda: in_thread(malloc), 900, 901),
        (THREAD_LOCAL, lambda: in_thread(malloc), 0, 0),
        (THREAD_LOCAL, lambda: in_thread(lambda: cuda.cudaEventQuery(inside)), 907, 901),
        (
            THREAD_LOCAL,
            lambda: in_thread(lambda: cuda.cuCtxRecordEvent(context, outside)),
            900,
            901,
        ),
        (GLOBAL, lambda: cuda.cudaStreamWaitEvent(stream, outside, 0), 905, 901),
        (GLOBAL, lambda: cuda.cudaStreamWaitEvent(P(), inside, 0), 906, 901),
        (GLOBAL, unjoined, 0, 904),
    ]:
        assert cuda.cudaStreamBeginCapture(stream, mode) == 0
        assert cuda.cudaEventRecord(inside, stream) == 0
        assert (call(), cuda.cudaStreamEndCapture(stream, ctypes.byref(P()))) == (refusal, ending)
    assert cuda.cudaStreamBeginCapture(P(), GLOBAL) == 900
    cuda.cudaGetLastError()


@on_ranks(1, backend=None)
def test_the_driver_needs_a_context_and_no_time_passes(rank):
    assert in_thread(lambda: cuda.cuEventCreate(ctypes.byref(P()), 0)) == 201
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    torch.cuda._sleep(10_000_000)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) == 0


@on_ranks(1, env={"VGPU_MEMORY_MB": "128"})
def test_torchs_memory_and_ours_share_the_devices(rank):
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(130 * MIB, dtype=torch.uint8, device="cuda")
    ours = fb.empty(64 * MIB, dtype=torch.uint8, device=rank.device)
    assert torch.cuda.mem_get_info()[0] <= 128 * MIB - ours.nbytes
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(66 * MIB, dtype=torch.uint8, device="cuda")


def overtakes_a_waiting_kernel(rank, behind_an_event):
    """Whether rank 0's other stream runs while its NCCL kernel waits for rank 1."""
    tensor, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    dist.all_reduce(tensor)
    torch.cuda.synchronize()
    if rank.index == 1:
        rank.process.wait_for(f"looked{behind_an_event}", 0)
    work = dist.all_reduce(tensor, async_op=True)
    torch.cuda._sleep(0)
    if behind_an_event:
        work.wait()
    threading.Event().wait(0.1)  # so that the collective is first on an SM
    with torch.cuda.stream(side):
        torch.zeros(1, device="cuda")
        done = recorded()
    for _ in range(50):
        if done.query():
            break
        threading.Event().wait(0.02)
    overtook = done.query()
    rank.process.signal(f"looked{behind_an_event}")
    torch.cuda.synchronize()
    return overtook


@pytest.mark.parametrize(
    ("env", "behind_an_event", "overtakes"),
    [
        ({}, True, True),
        ({"VGPU_SMS": "1"}, False, False),
        ({"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, False, True),
        ({"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, True, False),
    ],
)
def test_sms_and_hardware_queues_limit_overlap(launcher, env, behind_an_event, overtakes):
    with launcher.fresh(2, backend="nccl", env=env) as ranks:
        job = {"arguments": {"behind_an_event": behind_an_event}}
        assert ranks.run(overtakes_a_waiting_kernel, **job)[0] == overtakes


@on_ranks(2, backend=None, env={"VGPU_COUNT": "1"})
def test_nccl_refuses_two_ranks_on_one_gpu(rank):
    del os.environ["NCCL_HOSTID"]  # with which the harness lets ranks share one
    with pytest.raises(RuntimeError, match=r"Duplicate GPU|invalid usage"):
        rank.process.init("nccl")  # later releases connect here
        dist.all_reduce(torch.ones(1, device="cuda:0"))


@on_ranks(1, backend=None)
def test_operators_keep_cudas_rules(rank):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    state = torch.cuda.get_rng_state()
    first = torch.nn.functional.dropout(torch.rand(64, device="cuda"))
    assert not torch.equal(first, torch.nn.functional.dropout(torch.rand(64, device="cuda")))
    torch.cuda.set_rng_state(state)
    torch.cuda._sleep(10_000_000)  # the same values on a busy stream
    assert torch.equal(first, torch.nn.functional.dropout(torch.rand(64, device="cuda")))
