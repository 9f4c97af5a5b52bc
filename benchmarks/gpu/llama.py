"""The parameters of one Llama-3-8B block, or of a narrower model with its proportions."""

import math
from dataclasses import dataclass

WIDTH = 4096


@dataclass(frozen=True)
class Block:
    width: int

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        width, keys, hidden = self.width, self.width // 4, self.width * 7 // 2
        return [
            *[(width, width), (keys, width), (keys, width), (width, width)],
            *[(hidden, width), (width, hidden), (hidden, width)],
            *[(width,), (width,)],
        ]

    @property
    def counts(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    def scaled(self, nbytes: int) -> int:
        """What is to this block as `nbytes` is to Llama's."""
        return nbytes * self.width**2 // WIDTH**2
