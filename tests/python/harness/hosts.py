"""Test hosts: sets of network, IPC, mount and PID namespaces, joined by a bridge.

The bridge has a network namespace of its own, so nothing leads to the machine's network. Each
namespace is held by a `cat` that reads a pipe from this process, so all end with it, however it
ends. The hosts keep the machine's name and files, and so look alike to anything but a real test.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

# Each rank's host.
LAYOUTS = {
    "1x2": (0, 0),
    "2x1": (0, 1),
    "2x2": (0, 0, 1, 1),
    "3x2": (0, 0, 1, 1, 2, 2),
    "4x2": (0, 0, 1, 1, 2, 2, 3, 3),
    "2x3": (0, 0, 0, 1, 1, 1),
    "2x4": (0, 0, 0, 0, 1, 1, 1, 1),
    "3+1": (0, 0, 0, 1),
    "4x1": (0, 1, 2, 3),
    "interleaved": (0, 1, 0, 1),
    "shuffled": (2, 0, 1, 1, 2, 0),
}
INTERFACE = "eth0"

_UNPRIVILEGED = os.geteuid() != 0
_ENVIRONMENT = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
_PR_SET_PDEATHSIG = 1


class UnavailableError(Exception):
    """This machine does not let us make namespaces."""


def address(host):
    return f"192.0.2.{host + 1}"


class Hosts:
    """The hosts, as seen from outside them."""

    def __init__(self, count):
        self._holders = []
        try:
            user = "--user --map-root-user" if _UNPRIVILEGED else ""
            self._switch = self._hold(
                f"unshare {user} --net",
                "ip link add name switch type bridge mcast_snooping 0",
                "ip link set switch addrgenmode none up",
            )
            self._pids = [self._add_host(host) for host in range(count)]
        except BaseException:
            self.close()
            raise

    def entrance(self, host):
        return Entrance(host, self._pids[host], self._switch)

    def sent_bytes(self, host):
        return _sent_bytes(self._pids[host])

    def cut(self, host):
        """Drops all that goes to or from the host. Its interface stays up, so nobody is told."""
        _run(f"{_enter(self._switch)} --net ip link set port{host} nomaster".split())

    def mend(self, host):
        _run(f"{_enter(self._switch)} --net ip link set port{host} master switch".split())

    def shared_memory(self, host):
        """The files in the host's /dev/shm, and its System V segments."""
        files = os.listdir(f"/proc/{self._pids[host]}/root/dev/shm")
        return sorted(files) + self.run(host, "cat", "/proc/sysvipc/shm").splitlines()[1:]

    def processes(self, host):
        """The host's command lines, but for its holder's. That reaps no zombie, which has none."""
        commands = []
        for process in Path(f"/proc/{self._pids[host]}/root/proc").iterdir():
            if process.name.isdigit() and process.name != "1":
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    commands.append((process / "cmdline").read_text().replace("\0", " ").strip())
        return [command for command in commands if command]

    def run(self, host, *command):
        """Runs a program on the host, and returns its output."""
        pid = self._pids[host]
        inside = f"{_enter(pid)} --net --ipc --mount --pid=/proc/{pid}/ns/pid_for_children"
        return _run([*inside.split(), *command])

    def close(self):
        while self._holders:
            self._holders.pop().communicate(timeout=60)

    def _add_host(self, host):
        pid = self._hold(
            f"{_enter(self._switch)} unshare --net --ipc --mount --pid --fork --mount-proc",
            "mount -t tmpfs tmpfs /dev/shm",
            "mount -t sysfs sysfs /sys",  # where UCX looks for interfaces
            "ip link set lo up",
            f"ip link add {INTERFACE} type veth peer name port{host}",
            f"ip address add {address(host)}/24 dev {INTERFACE}",
            # Without an IPv6 address, the interface sends nothing of its own accord.
            f"ip link set {INTERFACE} addrgenmode none up",
        )
        _run(f"{_enter(pid)} --net ip link set port{host} netns {self._switch}".split())
        plug = f"ip link set port{host} addrgenmode none master switch up"
        _run(f"{_enter(self._switch)} --net {plug}".split())
        return pid

    def _hold(self, unshare, *commands):
        holder = subprocess.Popen(
            [*unshare.split(), "sh", "-ec", "; ".join([*commands, "echo", "exec cat"])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=_ENVIRONMENT,
        )
        if not holder.stdout.readline():
            raise UnavailableError(holder.communicate()[1].strip())
        self._holders.append(holder)
        return holder.pid


@dataclass(frozen=True)
class Entrance:
    """What a process needs in order to move to a host."""

    host: int
    holder: int
    switch: int

    def enter(self, pipe):
        """Returns the `OwnHost` in a child, since only children join a PID namespace.

        The caller must have one thread. It sends the child's id through `pipe`, and then only
        stands in for the child: it ends when the child does, and in the same way.
        """
        libc = ctypes.CDLL(None, use_errno=True)
        folder = os.getcwd()
        switch = os.open(f"/proc/{self.switch}/ns/net", os.O_RDONLY)
        kinds = ["user"] * _UNPRIVILEGED + ["net", "ipc", "pid_for_children", "mnt"]
        for space in [os.open(f"/proc/{self.holder}/ns/{kind}", os.O_RDONLY) for kind in kinds]:
            if libc.setns(space, 0) != 0:
                raise OSError(ctypes.get_errno(), f"cannot enter host {self.host}")
            os.close(space)
        os.chdir(folder)
        if child := os.fork():
            pipe.send(child)
            pipe.close()
            _end_like(child)
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.environ.update(GLOO_SOCKET_IFNAME=INTERFACE, NCCL_SOCKET_IFNAME=INTERFACE)
        os.environ["NCCL_HOSTID"] = f"host{self.host}"
        return OwnHost(self.host, switch)


@dataclass(frozen=True)
class OwnHost:
    """A host, as seen by a process on it."""

    index: int
    switch: int  # a descriptor of the bridge's namespace

    def sent_bytes(self):
        return _sent_bytes("self")

    def cut(self):
        """As `Hosts.cut`."""
        unplug = f"nsenter --net=/proc/self/fd/{self.switch} ip link set port{self.index} nomaster"
        _run(unplug.split(), pass_fds=[self.switch])


def _end_like(child):
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def _sent_bytes(pid):
    counters = Path(f"/proc/{pid}/net/dev").read_text().split(f"{INTERFACE}:")[1]
    return int(counters.split()[8])


def _enter(pid):
    return f"nsenter --target {pid}" + (" --user --preserve-credentials" if _UNPRIVILEGED else "")


def _run(command, **arguments):
    return subprocess.check_output(command, text=True, env=_ENVIRONMENT, **arguments)
