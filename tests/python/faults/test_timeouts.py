"""A rank that never calls, or calls late."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import fsdp_backend as fb
from faults import scenes as calls
from faults.scenes import SHORT, assert_lost, awaited_ranks, errors_of, group_in, on_host, scenes
from harness import on_hosts, on_ranks
from harness.errors import assert_mentions, naming_rank

pytestmark = on_host


def time_out(rank, all_scenes):
    absent = rank.size - 1
    for member, *_ in all_scenes:
        member.group.set_timeout(timedelta(seconds=2))
    rank.process.meet("ready")
    if rank.index != absent:
        for message in errors_of(all_scenes):
            assert_mentions(message, "timed out after 2000 ms")
            assert awaited_ranks(message) == [absent], message
        for member, *_ in all_scenes:
            assert_lost(member, naming_rank(absent))
    rank.process.meet("failed")


@on_ranks(3)
def test_every_collective_names_the_rank_that_never_called(rank):
    time_out(rank, scenes(rank, calls.COLLECTIVES))
    calls.check_a_new_group_works(rank)


@on_ranks(3, fresh=True)
def test_of_two_missing_ranks_the_stopped_one_is_pointed_out(rank):
    member, pids = group_in(rank, "used"), [None] * rank.size
    dist.all_gather_object(pids, os.getpid())
    member.group.set_timeout(SHORT)
    rank.process.meet("ready")
    if rank.index == 0:
        os.kill(pids[2], signal.SIGSTOP)
        try:
            message = calls.error_of(member, calls.all_reduce, "all_reduce")
        finally:
            os.kill(pids[2], signal.SIGCONT)
        assert awaited_ranks(message) == [1, 2]
        assert message.split("; ")[1:] == [f"rank 2 (process {pids[2]}) is stopped"]
    rank.process.meet("failed")


@pytest.mark.slow
@on_hosts("2x2", "4x1", "3+1")
def test_across_nodes_only_that_rank_is_named(rank):
    waits = (calls.all_reduce, calls.broadcast, calls.all_to_all)
    time_out(rank, scenes(rank, waits, states=("used", "new")))


@on_ranks(2)
def test_a_shorter_timeout_ends_a_wait_that_has_begun(rank):
    waits = [wait for wait in calls.WAITS if wait is not calls.monitored_barrier]
    all_scenes = scenes(rank, waits)

    def shorten():
        time.sleep(0.2)  # lets them begin to wait
        for member, *_ in all_scenes:
            member.group.set_timeout(SHORT)

    if rank.index == 0:
        for message in errors_of(all_scenes, shorten):
            assert_mentions(message, "timed out after 500 ms waiting for (rank 1|any rank)")
    rank.process.meet("failed")


@on_ranks(3)
def test_a_slow_rank_is_waited_for_and_so_is_a_longer_timeout(rank):
    members = [group_in(rank, state) for state in calls.STATES]
    tensors = [torch.tensor([rank.index + 1.0]) for _ in members]
    rank.process.meet("ready")
    if rank.index == 2:
        time.sleep(2.5)
    works = []
    for member, tensor in zip(members, tensors, strict=True):
        member.group.set_timeout(timedelta(seconds=1.5))
        works.append(dist.all_reduce(tensor, group=member.group, async_op=True))
        time.sleep(0.05)  # lets it begin to wait
        member.group.set_timeout(timedelta(minutes=10))
    for work, tensor in zip(works, tensors, strict=True):
        work.wait()
        assert tensor.item() == 6


@on_ranks(2)
def test_a_wait_that_times_out_leaves_its_call_running(rank):
    member, tensor = group_in(rank, "used"), torch.tensor([rank.index + 1.0])
    if rank.index == 1:
        rank.process.wait_for("gave up", 0)
    work = dist.all_reduce(tensor, group=member.group, async_op=True)
    if rank.index == 0:
        with pytest.raises(dist.DistBackendError, match="wait timed out after 60 ms"):
            work.wait(timedelta(milliseconds=60))
        rank.process.signal("gave up")
    work.wait()
    assert tensor.item() == 3


@on_ranks(2)
def test_destroy_ends_at_the_timeout_of_a_stuck_call(rank):
    for name, options in (("ours", None), ("stock", fb.Options(path="stock"))):
        group = dist.new_group(pg_options=options)
        if rank.index == 0:
            group.set_timeout(SHORT)
            work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            dist.destroy_process_group(group)
            with pytest.raises(dist.DistBackendError, match="waiting for rank 1"):
                work.wait()
        rank.process.meet(name)
        if rank.index == 1:
            dist.destroy_process_group(group)
