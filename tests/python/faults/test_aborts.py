"""A rank that aborts, is interrupted or dies."""

import ctypes
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from faults import scenes as calls
from faults.scenes import assert_lost, die, error_of, errors_of, group_in, on_host, scenes
from harness import each, on_hosts, on_ranks
from harness.errors import assert_mentions, naming_rank
from harness.hosts import LAYOUTS
from harness.processes import describe

pytestmark = on_host


def abort_all(all_scenes):
    time.sleep(0.2)  # lets them begin to wait
    for member, *_ in all_scenes:
        member.group.abort()


@on_ranks(2)
def test_an_abort_ends_every_wait_of_its_own_rank(rank):
    all_scenes = scenes(rank, calls.WAITS)
    if rank.index == 0:
        for message in errors_of(all_scenes, lambda: abort_all(all_scenes)):
            assert_mentions(message, "rank 0 aborted the group")
        for member, *_ in all_scenes:
            assert_lost(member, "rank 0 aborted the group")
    calls.check_a_new_group_works(rank)


def see_the_last_rank_abort(rank, all_scenes):
    rank.process.meet("ready")
    if rank.index == rank.size - 1:
        abort_all(all_scenes)
    else:
        for message in errors_of(all_scenes):
            assert_mentions(message, f"rank {rank.size - 1} aborted the group")
    rank.process.meet("failed")


@on_ranks(3)
def test_an_abort_ends_every_wait_of_the_peers(rank):
    see_the_last_rank_abort(rank, scenes(rank, calls.WAITS))


@pytest.mark.slow
@on_hosts("2x2", "4x1")
def test_an_abort_reaches_other_nodes(rank):
    see_the_last_rank_abort(rank, scenes(rank, (calls.all_reduce, calls.broadcast), ["used"]))


def interrupt_once_waiting():
    """The signal must find the main thread in the call, and so not running Python."""
    main, seen = threading.main_thread().ident, None
    while (frame := sys._current_frames()[main]) and seen != (frame, frame.f_lasti):
        seen = frame, frame.f_lasti
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGINT)


@on_ranks(2)
def test_ctrl_c_ends_every_wait_and_tells_the_peers(rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    all_scenes = scenes(rank, calls.WAITS, ["used"])
    all_scenes += scenes(rank, [calls.all_reduce, calls.awaited], ["new", "stock"])
    for member, wait, label in all_scenes:
        if rank.index == 0:
            interrupter = threading.Thread(target=interrupt_once_waiting)
            with pytest.raises(KeyboardInterrupt) as raised:
                interrupter.start()
                wait(member)
            interrupter.join()
            assert raised.value.__context__ is None, label
        rank.process.meet(label)
        assert_mentions(error_of(member, calls.barrier, label), "rank 0 was interrupted by Ctrl-C")


@on_ranks(2)
def test_a_programs_own_handler_runs_after_the_call(rank):
    member, seen, tensor = group_in(rank, "used"), [], torch.tensor([rank.index + 1.0])
    before = signal.signal(signal.SIGINT, lambda *_: seen.append(tensor.item()))
    # As an event loop does, which runs its handler once for each byte.
    wakeups, bell = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(bell)

    def interrupt_and_release():
        interrupt_once_waiting()
        time.sleep(0.2)  # a few of the wait's looks
        rank.process.signal("interrupted")

    if rank.index == 0:
        threading.Thread(target=interrupt_and_release).start()
    else:
        rank.process.wait_for("interrupted", 0)
    dist.all_reduce(tensor, group=member.group)
    signal.signal(signal.SIGINT, before)
    assert (tensor.item(), seen) == (3, [3] if rank.index == 0 else [])
    signal.set_wakeup_fd(-1)
    os.close(bell)
    with open(wakeups, "rb") as rung:
        assert len(rung.read()) == len(seen)


@pytest.mark.slow
def test_a_peer_that_leaves_while_the_interpreter_is_busy_has_not_died(launcher):
    with launcher.fresh(2) as ranks:
        receiver, sender = outcomes = ranks.attempt(receive_beside_a_busy_thread)
    assert (receiver.detail, sender.exited_cleanly) == ([7, 1], True), describe(outcomes)


def receive_beside_a_busy_thread(rank):
    def hold_the_interpreter():
        time.sleep(0.2)  # lets the receive begin
        rank.process.signal("busy")
        ctypes.PyDLL(None).sleep(3)

    if rank.index == 1:
        rank.process.wait_for("busy", 0)
        time.sleep(0.3)  # lets the wait ask for the lock
        dist.send(torch.tensor([7]), 0)
        raise SystemExit(0)
    tensor = torch.tensor([0])
    threading.Thread(target=hold_the_interpreter).start()
    source = dist.recv(tensor, 1)
    error = dist.group.WORLD._get_backend(tensor.device).get_error()
    assert error.name == "SUCCESS", error
    return [tensor.item(), source]


def large_broadcasts(member):
    tensor = torch.ones(4 << 20)
    while True:
        dist.broadcast(tensor, group=member.group, group_src=member.size - 1)


def lose_the_last_rank(rank, waits, states):
    all_scenes = scenes(rank, [getattr(calls, name) for name in waits], states)
    busy = (group_in(rank, states[-1]), large_broadcasts, "in the middle of a broadcast")
    rank.process.meet("ready")
    if rank.index == rank.size - 1:
        threading.Timer(0.3, die).start()  # nearly all of the time is spent inside calls
        large_broadcasts(busy[0])
    messages = errors_of([*all_scenes, busy])
    rank.process.destroy()
    return messages


@each(
    "hosts",
    [None, *(pytest.param(LAYOUTS[name], marks=pytest.mark.slow) for name in ("2x2", "4x1"))],
)
def test_a_killed_rank_is_named_in_every_wait(launcher, hosts):
    waits = ["all_reduce", "broadcast", "barrier", "send", "recv"]
    if hosts is None:
        waits += ["register", "monitored_barrier", "scatter_activations"]
    arguments = {"waits": waits, "states": calls.STATES if hosts is None else ["new", "used"]}
    size = len(hosts) if hosts else 3
    with launcher.fresh(size, hosts=hosts) as ranks:
        outcomes = ranks.attempt(lose_the_last_rank, arguments=arguments, seconds=60)
    for outcome in outcomes[:-1]:
        assert outcome.state == "returned", describe(outcomes)
        for message in outcome.detail:
            assert_mentions(message, naming_rank(size - 1), "" if hosts else "has died")
