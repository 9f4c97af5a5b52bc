"""The groups in which a call can be stuck, and the calls."""

import functools
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import fsdp_backend as fb
from harness import surface
from harness.calls import check_group_works
from harness.errors import assert_mentions

on_host = pytest.mark.host_only("on CUDA a failure ends the process")

# With a channel, before the first call, and with no channel at all.
STATES = ("used", "new", "stock")
SHORT = timedelta(seconds=0.5)


def group_in(rank, state):
    """A new group. Its timeout is far beyond any test's limit."""
    if state == "stock":
        return replace(rank.in_new_group(path="stock"), path="stock")
    member = rank.in_new_group()
    if state == "used":
        dist.all_reduce(torch.ones(1), group=member.group)
    return member


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def collective(call):
    @functools.wraps(call)
    def make(member):
        return getattr(dist, call.__name__)(**call(member)[0], group=member.group)

    return make


def register(member):
    fb.register(fb.empty(8, group=member.group), group=member.group)


def awaited(member):
    dist.all_reduce(torch.ones(4), group=member.group, async_op=True).wait()


def awaited_with_timeout(member):
    dist.all_reduce(torch.ones(4), group=member.group, async_op=True).wait(timedelta(hours=1))


def monitored_barrier(member):
    dist.monitored_barrier(member.group, timedelta(hours=1))


def send(member):
    dist.send(torch.ones(4), group=member.group, group_dst=member.size - 1)


def recv(member):
    dist.recv(torch.ones(4), group=member.group, group_src=member.size - 1)


def recv_from_any(member):
    dist.recv(torch.ones(4), group=member.group)


def scatter_activations(member):
    fb.scatter_activations(torch.ones(4), mode="replicated", group=member.group)


COLLECTIVES = [*map(collective, surface.OP_IN_REPORT), register]
all_reduce, all_to_all = collective(surface.all_reduce), collective(surface.all_to_all)
broadcast, barrier = collective(surface.broadcast), collective(surface.barrier)
# One of each kind of wait.
WAITS = (
    *(all_reduce, broadcast, barrier, all_to_all, monitored_barrier),
    *(awaited, awaited_with_timeout, send, recv, recv_from_any, scatter_activations),
)


def scenes(rank, waits, states=STATES):
    """A group of its own for each wait in each state."""
    return [
        (group_in(rank, state), wait, f"{wait.__name__} in a {state} group")
        for state in states
        for wait in waits
        if (state, wait) != ("stock", scatter_activations)  # which waits for nobody
    ]


def error_of(member, wait, label):
    try:
        wait(member)
    except dist.DistBackendError as error:
        return f"{label}: {error}"
    pytest.fail(f"{label} did not fail")


def errors_of(all_scenes, meanwhile=lambda: None):
    """Waits in all of them side by side."""
    with ThreadPoolExecutor(len(all_scenes)) as pool:
        futures = [pool.submit(error_of, *scene) for scene in all_scenes]
        meanwhile()
        return [future.result() for future in futures]


def assert_lost(member, *patterns):
    """Every kind of later call fails at once, with the cause."""
    assert member.group._get_backend(torch.device("cpu")).get_error().name == "COMM_ERROR"
    for wait in (all_reduce, broadcast, barrier, awaited, send, recv):
        assert_mentions(error_of(member, wait, wait.__name__), *patterns)


def awaited_ranks(message):
    named = re.search(r"waiting for ranks? ([\d, ]+)", message)
    assert named, message
    return [int(number) for number in named[1].split(",")]


def check_a_new_group_works(rank):
    rank.process.meet("failed")
    check_group_works(rank.in_new_group())
