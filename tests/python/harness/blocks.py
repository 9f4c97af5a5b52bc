"""FSDP2 models with real parameters, gradients and stream order, and next to no arithmetic."""

import contextlib

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from harness.adapter import BF16
from harness.training import mesh_of


class _Compute(torch.autograd.Function):
    """Adds each weight's last element, and gives each a constant gradient."""

    @staticmethod
    def forward(context, block, inputs, *weights):
        context.block = block
        context.save_for_backward(*weights)
        with block.watch("forward"):
            return inputs + sum(weight.view(-1)[-1:] for weight in weights)

    @staticmethod
    def backward(context, gradient):
        block, weights = context.block, context.saved_tensors
        with block.watch("backward"):
            gradient = gradient + sum(weight.view(-1)[-1:] for weight in weights)
            return None, gradient, *(torch.full_like(each, block.gradient) for each in weights)


class Block(nn.Module):
    def __init__(self, shapes, gradient):
        super().__init__()
        self.gradient = gradient
        self.watch = lambda direction: contextlib.nullcontext()
        for index, shape in enumerate(shapes):
            setattr(self, f"weight{index}", nn.Parameter(torch.empty(shape, device="meta")))

    def forward(self, inputs):
        return _Compute.apply(self, inputs, *self.parameters())


class Blocks:
    """bf16 reduced in fp32, on the default group. Each block is a unit, under an empty root."""

    def __init__(self, rank, shapes, count, **arguments):
        self.rank, self._tensors = rank, len(shapes)
        self.model = nn.Sequential(*(Block(shapes, rank.index + index) for index in range(count)))
        mesh = mesh_of(rank, shard=rank.size)
        for module in (*self.model, self.model):
            fully_shard(module, mesh=mesh, mp_policy=BF16, **arguments)
        self.model.to_empty(device=rank.device)
        for index, block in enumerate(self.model):
            for parameter in block.parameters():
                parameter.detach().to_local().fill_(self._weight(rank.index, index))
        self._seed = torch.zeros(1, dtype=torch.bfloat16, device=rank.device)

    def _weight(self, rank, block):
        return 1 + block % 2 if rank == self.rank.size - 1 else -3 - rank

    def step(self):
        self.model.zero_grad()
        self._inputs = self._seed.detach().requires_grad_()
        self._output = self.model(self._inputs)
        self._output.backward(self._seed)

    def verify(self):
        """Forward and backward read the last rank's weights, and the gradients are the mean."""
        last = self.rank.size - 1
        total = sum(self._weight(last, index) * self._tensors for index in range(len(self.model)))
        assert self._output.item() == self._inputs.grad.item() == total
        for index, block in enumerate(self.model):
            for parameter in block.parameters():
                least, most = parameter.grad.to_local().aminmax()
                assert least.item() == most.item() == index + last / 2
