"""UCX is given an interface on which packets vanish, as behind a firewall. Gloo's works."""

from datetime import timedelta

import pytest
import torch.distributed as dist

from harness.calls import Entry, ReduceScatter
from harness.hosts import LAYOUTS


def make_a_first_call(rank):
    member = rank.in_new_group()
    member.group.set_timeout(timedelta(seconds=2))
    with pytest.raises(dist.DistBackendError, match="timed out after 2000 ms"):
        ReduceScatter(member, Entry((5000,))).complete()


@pytest.mark.host_only("UCX carries only host tensors")
def test_connecting_ends_at_the_groups_timeout(launcher):
    with launcher.fresh(4, hosts=LAYOUTS["2x2"], env={"UCX_NET_DEVICES": "dead"}) as ranks:
        for host in range(2):
            commands = [
                "ip link add name dead type veth peer name nowhere",
                f"ip address add 198.51.100.{host + 1}/24 dev dead",
                "ip link set dev dead arp off up",
                "ip link set dev nowhere up",
            ]
            ranks.hosts.run(host, "sh", "-ec", "; ".join(commands))
        ranks.run(make_a_first_call, seconds=45)  # the kernel gives up after two minutes
