"""Each program runs with its dependency, and then without."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

from harness import each

pytestmark = pytest.mark.virtual_gpu_only

RACE_EXIT_CODE = 66


def ready(count=1024):
    tensor = torch.ones(count, device="cuda")
    torch.cuda.synchronize()
    return tensor


def read_after_write(ordered):
    tensor, side = ready(), torch.cuda.Stream()
    tensor.mul_(2)  # has finished before the read begins
    if ordered:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.neg()


def read_that_overtakes_a_write(ordered):
    tensor, side = ready(), torch.cuda.Stream()
    torch.cuda._sleep(100_000_000)
    tensor.mul_(2)
    if ordered:
        torch.cuda.current_stream().synchronize()
    with torch.cuda.stream(side):
        tensor.neg()


def early_reuse(ordered):
    tensor, side = ready(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        tensor.neg()
    if ordered:
        tensor.record_stream(side)
    del tensor
    torch.empty(1024, device="cuda").mul_(2)


def columns(ordered):
    tensor, side = ready().view(32, 32), torch.cuda.Stream()
    tensor[:, :16].mul_(2)
    with torch.cuda.stream(side):
        tensor[:, 16 if ordered else 15 :].neg()


def branches_of_a_graph(ordered):
    tensor, side, graph = ready(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        tensor.mul_(2)
        if ordered:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            tensor.neg()
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()


def poll_by_a_watchdog(ordered):
    tensor, side, event = ready(), torch.cuda.Stream(), torch.cuda.Event()
    tensor.mul_(2)
    event.record()

    def poll():
        while not event.query():
            time.sleep(0.001)

    watchdog = threading.Thread(target=poll)
    watchdog.start()
    watchdog.join()
    if ordered:
        poll()
    with torch.cuda.stream(side):
        tensor.neg()


def unawaited_collective(ordered, call):
    full, shard = ready(), ready(512)
    call(full, shard).wait()  # a first use may wait for the device
    work = call(full, shard)
    if ordered:
        work.wait()
    full.neg()


def unawaited_kernel_of_ours(ordered):
    unawaited_collective(ordered, lambda *both: dist.all_gather_into_tensor(*both, async_op=True))


def unawaited_kernel_of_nccl(ordered):
    unawaited_collective(ordered, lambda full, _: dist.all_reduce(full, async_op=True))


WRITERS = {
    read_after_write: "aten::mul_",
    read_that_overtakes_a_write: "aten::mul_",
    early_reuse: "aten::mul_",
    columns: "aten::mul_",
    branches_of_a_graph: "aten::mul_",
    poll_by_a_watchdog: "aten::mul_",
    unawaited_kernel_of_ours: "fsdpCollective",
    unawaited_kernel_of_nccl: "ncclAllReduce",
}


def run_program(rank, name, ordered):
    globals()[name](ordered)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@each("program", WRITERS)
def test_a_race_ends_the_process_and_names_both_accesses(launcher, program):
    collective = not WRITERS[program].startswith("aten")
    with launcher.fresh(1 + collective, backend="fsdp" if collective else None) as ranks:
        ranks.run(run_program, arguments={"name": program.__name__, "ordered": True})
        outcomes = ranks.attempt(
            run_program, arguments={"name": program.__name__, "ordered": False}, grace=0
        )
    outcome = next(outcome for outcome in outcomes if outcome.state != "hung")
    assert (outcome.state, outcome.detail) == ("exited", RACE_EXIT_CODE), outcome.log
    accesses = outcome.log.split("separates these accesses:\n")[1].splitlines()[:2]
    assert any(WRITERS[program] in line and " writes " in line for line in accesses), accesses
    assert any("aten::neg" in line and " reads " in line for line in accesses), accesses
