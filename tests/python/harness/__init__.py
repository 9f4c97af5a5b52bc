"""Runs test functions on several ranks and checks their results.

A test is a module-level function under `@on_ranks(...)`. Its body runs in each rank process, and
its first argument is that process's `Rank`. Every rank can recompute every other rank's data from
a seed, so checking a result takes no communication.
"""

from harness.marks import ALL_PATHS, OUR_PATHS, SMALL_STAGING, WORLD_SIZES, each, on_hosts, on_ranks

__all__ = ["ALL_PATHS", "OUR_PATHS", "SMALL_STAGING", "WORLD_SIZES", "each", "on_hosts", "on_ranks"]
