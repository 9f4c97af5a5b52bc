"""One collective among eight ranks on one GPU: checked on all of them, then timed on rank 0."""

from collections.abc import Sequence
from types import SimpleNamespace

import torch
from local_ranks import LocalRanks

RANKS = 8
MIB = 2**20
NEVER = 2**62


class LoneCall:
    """`counts` are the elements of each full bf16 tensor. An all-gather is in place."""

    def __init__(
        self,
        counts: Sequence[int],
        *,
        gathers: bool = False,
        symmetric: bool = False,
        staging: int,
        copy_engines_from: int | None = None,
    ) -> None:
        self._ranks = LocalRanks(RANKS, staging, copy_engines_from)
        self.fulls = [[self._random(rank, n, symmetric) for n in counts] for rank in range(RANKS)]
        self._shards = [
            [full.chunk(RANKS)[rank] for full in fulls] for rank, fulls in enumerate(self.fulls)
        ]
        if gathers:
            expected = [[torch.cat(parts) for parts in zip(*self._shards, strict=True)]] * RANKS
        else:
            means = [sum(t.float() for t in ts) / RANKS for ts in zip(*self.fulls, strict=True)]
            expected = [[mean.chunk(RANKS)[rank] for mean in means] for rank in range(RANKS)]
            self._shards = [[torch.full_like(t, torch.nan) for t in ts] for ts in expected]
        torch.cuda.synchronize()

        if symmetric:
            addresses = [[full.data_ptr() for full in fulls] for fulls in self.fulls]
            self._ranks.pair(addresses, [full.nbytes for full in self.fulls[0]])
        buffers = [
            [tensor.data_ptr() for pair in zip(shards, fulls, strict=True) for tensor in pair]
            for shards, fulls in zip(self._shards, self.fulls, strict=True)
        ]
        self._ranks.describe(gathers, counts, buffers)
        if self._ranks.run_together() != symmetric:
            raise RuntimeError("the call took the wrong path")
        for results, wanted in zip(self.fulls if gathers else self._shards, expected, strict=True):
            if not all(map(torch.equal, results, wanted)):
                raise RuntimeError("the call gave wrong values")

    def enqueue(self, sms: int = 16) -> int:
        """Returns how many kernels it launched."""
        return self._ranks.enqueue_alone(torch.cuda.current_stream().cuda_stream, sms)

    def _random(self, rank: int, count: int, symmetric: bool) -> torch.Tensor:
        if not symmetric:
            return torch.randn(count, dtype=torch.bfloat16, device="cuda")
        address = self._ranks.allocate(rank, 2 * count)
        layout = {"shape": (count,), "typestr": "<i2", "data": (address, False), "version": 2}
        memory = SimpleNamespace(__cuda_array_interface__=layout)
        return torch.as_tensor(memory, device="cuda").view(torch.bfloat16).normal_()
