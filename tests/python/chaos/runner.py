"""Gives a trial new processes on new test hosts, so that all that is left there is its own."""

import contextlib
import signal
import threading
import time
from dataclasses import dataclass

from chaos.plan import Fault, Trial
from chaos.verdict import Check, Verdict, judge
from harness.processes import Ranks, Setup, describe

TIMEOUT_SECONDS = 1
_SIGNS_OF_LOAD = {Check.NEEDLESS_ERROR, Check.CULPRIT}

_starting = threading.Lock()  # starting ranks changes this process's environment for a moment


@dataclass
class Result:
    trial: Trial
    verdict: Verdict
    logs: str
    repeated: bool = False

    def __str__(self):
        seed = self.trial.seed
        problems = [f"  {check.value}: {text}" for check, text in self.verdict.problems]
        again = f"  to repeat it: make chaos SEED={seed} TRIALS=1"
        return "\n".join([f"seed {seed}: {self.trial}", *problems, again])


def run_trial(trial):
    result = attempt(trial)
    if trial.needs_timeout and _may_be_load(result.verdict):
        result = attempt(trial, timeout=8 * TIMEOUT_SECONDS)
        result.repeated = True
    return result


def _may_be_load(verdict):
    """A short timeout can rightly expire on a rank that only lacks a core, and name that one."""
    failed = verdict.failed_checks
    return failed and failed <= _SIGNS_OF_LOAD and verdict.starved > TIMEOUT_SECONDS / 2


def attempt(trial, timeout=TIMEOUT_SECONDS, hang_seconds=60, cleanup_seconds=20, saboteur=None):
    with _starting:
        ranks = Ranks(trial.layout.size, "cpu", Setup(backend=None, hosts=trial.layout.nodes))
    with contextlib.closing(ranks):
        ranks.start(
            _take_part, arguments={"trial": trial, "timeout": timeout, "saboteur": saboteur}
        )
        outcomes = _collect(ranks, trial, hang_seconds)
        ranks.kill()
        # What a killed rank was just making is removed a moment after its death.
        deadline = time.monotonic() + cleanup_seconds
        while (leftovers := _leftovers(ranks.hosts, trial)) and time.monotonic() < deadline:
            time.sleep(0.1)
    return Result(trial, judge(trial, timeout, outcomes, leftovers), describe(outcomes))


def _collect(ranks, trial, seconds):
    everyone, victim = range(ranks.size), trial.victim
    if trial.fault not in (Fault.STOP, Fault.OVERSLEEP):
        return ranks.collect(everyone, seconds)
    outcomes = ranks.collect([rank for rank in everyone if rank != victim], seconds)
    ranks.send_signal(victim, signal.SIGKILL if trial.fault is Fault.STOP else signal.SIGCONT)
    outcomes.insert(victim, *ranks.collect([victim], seconds))
    return outcomes


def _leftovers(hosts, trial):
    return [
        f"on host {host}: {leftover}"
        for host in set(trial.layout.nodes)
        for leftover in hosts.processes(host) + hosts.shared_memory(host)
    ]


def _take_part(rank, trial, timeout, saboteur):
    from chaos import program, saboteurs  # only ranks import torch

    kind = getattr(saboteurs, saboteur) if saboteur else program.Program
    program.take_part(rank, trial, timeout, kind)
