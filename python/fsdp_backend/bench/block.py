"""The part `block`: one FSDP2 unit's reduction and gather, with the copies that each backend needs.

Parameters and gradients are bf16, and shards and sums are fp32. The stock backend's calls are those
of FSDP2's `foreach_reduce`, `foreach_all_gather` and `foreach_all_gather_copy_out`, into buffers
that are made beforehand. Ours are the adapter's.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.distributed as dist

import fsdp_backend as fb
from fsdp_backend.bench import table, verdicts
from fsdp_backend.bench.measurement import Case, Comparison, Contender, find_wrong, race
from fsdp_backend.bench.model import block_shapes, describe_block
from fsdp_backend.bench.ops import all_gather_single, reduce_scatter_single
from fsdp_backend.bench.results import Result
from fsdp_backend.bench.session import Outcome, Session
from fsdp_backend.bench.values import POISON, Values


class _Unit:
    """The shards are padded to rank 0's size, as FSDP2's are."""

    def __init__(
        self, group: dist.ProcessGroup, shapes: Sequence[torch.Size], device: torch.device
    ) -> None:
        self.group, self.ranks = group, group.size()
        self.is_ours = dist.get_backend(group) == "fsdp"
        self.sizes = [-(-shape[0] // self.ranks) * shape[1:].numel() for shape in shapes]
        self.flat_shard = torch.empty(sum(self.sizes), device=device)
        self.shards = self.flat_shard.split(self.sizes)
        # Each tensor has its own stretch of a rank's values.
        self.starts = [self.ranks * start for start in accumulate(self.sizes[:-1], initial=0)]


class BlockReduction(_Unit):
    def __init__(
        self, group: dist.ProcessGroup, shapes: Sequence[torch.Size], device: torch.device
    ) -> None:
        super().__init__(group, shapes, device)
        self.gradients = [torch.empty(each, dtype=torch.bfloat16, device=device) for each in shapes]
        self.outputs = [
            shard[: max(shape.numel() - group.rank() * shard.numel(), 0)]
            for shard, shape in zip(self.shards, shapes, strict=True)
        ]
        if not self.is_ours:
            self.packed = torch.empty(self.ranks * sum(self.sizes), device=device)

    def run(self) -> None:
        average, group = dist.ReduceOp.AVG, self.group
        if self.is_ours:
            fb.reduce_scatter(
                self.outputs, self.gradients, op=average, mixed_dtypes=True, group=group
            )
        else:
            torch._chunk_cat(self.gradients, 0, self.ranks, out=self.packed.view(self.ranks, -1))
            reduce_scatter_single(self.flat_shard, self.packed, op=average, group=group)

    def check(self, values: Values) -> bool:
        rank = self.group.rank()
        for gradient, start in zip(self.gradients, self.starts, strict=True):
            gradient.view(-1).copy_(values.of_rank(rank, gradient.numel(), start))
        self.flat_shard.fill_(POISON)
        self.run()
        # The sums are whole numbers, but NCCL's average rounds each term.
        return all(
            torch.allclose(
                output * self.ranks,
                values.summed(output.numel(), start + rank * size).float(),
                rtol=0,
                atol=1e-3,
            )
            for output, start, size in zip(self.outputs, self.starts, self.sizes, strict=True)
        )


class BlockGather(_Unit):
    def __init__(
        self, group: dist.ProcessGroup, shapes: Sequence[torch.Size], device: torch.device
    ) -> None:
        super().__init__(group, shapes, device)

        def narrow(numel: int) -> torch.Tensor:
            return torch.empty(numel, dtype=torch.bfloat16, device=device)

        self.parameters = [narrow(self.ranks * size) for size in self.sizes]
        if not self.is_ours:
            self.casts = narrow(sum(self.sizes)).split(self.sizes)
            self.flat = narrow(self.ranks * sum(self.sizes))
            self.own = self.flat.chunk(self.ranks)[group.rank()]
            self.rows = [parameter.view(self.ranks, -1) for parameter in self.parameters]

    def run(self) -> None:
        if self.is_ours:
            fb.all_gather(self.parameters, self.shards, group=self.group)
        else:
            torch._foreach_copy_(self.casts, self.shards)
            torch._foreach_copy_(self.own.split(self.sizes), self.casts)
            all_gather_single(self.flat, self.own, group=self.group)
            torch.split_with_sizes_copy(
                self.flat.view(self.ranks, -1), self.sizes, dim=1, out=self.rows
            )

    def check(self, values: Values) -> bool:
        for shard, parameter, start in zip(self.shards, self.parameters, self.starts, strict=True):
            shard.copy_(values.of_rank(self.group.rank(), shard.numel(), start))
            parameter.fill_(POISON)
        self.run()
        return all(
            shard.equal(values.of_rank(rank, shard.numel(), start))
            for parameter, start in zip(self.parameters, self.starts, strict=True)
            for rank, shard in enumerate(parameter.chunk(self.ranks))
        )


def run_block(session: Session, width: int) -> Outcome:
    rank, stock_group, shapes = session.rank, dist.group.WORLD, block_shapes(width)
    assert stock_group is not None
    name, stock = describe_block(width), rank.layout.stock_backend
    nbytes = sum(shape.numel() for shape in shapes) * torch.bfloat16.itemsize
    calls: list[tuple[str, type[BlockReduction | BlockGather], str]] = [
        (
            "reduce_scatter",
            BlockReduction,
            f"The {len(shapes)} gradients of a {name}, averaged into fp32 shards. "
            f"{stock} needs them packed and upcast first",
        ),
        (
            "all_gather",
            BlockGather,
            f"Its parameters, gathered from fp32 shards. {stock} needs a copy-in and a copy-out",
        ),
    ]
    results: list[Result] = []
    comparisons = []
    with session.group() as our_group:
        for index, (op, make, title) in enumerate(calls):
            rank.print(table.format_heading(title, session))
            case = Case(op, torch.bfloat16, nbytes)
            with session.progress(index, len(calls), f"{op} of a block"):
                contenders = [
                    Contender(make(group, shapes, rank.device), "ordinary")
                    for group in (stock_group, our_group)
                ]
                theirs, ours = race(case, nbytes, len(shapes), contenders, session)
            del contenders
            results += [theirs, ours]
            comparisons.append(Comparison(case, ours, theirs))
            rank.print(table.format_row(comparisons[-1], session))
        rank.print(table.format_closing(fb.report(our_group)))
    lines = verdicts.on_block(name, *comparisons) if session.timed and session.matmul else []
    return Outcome(results, find_wrong(results), lines)
