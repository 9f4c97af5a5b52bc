"""The transformer of activations.py. With several ranks its heads and MLP are split over them."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


@dataclass
class Size:
    HEAD: ClassVar[int] = 128

    layers: int
    width: int
    batch: int
    length: int


def _summed(tensor):
    if dist.get_world_size() > 1:
        tensor = tensor.clone()
        dist.all_reduce(tensor)
    return tensor


class _IntoParallel(torch.autograd.Function):
    forward = staticmethod(lambda context, tensor: tensor)
    backward = staticmethod(lambda context, gradient: _summed(gradient))


class _OutOfParallel(torch.autograd.Function):
    forward = staticmethod(lambda context, tensor: _summed(tensor))
    backward = staticmethod(lambda context, gradient: gradient)


class Block(nn.Module):
    def __init__(self, width, own):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.query_key_value = nn.Linear(width, 3 * own, bias=False)
        self.projection = nn.Linear(own, width, bias=False)
        self.up = nn.Linear(width, 4 * own, bias=False)
        self.down = nn.Linear(4 * own, width, bias=False)

    def forward(self, x):
        packed = self.query_key_value(_IntoParallel.apply(self.norms[0](x)))
        heads = packed.unflatten(-1, (3, -1, Size.HEAD)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + _OutOfParallel.apply(self.projection(attended.transpose(1, 2).flatten(2)))
        hidden = functional.gelu(self.up(_IntoParallel.apply(self.norms[1](x))))
        return x + _OutOfParallel.apply(self.down(hidden))


class Transformer(nn.Module):
    def __init__(self, size, rank):
        super().__init__()
        with rank.device:
            torch.manual_seed(0)
            self.embedding = nn.Embedding(256, size.width)
            self.text = torch.randint(256, (size.batch, size.length))
            torch.manual_seed(1 + rank.index)
            own = size.width // rank.layout.world_size
            self.blocks = nn.ModuleList(Block(size.width, own) for _ in range(size.layers))
        self.to(torch.bfloat16 if rank.device.type == "cuda" else torch.float32)

    def forward(self, checkpoints):
        x = self.embedding(self.text)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if checkpoints else block(x)
        return x.square().mean()
