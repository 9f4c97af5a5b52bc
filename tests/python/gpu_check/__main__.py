"""Builds the package, checks it on this machine's GPUs, and ends with one page of results."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from gpu_check import machine, steps
from gpu_check.runner import run_steps

# Leaves room within ten minutes for make, and for whatever started it.
_SECONDS = 570
_VIRTUAL_NOTE = (
    "There is no real GPU here, so this ran on {} virtual ones. They check values, paths and the\n"
    "order of streams. They give no times, and cannot show a fault of the driver or the hardware.\n"
)


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m gpu_check", description=__doc__)
    parser.add_argument("--build", required=True, metavar="COMMAND", help="the first step")
    parser.add_argument("--results", required=True, type=Path, metavar="FOLDER")
    parser.add_argument("--virtual", action="store_true", help="use the virtual GPUs")
    flags = parser.parse_args()
    # Either ends the step that is running, and the page is still written.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)

    gpus = machine.list_gpus()
    header, seconds = machine.describe(gpus), _SECONDS
    if flags.virtual:
        note = _VIRTUAL_NOTE.format(os.environ.setdefault("VGPU_COUNT", "4"))
        header, seconds = f"{note}\n{header}", steps.VIRTUAL_SLOWDOWN * seconds
        print(note, flush=True)
    plan = steps.plan(flags.build, flags.results, machine.count_visible(gpus), flags.virtual)
    left = seconds - (time.monotonic() - started)
    return 0 if run_steps(plan, flags.results, left, header, timed=not flags.virtual) else 1


if __name__ == "__main__":
    sys.exit(main())
