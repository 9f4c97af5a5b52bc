"""A line on the terminal that says how far a benchmark has come."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ERASE_LINE = "\r\x1b[K"


@contextmanager
def progress(done: int, total: int, doing: str) -> Iterator[None]:
    """Shows the line during the block. A log gets none: its rows come as they are measured."""
    _show(f"[{done + 1}/{total}] {doing}")
    try:
        yield
    finally:
        _show("")


def _show(text: str) -> None:
    if sys.stderr.isatty():
        print(_ERASE_LINE + text, end="", file=sys.stderr, flush=True)
