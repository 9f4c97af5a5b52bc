"""A small case for every `torch.distributed` collective, under the collective's own name."""

import torch
import torch.distributed as dist

from harness import reference
from harness.data import assert_all_same, values

ROWS = 5


def _block(source, target=None, rows=ROWS):
    """What one rank sends to another. Sums of these are exact in any order."""
    return values((rows, 3), torch.float32, (source, target), exact=True)


def _blank(rank, rows=ROWS):
    return rank.empty((rows, 3)).fill_(float("nan"))


def _sum(rank, target=None):
    return reference.reduce([_block(source, target) for source in range(rank.size)])


def _for_each_target(rank):
    return [_block(rank.index, target) for target in range(rank.size)]


def _from_each_source(rank, target=None):
    return [_block(source, target) for source in range(rank.size)]


# Each function below returns the call's arguments, its outputs and their right values.


def reduce_scatter_tensor(rank):
    output, source = _blank(rank), rank.place(torch.cat(_for_each_target(rank)))
    return {"output": output, "input": source}, [output], [_sum(rank, rank.index)]


def reduce_scatter(rank):
    output, inputs = _blank(rank), [rank.place(block) for block in _for_each_target(rank)]
    return {"output": output, "input_list": inputs}, [output], [_sum(rank, rank.index)]


def all_gather_into_tensor(rank):
    output = _blank(rank, rank.size * ROWS)
    arguments = {"output_tensor": output, "input_tensor": rank.place(_block(rank.index))}
    return arguments, [output], [torch.cat(_from_each_source(rank))]


def all_gather(rank):
    outputs = [_blank(rank) for _ in range(rank.size)]
    arguments = {"tensor_list": outputs, "tensor": rank.place(_block(rank.index))}
    return arguments, outputs, _from_each_source(rank)


def all_reduce(rank):
    tensor = rank.place(_block(rank.index))
    return {"tensor": tensor}, [tensor], [_sum(rank)]


def all_reduce_coalesced(rank):
    tensors = [rank.place(_block(rank.index, position)) for position in range(3)]
    return {"tensors": tensors}, tensors, [_sum(rank, position) for position in range(3)]


def all_to_all_single(rank):
    output, source = _blank(rank, rank.size * ROWS), rank.place(torch.cat(_for_each_target(rank)))
    expected = torch.cat(_from_each_source(rank, rank.index))
    return {"output": output, "input": source}, [output], [expected]


def all_to_all(rank):
    outputs = [_blank(rank) for _ in range(rank.size)]
    inputs = [rank.place(block) for block in _for_each_target(rank)]
    arguments = {"output_tensor_list": outputs, "input_tensor_list": inputs}
    return arguments, outputs, _from_each_source(rank, rank.index)


def broadcast(rank):
    tensor, root = rank.place(_block(rank.index)), rank.size - 1
    return {"tensor": tensor, "group_src": root}, [tensor], [_block(root)]


def reduce(rank):
    tensor, root = rank.place(_block(rank.index)), rank.size // 2
    results = ([tensor], [_sum(rank)]) if rank.index == root else ([], [])
    return {"tensor": tensor, "group_dst": root}, *results


def gather(rank):
    root = rank.size - 1
    outputs = [_blank(rank) for _ in range(rank.size)] if rank.index == root else None
    arguments = {
        "tensor": rank.place(_block(rank.index)),
        "gather_list": outputs,
        "group_dst": root,
    }
    return arguments, outputs or [], _from_each_source(rank) if outputs else []


def scatter(rank):
    output, root = _blank(rank), rank.size // 2
    inputs = [rank.place(block) for block in _for_each_target(rank)] if rank.index == root else None
    arguments = {"tensor": output, "scatter_list": inputs, "group_src": root}
    return arguments, [output], [_block(root, rank.index)]


def barrier(rank):
    return {}, [], []


OP_IN_REPORT = {
    reduce_scatter_tensor: "reduce_scatter",
    reduce_scatter: "reduce_scatter",
    all_gather_into_tensor: "all_gather",
    all_gather: "all_gather",
    all_reduce: "all_reduce",
    all_reduce_coalesced: "all_reduce",
    all_to_all_single: "all_to_all",
    all_to_all: "all_to_all",
    broadcast: "broadcast",
    reduce: "reduce",
    gather: "gather",
    scatter: "scatter",
    barrier: "barrier",
}


def tensors_among(arguments):
    for value in arguments.values():
        yield from filter(torch.is_tensor, value if isinstance(value, list) else [value])


def check(rank, call, async_op=False):
    """Makes the `torch.distributed` call named like `call`, and checks its values and path."""
    arguments, outputs, expected = call(rank)
    with rank.expect(**{OP_IN_REPORT[call]: 1}):
        work = getattr(dist, call.__name__)(**arguments, group=rank.group, async_op=async_op)
        if async_op:
            work.wait()
    assert_all_same(outputs, expected, f"the outputs of {call.__name__}")
