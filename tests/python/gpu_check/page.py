"""The page that a user sends us: the machine, a table of results, and what each step found."""

import enum
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

NAME = "report.txt"
_LAST_LINES = 25
_LONGEST_LINE = 300


class State(enum.Enum):
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED OUT"
    CUT_OFF = "CUT OFF"
    NOT_RUN = "NOT RUN"


@dataclass(frozen=True)
class Result:
    name: str
    state: State
    summary: str = ""
    seconds: float | None = None
    excerpt: str = ""
    log: str = ""

    @property
    def is_good(self) -> bool:
        return self.state in (State.PASSED, State.SKIPPED)


def format_row(result: Result, timed: bool) -> str:
    duration = "" if result.seconds is None else f"{result.seconds:.0f} s"
    cells = [result.name.ljust(12), result.state.value.ljust(9), *[duration.rjust(5)] * timed]
    return "  ".join(["", *cells, result.summary]).rstrip()


def write(folder: Path, header: str, results: Sequence[Result], timed: bool) -> str:
    """Replaces the page in one step, so that a run which is killed leaves a whole one."""
    bad = [result.name for result in results if not result.is_good]
    verdict = f"FAILED ({', '.join(bad)})" if bad else "passed"
    sections = [
        f"fsdp-backend's GPU check: {verdict}",
        "\n".join(format_row(result, timed) for result in results),
        header,
        *filter(None, map(_details, results)),
    ]
    text = "\n\n".join(sections) + "\n"
    draft = folder / f"{NAME}.new"
    draft.write_text(text)
    draft.replace(folder / NAME)
    return text


def _details(result: Result) -> str:
    text = result.excerpt.strip("\n")
    if not result.is_good and result.log and result.log.strip("\n") != text:
        last = [line[:_LONGEST_LINE] for line in result.log.splitlines()[-_LAST_LINES:]]
        text = "\n".join([*filter(None, [text]), f"The end of {result.name}.log:", *last])
    return text and f"{result.name}\n{textwrap.indent(text, '  ')}"
