"""Checks on error messages and on what an error leaves behind."""

import contextlib
import re

import pytest

from harness.data import assert_all_same


def naming_rank(index):
    """A pattern for "rank 2", and for lists such as "ranks 0, 1 and 2"."""
    return rf"(?i)ranks?\W+(\d+(\W+|\W+and\W+))*{index}\b"


def assert_mentions(message, *patterns):
    for pattern in patterns:
        assert re.search(pattern, message), f"no {pattern!r} in: {message}"


@contextlib.contextmanager
def refused(rank, error_type, *patterns, untouched=()):
    """The block raises with all `patterns`, completes no call and leaves `untouched` as it was."""
    before = [tensor.clone() for tensor in untouched]
    with rank.record() as activity, pytest.raises(error_type) as error:
        yield
    assert_mentions(str(error.value), *patterns)
    assert not activity.calls, f"a refused call was counted: {activity.calls}"
    assert_all_same(untouched, before, "the untouched outputs")
