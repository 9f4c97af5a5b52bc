"""The end of a process with calls outstanding, and torchrun's next attempt on the same store."""

import os
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from faults.scenes import on_host
from fsdp_backend import _registration
from harness import on_ranks
from harness.calls import check_group_works
from wrappers.launching import act_as_torchrun, launch

pytestmark = on_host


@on_ranks(2, fresh=True)
def test_exit_on_an_uncaught_exception_waits_for_no_peer(rank):
    if rank.index == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        sys.last_value = ZeroDivisionError()  # as Python does before it runs the exit handlers
        _registration._finish_host_calls(os.getpid())
        assert work.is_completed()
    rank.process.meet("exited")
    with pytest.raises(dist.DistBackendError, match="rank 0 is exiting on an uncaught exception"):
        dist.barrier()


@on_ranks(3, backend=None)
def test_a_group_ignores_what_an_earlier_one_left_in_torchruns_store(rank):
    act_as_torchrun(rank)
    for late in range(rank.size):
        if rank.index == late:
            time.sleep(0.2)  # so that the others look for its address before it has a new one
        dist.init_process_group("fsdp", timeout=timedelta(seconds=30))
        check_group_works(rank)
        rank.process.destroy()


PROGRAM = """
import os, signal, time
from datetime import timedelta
import torch, torch.distributed as dist
import fsdp_backend

attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
time.sleep(attempt * rank)
dist.init_process_group("fsdp", timeout=timedelta(seconds=60))
for step in range(3):
    if (attempt, rank, step) == (0, 1, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    tensor = torch.tensor([rank + 1.0])
    dist.all_reduce(tensor)
    dist.broadcast(tensor, 1)
print(f"attempt {attempt} of rank {rank} has {tensor.item()}", flush=True)
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_torchrun_restarts_a_job_whose_rank_was_killed(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    result = launch("torch.distributed.run", "--max-restarts=1", program, device="cpu")
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        assert f"attempt 1 of rank {rank} has 3.0" in result.stdout
