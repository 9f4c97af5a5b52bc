"""The test hosts themselves: if they shared anything, tests across nodes would prove nothing."""

import os
import signal
import socket
from pathlib import Path

import pytest

from harness.hosts import LAYOUTS, address

PORT = 5000
MESSAGE = 1 << 20


def namespaces(rank=None):
    return [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "ipc", "mnt", "pid")]


def leave_a_file(rank):
    Path(f"/dev/shm/rank{rank.index}").touch()


def send_to_host_0(rank):
    if rank.index == 0:
        with socket.create_server((address(0), PORT)) as server:
            rank.process.signal("listening")
            with server.accept()[0] as peer:
                assert len(peer.makefile("rb").read()) == MESSAGE
    else:
        rank.process.wait_for("listening", 0)
        with socket.create_connection((address(0), PORT)) as peer:
            peer.sendall(bytes(MESSAGE))


def find_host_0_silent(rank, cut=False):
    if rank.index == 1:
        if cut:
            rank.process.host.cut()
        with pytest.raises(TimeoutError):  # over a whole link, the connection is refused
            socket.create_connection((address(0), PORT), timeout=0.1)


def test_hosts_share_no_namespace_and_leave_no_process(launcher):
    with launcher.fresh(4, hosts=LAYOUTS["interleaved"], backend=None) as ranks:
        first, second, third, fourth = ranks.run(namespaces)
        assert (first, second) == (third, fourth)
        assert len({*first, *second, *namespaces()}) == 12

        ranks.run(leave_a_file)
        assert ranks.hosts.shared_memory(1) == ["rank1", "rank3"]
        ranks.hosts.run(0, "ipcmk", "--shmem", "4096")
        assert len(ranks.hosts.shared_memory(0)) == 3

        ranks.send_signal(1, signal.SIGTERM)
        outcome = ranks.attempt(namespaces)[1]
        assert (outcome.state, outcome.detail) == ("exited", -signal.SIGTERM)
        pids = [*ranks.pids, ranks.hosts.entrance(0).holder, ranks.hosts.entrance(0).switch]
    assert not [pid for pid in pids if Path(f"/proc/{pid}").exists()]


def test_links_count_bytes_and_can_be_cut(launcher):
    with launcher.fresh(2, hosts=LAYOUTS["2x1"], backend=None) as ranks:
        ranks.run(send_to_host_0)
        assert ranks.hosts.sent_bytes(0) < MESSAGE / 10 < MESSAGE < ranks.hosts.sent_bytes(1)
        ranks.hosts.cut(0)
        ranks.run(find_host_0_silent)
        ranks.hosts.mend(0)
        ranks.run(send_to_host_0)
        ranks.run(find_host_0_silent, arguments={"cut": True})
