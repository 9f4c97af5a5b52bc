"""A rank on another node that dies in the middle of a message, which Gloo never reports."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

from faults.scenes import assert_lost, die, error_of, on_host
from harness.errors import assert_mentions, naming_rank
from harness.hosts import LAYOUTS
from harness.processes import describe

pytestmark = on_host

# Far more than the sockets' buffers hold.
ELEMENTS = 64 << 20


def lose_rank_1_halfway(rank, call, sender):
    member = rank.in_new_group()
    tensor = torch.full([ELEMENTS], float(rank.index == sender))

    def repeat(member):
        while True:
            if call == "broadcast":
                dist.broadcast(tensor, sender, member.group)
            elif rank.index == sender:
                dist.send(tensor, 1 - sender, member.group, tag=5)
            else:
                dist.recv(tensor, sender, member.group, tag=5)

    def die_once_it_flows():
        if rank.index != sender:
            while not tensor[0]:
                time.sleep(0.001)
            rank.process.signal("flowing")
        if rank.index == 1:
            rank.process.wait_for("flowing", 1 - sender)
            die()

    threading.Thread(target=die_once_it_flows).start()
    message = error_of(member, repeat, call)
    assert_lost(member, naming_rank(1))
    rank.process.destroy()
    return message


@pytest.mark.parametrize(
    ("call", "sender"),
    [
        ("broadcast", 1),
        pytest.param("broadcast", 0, marks=pytest.mark.slow),
        pytest.param("transfer", 1, marks=pytest.mark.slow),
        pytest.param("transfer", 0, marks=pytest.mark.slow),
    ],
)
def test_the_survivor_names_it_before_the_timeout(launcher, call, sender):
    with launcher.fresh(2, hosts=LAYOUTS["2x1"]) as ranks:
        arguments = {"call": call, "sender": sender}
        survivor, _ = outcomes = ranks.attempt(lose_rank_1_halfway, arguments=arguments, seconds=40)
    assert survivor.state == "returned", describe(outcomes)
    assert_mentions(survivor.detail, "rank 0 lost a connection", naming_rank(1))
