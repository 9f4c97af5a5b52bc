"""The collectives that can be measured: each one's buffers, its call and its right answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
import torch.distributed as dist

import fsdp_backend as fb
from fsdp_backend.bench.values import POISON, Values

# The older names are deprecated wherever the newer ones exist.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# Makes a flat tensor of so many elements.
Allocate = Callable[[int], torch.Tensor]


class Op(ABC):
    """A blocking collective on one group, with its buffers. `numel` is the full tensor's."""

    # Its name in the report and in options.
    collective: str
    # How many tensors make up the full size.
    tensors = 1
    # How often the data crosses between ranks, which decides the bus bandwidth.
    passes = 1

    def __init__(self, group: dist.ProcessGroup, numel: int, allocate: Allocate) -> None:
        self.group = group
        self.numel = numel
        self.shard_numel = numel // group.size()
        self._allocate_buffers(allocate)

    @abstractmethod
    def _allocate_buffers(self, allocate: Allocate) -> None: ...

    @abstractmethod
    def run(self) -> None:
        """Makes the call. Once `check` has filled the inputs, it may be repeated at will."""

    @abstractmethod
    def check(self, values: Values) -> bool:
        """Runs once on `values`, and returns whether this rank's result is exactly right."""


class ReduceScatter(Op):
    collective = "reduce_scatter"

    def _allocate_buffers(self, allocate: Allocate) -> None:
        self.input, self.output = allocate(self.numel), allocate(self.shard_numel)

    def run(self) -> None:
        reduce_scatter_single(self.output, self.input, group=self.group)

    def check(self, values: Values) -> bool:
        rank = self.group.rank()
        self.input.copy_(values.of_rank(rank, self.numel))
        self.output.fill_(POISON)
        self.run()
        return self.output.equal(values.summed(self.shard_numel, start=rank * self.shard_numel))


class AllGather(Op):
    collective = "all_gather"

    def _allocate_buffers(self, allocate: Allocate) -> None:
        self.input, self.output = allocate(self.shard_numel), allocate(self.numel)

    def run(self) -> None:
        all_gather_single(self.output, self.input, group=self.group)

    def check(self, values: Values) -> bool:
        self.input.copy_(values.of_rank(self.group.rank(), self.shard_numel))
        self.output.fill_(POISON)
        self.run()
        return all(
            shard.equal(values.of_rank(rank, self.shard_numel))
            for rank, shard in enumerate(self.output.split(self.shard_numel))
        )


class AllReduce(Op):
    collective = "all_reduce"
    passes = 2

    def _allocate_buffers(self, allocate: Allocate) -> None:
        self.tensor = allocate(self.numel)

    def run(self) -> None:
        dist.all_reduce(self.tensor, group=self.group)

    def check(self, values: Values) -> bool:
        self.tensor.copy_(values.of_rank(self.group.rank(), self.numel))
        self.run()
        right = self.tensor.equal(values.summed(self.numel))
        # Any other value would overflow as the call is repeated in place.
        self.tensor.zero_()
        return right


class AllToAll(Op):
    collective = "all_to_all"

    def _allocate_buffers(self, allocate: Allocate) -> None:
        self.input, self.output = allocate(self.numel), allocate(self.numel)

    def run(self) -> None:
        dist.all_to_all_single(self.output, self.input, group=self.group)

    def check(self, values: Values) -> bool:
        rank = self.group.rank()
        self.input.copy_(values.of_rank(rank, self.numel))
        self.output.fill_(POISON)
        self.run()
        return all(
            share.equal(values.of_rank(sender, self.shard_numel, start=rank * self.shard_numel))
            for sender, share in enumerate(self.output.split(self.shard_numel))
        )


class ReduceScatterList(Op):
    """Separate tensors, like a layer's gradients. The stock backend needs them packed first."""

    collective = "reduce_scatter"
    tensors = 16

    def _allocate_buffers(self, allocate: Allocate) -> None:
        self.inputs = [allocate(self.numel // self.tensors) for _ in range(self.tensors)]
        self.output = allocate(self.shard_numel)
        self.outputs = list(self.output.chunk(self.tensors))
        self.packed = None
        if dist.get_backend(self.group) != "fsdp":
            self.packed = allocate(self.numel)
            self.rows = [tensor.view(self.group.size(), -1) for tensor in self.inputs]
            self.packed_rows = self.packed.view(self.group.size(), -1)

    def run(self) -> None:
        if self.packed is None:
            fb.reduce_scatter(self.outputs, self.inputs, group=self.group)
        else:
            torch.cat(self.rows, dim=1, out=self.packed_rows)
            reduce_scatter_single(self.output, self.packed, group=self.group)

    def check(self, values: Values) -> bool:
        rank = self.group.rank()
        full, shard = self.numel // self.tensors, self.shard_numel // self.tensors
        for index, tensor in enumerate(self.inputs):
            tensor.copy_(values.of_rank(rank, full, start=index * full))
        self.output.fill_(POISON)
        self.run()
        return all(
            output.equal(values.summed(shard, start=index * full + rank * shard))
            for index, output in enumerate(self.outputs)
        )


OPS: dict[str, type[Op]] = {
    "reduce_scatter": ReduceScatter,
    "all_gather": AllGather,
    "all_reduce": AllReduce,
    "all_to_all": AllToAll,
    "reduce_scatter_list": ReduceScatterList,
}
