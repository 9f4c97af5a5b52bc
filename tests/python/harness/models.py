"""A tiny language model, and each rank's batches for it."""

import torch
from torch import nn

from harness.data import values

BLOCKS = 4
# Vocabulary, model and hidden widths. Odd ones give uneven shards.
ODD_WIDTHS = (11, 7, 13)
EVEN_WIDTHS = (16, 32, 48)
_BATCH = 16  # a float8 matmul wants a multiple of 16


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.gain = nn.Parameter(torch.ones(1))  # all ranks but the first get an empty shard

    def forward(self, x):
        return x + self.gain * self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, widths):
        super().__init__()
        vocabulary, width, hidden = widths
        self.embed = nn.Embedding(vocabulary, width)
        # By name, so that a pipeline stage can drop some and keep the others' names.
        self.blocks = nn.ModuleDict({str(index): Block(width, hidden) for index in range(BLOCKS)})
        self.head = nn.Linear(width, vocabulary)

    def forward(self, x):
        x = x if self.embed is None else self.embed(x)
        for block in self.blocks.values():
            x = block(x)
        return x if self.head is None else self.head(x)


def batch(device, *seed):
    """Tokens and their targets."""
    return (values((2, _BATCH), torch.int64, seed) % ODD_WIDTHS[0]).to(device).unbind()


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.float(), targets)
