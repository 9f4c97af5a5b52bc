"""Nothing stays in shared memory, however a rank ends. Each test has a /dev/shm of its own."""

import os
import signal
from pathlib import Path

import pytest

import fsdp_backend as fb
from harness import OUR_PATHS, each
from harness.calls import check_group_works
from hygiene.inspection import PROVIDERS, eventually, ranks_with, window_files

pytestmark = pytest.mark.host_only("it is about host memory")
ONE_HOST = (0, 0)


def use_everything(rank):
    for path in OUR_PATHS:
        check_group_works(rank.via(path))
    assert len(window_files()) >= 3  # the board, the staging and the pool


def assert_nothing_is_left(ranks):
    eventually(lambda: not ranks.hosts.processes(0))
    assert ranks.hosts.shared_memory(0) == []
    assert ranks.hosts.run(0, "df", "--output=used", "/dev/shm").split()[1] == "0"
    assert "fsdp-backend" not in ranks.hosts.run(0, "cat", "/proc/net/unix")


@each("provider", PROVIDERS)
@each("end", ["leave", "kill"])
def test_after_calls(launcher, provider, end):
    with ranks_with(launcher, provider, hosts=ONE_HOST) as ranks:
        ranks.run(use_everything)
        assert ranks.hosts.shared_memory(0) == []  # no window has a name even now
        getattr(ranks, end)()
        assert_nothing_is_left(ranks)


def make_a_large_window(rank):
    if rank.index == 0:
        os.setsid()  # as under torchrun
        fb.empty(1 << 29)
    signal.pause()


@each("provider", PROVIDERS)
def test_a_kill_of_the_process_group_while_a_window_is_being_filled(launcher, provider):
    with ranks_with(launcher, provider, hosts=ONE_HOST) as ranks:
        pid = ranks.pids[0]
        before = window_files(pid)
        ranks.start(make_a_large_window)
        eventually(lambda: window_files(pid) != before)
        os.kill(pid, signal.SIGSTOP)
        named = list(Path(f"/proc/{pid}/root/dev/shm").rglob("ucx_*"))
        assert len(named) == (provider == "ucx")  # or this kill would prove nothing
        os.killpg(pid, signal.SIGKILL)
        ranks.kill()
        eventually(lambda: not ranks.hosts.shared_memory(0))
        assert ranks.hosts.run(0, "df", "--output=used", "/dev/shm").split()[1] == "0"
