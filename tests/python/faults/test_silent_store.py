"""The store stops answering while ranks set up memory, as when a stopped rank holds its lock."""

import contextlib
import fcntl
import threading
from datetime import timedelta

import torch

import fsdp_backend as fb
from faults import scenes as calls
from faults.scenes import error_of, group_in, on_host
from harness import each, on_ranks
from harness.errors import assert_mentions

pytestmark = on_host


@contextlib.contextmanager
def silent_store(rank):
    with rank.process.store_file.open() as file:
        rank.process.meet("ready")
        if rank.index == 0:
            fcntl.flock(file, fcntl.LOCK_EX)
        rank.process.meet("locked")
        yield
        rank.process.meet("given up")


def register_a_new_window(member):
    fb.register(fb.empty(16 << 20, dtype=torch.uint8, group=member.group), group=member.group)


SET_UPS = {
    "first call": ("new", calls.all_reduce),
    "new window": ("used", register_a_new_window),
    "activations": ("used", calls.scatter_activations),
}


@on_ranks(2, fresh=True, seconds=40)
@each("set_up", SET_UPS)
@each("ending", ["timeout", "abort"])
def test_the_wait_ends(rank, set_up, ending):
    state, wait = SET_UPS[set_up]
    member = group_in(rank, state)
    with silent_store(rank):
        if ending == "timeout":
            member.group.set_timeout(timedelta(seconds=1))
        else:
            threading.Timer(0.5, member.group.abort).start()
        message = error_of(member, wait, set_up)
    cause = "timed out after .* store" if ending == "timeout" else "aborted the group"
    assert_mentions(message, cause)
    assert_mentions(error_of(member, calls.broadcast, "a later call"), cause)
    calls.check_a_new_group_works(rank)
