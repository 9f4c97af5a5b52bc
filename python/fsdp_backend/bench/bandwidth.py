"""Bandwidth in GB/s, as doc/PERFORMANCE.md of nccl-tests defines it."""

from fsdp_backend.bench.ops import OPS


def algorithm_bandwidth(nbytes: int, seconds: float) -> float:
    """`nbytes` is the size of the full tensor, not of a shard."""
    return nbytes / seconds / 1e9


def bus_bandwidth(op: str, nbytes: int, seconds: float, world_size: int) -> float:
    """What one rank's link carries: in each pass, all of the tensor but the rank's own shard."""
    return algorithm_bandwidth(nbytes, seconds) * OPS[op].passes * (world_size - 1) / world_size
