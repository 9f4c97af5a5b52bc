"""What crosses between hosts, by their interfaces' counters."""

import pytest
import torch

from harness import each, on_hosts
from harness.calls import AllGather, AllReduce, Entry, ReduceScatter

pytestmark = pytest.mark.host_only("on CUDA the bytes between nodes are NCCL's")

ELEMENTS = 3 << 19
# Headers, acknowledgements and segments that TCP sends again. A flat ring would add 50% or more.
OVERHEAD = 0.1


@on_hosts("2x2", "3x2", "shuffled")
@each("collective", [ReduceScatter, AllGather, AllReduce])
def test_a_node_sends_only_what_the_other_nodes_need(rank, collective):
    collective(rank, Entry((60,))).check()
    # An all-gather's fp32 shards travel as the bf16 that they become.
    dtypes = (torch.float32, torch.bfloat16) if collective is AllGather else (torch.bfloat16,)
    call = collective(rank, Entry((ELEMENTS,), *dtypes))
    nodes, passes = len(rank.nodes), 2 if collective is AllReduce else 1
    expected = passes * 2 * ELEMENTS * (nodes - 1) // nodes

    before = rank.process.host.sent_bytes()
    rank.process.meet("counted")
    reported = call.check().bytes[call.name]
    rank.process.meet("done")
    sent = rank.process.host.sent_bytes() - before
    assert expected <= sent <= expected * (1 + OVERHEAD)
    assert reported * rank.size // nodes == expected
