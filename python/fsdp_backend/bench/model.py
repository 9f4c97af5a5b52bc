"""Llama-3-8B's block at any width, and a model of such blocks that predicts the next byte."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

LLAMA_WIDTH = 4096
HEADS = 32
_KEY_HEADS = 8
_VOCABULARY = 256


@dataclass(frozen=True)
class Workload:
    """The size of the block, of the matmul and of the training run."""

    width: int = LLAMA_WIDTH
    tokens: int = 4096  # on each rank
    layers: int = 8
    steps: int = 10


def feed_forward_width(width: int) -> int:
    return width * 7 // 2


def describe_block(width: int) -> str:
    return "Llama-3-8B block" if width == LLAMA_WIDTH else f"Llama block of width {width}"


def block_shapes(width: int) -> list[torch.Size]:
    with torch.device("meta"):
        return [parameter.shape for parameter in Block(width).parameters()]


class Block(nn.Module):
    """It leaves out the rotary embedding, which has no parameters."""

    def __init__(self, width: int) -> None:
        super().__init__()
        key_width, hidden = width // HEADS * _KEY_HEADS, feed_forward_width(width)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, key_width, bias=False)
        self.value = nn.Linear(width, key_width, bias=False)
        self.projection = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        self.attention_norm = nn.RMSNorm(width, eps=1e-5)
        self.feed_forward_norm = nn.RMSNorm(width, eps=1e-5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            linear(normed).unflatten(-1, (-1, x.size(-1) // HEADS)).transpose(1, 2)
            for linear in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        normed = self.feed_forward_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, width: int, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, width)
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.head = nn.Linear(width, _VOCABULARY, bias=False)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """Returns the loss on rows of bytes."""
        logits = self.head(self.norm(self.blocks(self.embedding(text[:, :-1]))))
        return functional.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())
