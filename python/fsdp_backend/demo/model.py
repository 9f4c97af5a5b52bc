"""A small decoder-only transformer that predicts the next byte."""

import torch
from torch import nn
from torch.nn import functional

BLOCKS = 4
CONTEXT = 64
_WIDTH = 192
_HEADS = 4
_VOCABULARY = 256


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(_WIDTH)
        self.query_key_value = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.projection = nn.Linear(_WIDTH, _WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.GELU(),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        packed = self.query_key_value(self.attention_norm(x))
        query, key, value = packed.unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_VOCABULARY, _WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, _WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _VOCABULARY))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """Returns the loss on rows of CONTEXT + 1 bytes."""
        logits = self.head(self.blocks(self.embedding(text[:, :-1]) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
