"""An all-to-all with its tensors and its right result."""

import random

import torch
import torch.distributed as dist

from harness.data import assert_same, bit_patterns


def random_counts(ranks, most, seed=0):
    """Rows by sender and then by receiver, a third of them zero. Rank 0 always sends some."""
    draw = random.Random(seed)
    counts = [
        [draw.choice([0, draw.randint(1, 3), draw.randint(1, most)]) for _ in range(ranks)]
        for _ in range(ranks)
    ]
    counts[0][-1] = most
    return counts


class AllToAll:
    """Rank `s` sends rank `r` `counts[s][r]` rows of the shape `row`, as one tensor or a list."""

    def __init__(self, rank, counts, *, row=(), dtype=torch.float32, listed=False, seed=0):
        def share(sender, receiver):
            shape = torch.Size((counts[sender][receiver], *row))
            bits = bit_patterns(shape.numel() + 1, dtype, (seed, sender, receiver))
            return bits[1:].view(shape)

        self.rank, self.listed = rank, listed
        sent = [share(rank.index, peer) for peer in range(rank.size)]
        received = [share(peer, rank.index) for peer in range(rank.size)]
        self.splits = [[len(x) for x in shares] for shares in (received, sent)]
        self.bytes_sent = sum(x.nbytes for x in sent) - sent[rank.index].nbytes
        self.expected = received if listed else [torch.cat(received)]
        self.inputs = [rank.place(x) for x in (sent if listed else [torch.cat(sent)])]
        self.outputs = [rank.place(torch.zeros_like(x)) for x in self.expected]

    def issue(self, async_op=False):
        how = {"group": self.rank.group, "async_op": async_op}
        if self.listed:
            return dist.all_to_all(self.outputs, self.inputs, **how)
        return dist.all_to_all_single(*self.outputs, *self.inputs, *self.splits, **how)

    def complete(self, async_op=False):
        work = self.issue(async_op)
        if async_op:
            work.wait()

    def verify(self):
        for index, (output, expected) in enumerate(zip(self.outputs, self.expected, strict=True)):
            assert_same(output, expected, f"outputs[{index}]", nan_payloads=True)

    def check(self, async_op=False, path=None):
        """Makes the call, and checks its values, path and bytes. Returns its `Activity`."""
        with self.rank.expect(path=path, all_to_all=1) as activity:
            self.complete(async_op)
        self.verify()
        assert activity.bytes["all_to_all"] == self.bytes_sent
        return activity
