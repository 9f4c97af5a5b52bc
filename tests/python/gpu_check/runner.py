"""Runs steps in turn, each with a limit and a log, and rewrites the page after each."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpu_check import page
from gpu_check.page import Result, State

# How long an interrupted step gets to print its failures and to end its ranks.
GRACE_SECONDS = 5


def nothing(_log: str) -> str:
    return ""


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    seconds: float
    variables: Mapping[str, str] = field(default_factory=dict)
    # From its log: a few words for the table of results, and the lines that follow the table.
    summary: Callable[[str], str] = nothing
    excerpt: Callable[[str], str] = nothing
    required: bool = False  # if it fails, later steps would test something else
    skip: str = ""  # why it cannot run here
    unsupported: str = ""  # a pattern: with it in the log, a failure is the machine's and not ours


def run_steps(
    steps: Sequence[Step], folder: Path, seconds: float, header: str, timed: bool = True
) -> bool:
    """Returns whether each step passed or was skipped. `seconds` bounds them all together."""
    deadline = time.monotonic() + seconds
    results = [Result(step.name, State.NOT_RUN) for step in steps]
    folder.mkdir(parents=True, exist_ok=True)
    for step in steps:
        _log_of(step, folder).unlink(missing_ok=True)

    obstacle = ""
    for index, step in enumerate(steps):
        limit = min(step.seconds, deadline - time.monotonic() - GRACE_SECONDS)
        if step.skip:
            result = Result(step.name, State.SKIPPED, step.skip)
        elif obstacle or limit <= 0:
            result = Result(step.name, State.NOT_RUN, obstacle or "no time was left")
        else:
            # What the page says if this process is killed.
            results[index] = Result(step.name, State.CUT_OFF)
            page.write(folder, header, results, timed)
            result = _run(step, _log_of(step, folder), limit)
            if result.state is State.CUT_OFF:
                obstacle = "the run was interrupted"
            elif step.required and not result.is_good:
                obstacle = f"it needs the step {step.name}"
        results[index] = result
        print(page.format_row(result, timed), flush=True)

    print(f"\n{page.write(folder, header, results, timed)}")
    print(f"That page is {folder / page.NAME}. Each step's log is beside it.", flush=True)
    return all(result.is_good for result in results)


def _log_of(step: Step, folder: Path) -> Path:
    return folder / f"{step.name}.log"


def _run(step: Step, path: Path, limit: float) -> Result:
    started = time.monotonic()
    if shutil.which(step.command[0]):
        state = _execute(step, path, limit)
    else:
        state = State.FAILED
        path.write_text(f"{step.command[0]} was not found\n")
    seconds = time.monotonic() - started
    log = path.read_text(errors="replace")
    if state is State.FAILED and step.unsupported and (match := re.search(step.unsupported, log)):
        return Result(step.name, State.SKIPPED, match[0], seconds)
    return Result(step.name, state, step.summary(log), seconds, step.excerpt(log), log)


def _execute(step: Step, path: Path, limit: float) -> State:
    with path.open("w") as log:
        process = subprocess.Popen(
            step.command,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **step.variables},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its ranks can be ended with it
        )
    try:
        return State.FAILED if process.wait(limit) else State.PASSED
    except subprocess.TimeoutExpired:
        return State.TIMED_OUT
    except KeyboardInterrupt:
        return State.CUT_OFF
    finally:
        # The last wait is bounded too: a process that is stuck in the driver outlives SIGKILL.
        for number, share in ((signal.SIGINT, 0.8), (signal.SIGKILL, 0.2)):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(share * GRACE_SECONDS)
