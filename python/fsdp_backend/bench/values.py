"""Inputs that differ by rank, and the exact results, computed without any communication."""

from dataclasses import dataclass

import torch

# bfloat16 holds every integer up to this, so a sum within it is exact in any order.
_LARGEST_SUM = 256
# No result equals this, so an element that a collective skips is noticed.
POISON = 2 * _LARGEST_SUM
# Tensors repeat a random pattern, which is far cheaper than drawing every element. Its length is
# prime so that data misplaced by whole shards or staging slots does not land on a repeat.
_PERIOD = 16381


@dataclass(frozen=True)
class Values:
    """An endless sequence of small integers for each rank. Every rank can compute all of them."""

    world_size: int
    dtype: torch.dtype
    device: torch.device
    seed: int

    def of_rank(self, rank: int, count: int, start: int = 0) -> torch.Tensor:
        return self._repeat(self._patterns()[rank], count, start)

    def summed(self, count: int, start: int = 0) -> torch.Tensor:
        return self._repeat(self._patterns().sum(dim=0), count, start)

    def _patterns(self) -> torch.Tensor:
        largest = max(_LARGEST_SUM // self.world_size, 1)
        generator = torch.Generator().manual_seed(self.seed)
        return torch.randint(-largest, largest + 1, (self.world_size, _PERIOD), generator=generator)

    def _repeat(self, pattern: torch.Tensor, count: int, start: int) -> torch.Tensor:
        period = pattern.roll(-start).to(self.device, self.dtype)
        return period.repeat(count // _PERIOD + 1)[:count]
