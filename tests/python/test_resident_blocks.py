"""Kernels that wait for peers never keep each other from the SMs for good."""

import contextlib
from functools import partial

import pytest
import torch

import fsdp_backend as fb
from harness import each, on_ranks
from harness.calls import SHARDED, AllReduce, Entry, check_group_works

pytestmark = pytest.mark.virtual_gpu_only

SMS = 4
FEW_SMS = {"VGPU_SMS": str(SMS)}
WIDE = Entry((2**17,))  # enough for a block on every SM


def wide_calls(rank, count, **options):
    members = [rank.in_new_group(sm_limit=128, **options) for _ in range(count)]
    for member in members:
        check_group_works(member)
    return [SHARDED[seed % 2](member, WIDE, seed=seed) for seed, member in enumerate(members)]


def launch_in_opposite_orders(rank, launches):
    first, *others = launches if rank.index == 0 else reversed(launches)
    first()
    rank.process.meet("each GPU is full of a kernel whose peer has not been launched")
    for launch in others:
        launch()
    torch.cuda.synchronize()


def check_in_opposite_orders(rank, calls):
    with contextlib.ExitStack() as stack:
        for call in calls:
            stack.enter_context(call.rank.expect(**{call.name: 1}))
        launch_in_opposite_orders(rank, [partial(call.issue, async_op=True) for call in calls])
    for call in calls:
        call.verify()


@on_ranks(2, env=FEW_SMS, seconds=60)
@each("groups", [2, SMS])
def test_groups_launch_in_opposite_orders(rank, groups):
    # With little staging the calls have several rounds, and so several waits.
    calls = wide_calls(rank, groups, staging_size=2**19)
    check_in_opposite_orders(rank, calls)
    for call in calls:
        call.outputs[0].zero_()
        call.check()


@on_ranks(2, env=FEW_SMS, seconds=60)
def test_nccls_kernel_gets_an_sm(rank):
    check_group_works(rank)
    check_in_opposite_orders(rank, [*wide_calls(rank, 1), AllReduce(rank, WIDE)])


@on_ranks(2, env=FEW_SMS, seconds=60)
def test_graphs_replay_in_opposite_orders(rank):
    def replay(graph, stream):
        with torch.cuda.stream(stream):
            graph.replay()

    calls, launches = wide_calls(rank, 2), []
    for call in calls:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call.issue()
        launches.append(partial(replay, graph, torch.cuda.Stream()))
    launch_in_opposite_orders(rank, launches)
    for call in calls:
        call.verify()
        assert fb.report(call.rank.group)["paths"][call.name]["staged"]["calls"] == 2
