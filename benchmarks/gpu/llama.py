"""The parameters of one Llama-3-8B block."""

import math

BLOCK_SHAPES = [
    *[(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096)],
    *[(14336, 4096), (4096, 14336), (14336, 4096)],
    *[(4096,), (4096,)],
]
BLOCK_COUNTS = [math.prod(shape) for shape in BLOCK_SHAPES]
NVLINK_BYTES_PER_MICROSECOND = 450e3  # an H100's, in one direction


def nvlink_microseconds(ranks: int) -> float:
    """A model: the time that one rank's share of the block, in bf16, takes on the link."""
    return 2 * sum(BLOCK_COUNTS) * (ranks - 1) / ranks / NVLINK_BYTES_PER_MICROSECOND
