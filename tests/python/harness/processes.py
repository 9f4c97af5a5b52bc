"""pytest's side of the rank processes: start them, hand out jobs, bound the waits, clean up."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import resource
import signal
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest

from harness.hosts import Hosts, UnavailableError

# Imported once by the fork server, so that a new rank costs a fork and not seconds.
PRELOADED = [
    "pytest",
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "fsdp_backend",
]
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    # The usual check for a GPU starts the driver, which a forked child then cannot use.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # Or every failure would write a flight record to the home folder.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}
# How long the other ranks get to finish after one has failed, since they may be waiting for it.
GRACE_SECONDS = 3


@dataclass(frozen=True)
class Setup:
    backend: str | None = "fsdp"  # None leaves `init_process_group` to the test
    env: dict = field(default_factory=dict)
    cold: bool = False  # a new interpreter, for what happens at import or at exit
    hosts: tuple | None = None  # each rank's test host; see `hosts.LAYOUTS`


@dataclass
class Outcome:
    state: str  # "returned", "raised", "exited" or "hung"
    detail: object = None  # the value, the traceback or the exit code
    log: str = ""

    @property
    def exited_cleanly(self):
        return (self.state, self.detail) == ("exited", 0)

    @property
    def cuda_failure(self):
        """Why the process ended. A call still on the host may raise the same a moment before."""
        if self.state == "raised" and "DistBackendError" in self.detail:
            return self.detail
        return self.log if self.state == "exited" and self.detail != 0 else None


def describe(outcomes):
    return "\n".join(
        f"---- rank {index} {outcome.state} ----\n"
        f"{'' if outcome.detail is None else outcome.detail}\n{outcome.log}".rstrip()
        for index, outcome in enumerate(outcomes)
    )


def _serve(entrance, pipe, *arguments):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # some tests end a rank on purpose
    host = entrance and entrance.enter(pipe)
    # Imported here to keep torch's threads and CUDA out of pytest's own process.
    from harness.worker import serve

    serve(host, pipe, *arguments)


def _make_hosts(layout):
    try:
        return Hosts(max(layout) + 1)
    except UnavailableError as error:
        pytest.skip(f"test hosts need iproute2, and root or user namespaces: {error}")


class Ranks:
    """One process per rank, each running the jobs that it is sent."""

    def __init__(self, size, device_type, setup):
        self.size, self.setup = size, setup
        self.hosts = setup.hosts and _make_hosts(setup.hosts)
        self.usable = True
        self._folder = tempfile.TemporaryDirectory(prefix="fsdp-ranks-")
        self._processes, self._pipes, self._logs = [], [], []
        folder = Path(self._folder.name)
        context = multiprocessing.get_context("spawn" if setup.cold else "forkserver")
        context.set_forkserver_preload(PRELOADED)
        # The fork server outlives this test, so it must not inherit the test's variables.
        with mock.patch.dict(os.environ, ENVIRONMENT | (setup.env if setup.cold else {})):
            for index in range(size):
                log = folder / f"rank{index}.log"
                log.touch()
                ours, theirs = context.Pipe()
                entrance = self.hosts and self.hosts.entrance(setup.hosts[index])
                process = context.Process(
                    target=_serve, args=(entrance, theirs, log, index, size, device_type, setup)
                )
                process.start()
                theirs.close()
                self._processes.append(process)
                self._pipes.append(ours)
                self._logs.append(log.open(errors="replace"))
        self.pids = [
            pipe.recv() if self.hosts else process.pid
            for pipe, process in zip(self._pipes, self._processes, strict=True)
        ]

    def run(self, body, **job):
        """Returns each rank's result, or fails the test with what happened on each."""
        __tracebackhide__ = True
        outcomes = self.attempt(body, grace=GRACE_SECONDS, **job)
        if not self.usable:
            pytest.fail(describe(outcomes), pytrace=False)
        return [outcome.detail for outcome in outcomes]

    def attempt(self, body, *, seconds=90, grace=None, **job):
        """Returns each rank's `Outcome`, for jobs in which ranks are meant to fail or exit."""
        self.start(body, **job)
        outcomes = self.collect(range(self.size), seconds, grace)
        self.usable = all(outcome.state == "returned" for outcome in outcomes)
        return outcomes

    def start(self, body, *, path="staged", options=None, arguments=None):
        self.usable = False
        for pipe in self._pipes:
            with contextlib.suppress(OSError):  # a rank that is gone is reported by `collect`
                pipe.send((body.__module__, body.__name__, path, options or {}, arguments or {}))

    def collect(self, indices, seconds, grace=None):
        """The `Outcome`s of these ranks in the job that was started."""
        outcomes = {index: Outcome("hung") for index in indices}
        pending = {self._pipes[index]: index for index in indices}
        deadline = time.monotonic() + seconds
        while pending and (left := deadline - time.monotonic()) > 0:
            for pipe in multiprocessing.connection.wait(list(pending), left):
                index = pending.pop(pipe)
                outcomes[index] = self._receive(index)
                if grace is not None and outcomes[index].state != "returned":
                    deadline = min(deadline, time.monotonic() + grace)
        self._dump_stacks(pending.values())
        for index, outcome in outcomes.items():
            outcome.log = self._logs[index].read()
        return list(outcomes.values())

    def leave(self):
        """Fails unless every rank destroys its groups and exits cleanly."""
        __tracebackhide__ = True
        outcomes = self.attempt(_leave, seconds=60)
        if not all(outcome.exited_cleanly for outcome in outcomes):
            pytest.fail(f"the ranks did not exit cleanly:\n{describe(outcomes)}", pytrace=False)

    def send_signal(self, index, number):
        """Does nothing to a rank that has ended."""
        if self._processes[index].is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pids[index], number)

    def kill(self):
        for index in range(self.size):
            self.send_signal(index, signal.SIGKILL)
        for process in self._processes:
            process.join(30)

    def close(self):
        self.kill()
        for handle in (*self._pipes, *self._logs):
            handle.close()
        self._folder.cleanup()
        if self.hosts:
            self.hosts.close()

    def _receive(self, index):
        try:
            return Outcome(*self._pipes[index].recv())
        except (EOFError, OSError):
            process = self._processes[index]
            process.join(30)
            return Outcome("hung") if process.is_alive() else Outcome("exited", process.exitcode)

    def _dump_stacks(self, indices):
        for index in indices:
            self.send_signal(index, signal.SIGUSR1)
        if indices:
            time.sleep(0.5)


def _leave(rank):
    rank.process.destroy()
    raise SystemExit(0)


class Launcher:
    """Owns every rank process of a test run."""

    def __init__(self, device_type):
        self.device_type = device_type
        self._shared = None

    def shared(self, size, hosts=None, env=None):
        """Long-lived ranks. They are replaced after a failure, so that it cannot spread."""
        ranks, setup = self._shared, Setup(hosts=hosts, env=env or {})
        if ranks and not (ranks.usable and (ranks.size, ranks.setup) == (size, setup)):
            self.close()
        if not self._shared:
            self._shared = Ranks(size, self.device_type, setup)
        return self._shared

    def fresh(self, size, **setup):
        """A context manager for ranks that serve one test."""
        return contextlib.closing(Ranks(size, self.device_type, Setup(**setup)))

    def close(self):
        if self._shared:
            self._shared.close()
            self._shared = None
