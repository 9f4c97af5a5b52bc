"""Training data that needs no download: the language reference that ships with Python."""

from collections.abc import Iterator
from pydoc_data.topics import topics

import torch


def sample_batches(rows: int, length: int, seed: int) -> Iterator[torch.Tensor]:
    """Yields, without end, batches of `rows` random passages of `length` bytes."""
    # Indentation would otherwise be most of what there is to learn.
    prose = " ".join(word for topic in topics.values() for word in topic.split())
    passages = torch.frombuffer(bytearray(prose, "utf-8"), dtype=torch.uint8).unfold(0, length, 1)
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield passages[torch.randint(len(passages), (rows,), generator=generator)].long()
