"""UCX drops a message that comes early to a rank with no memory to keep it in."""

import contextlib

import pytest
import torch.distributed as dist

from chaos.injection import no_more_heap
from harness import SMALL_STAGING, on_hosts
from harness.calls import AllReduce, Entry


@pytest.mark.host_only("UCX carries only host tensors")
@on_hosts("2x2", fresh=True, options={"staging_size": SMALL_STAGING})
def test_the_next_message_is_not_taken_for_a_dropped_one(rank):
    AllReduce(rank, Entry((8,))).check()
    # Of their hundreds of legs, some come early.
    calls = [AllReduce(rank, Entry((300_000,)), seed=seed) for seed in range(5)]
    completed = []
    with (
        pytest.raises(dist.DistBackendError, match="rank 3 had no memory for a message"),
        no_more_heap() if rank.index == 3 else contextlib.nullcontext(),
    ):
        for call in calls:
            call.complete()
            completed.append(call)
    for call in completed:
        call.verify()
