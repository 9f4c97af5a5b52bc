"""Which operator calls are saved: those that communicate, and those that decide.

A decision is a step from floating-point numbers, or from chance, to indices, masks or Python
values. Counts, splits and permutations follow from decisions in exact arithmetic, so they come out
the same again, whether or not the dispatcher sees how they are read.
"""

import functools
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

# 8-bit integers are left out: they hold quantized values and raw bytes.
_INDEX_DTYPES = {torch.bool, torch.int16, torch.int32, torch.int64}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These write to their first argument, though their schemas do not say so.
_C10D = _names(
    "alltoall alltoall_base allreduce allreduce_coalesced broadcast reduce gather scatter "
    "gather_into_tensor reduce_scatter reduce_scatter_base reduce_scatter_tensor_coalesced "
    "allgather allgather_base allgather_coalesced allgather_into_tensor_coalesced"
)
_FUNCTIONAL = _names(
    "all_to_all_single shard_dim_alltoall all_reduce all_reduce_coalesced broadcast reduce gather "
    "scatter reduce_scatter_tensor reduce_scatter_tensor_out reduce_scatter_tensor_coalesced "
    "all_gather_into_tensor all_gather_into_tensor_out all_gather_into_tensor_coalesced"
)
_COLLECTIVES = {"c10d": _C10D, "_c10d_functional": _FUNCTIONAL, "_dtensor": _FUNCTIONAL}

# Their values are saved with their indices. Ties make them decisions for integers too.
_SELECTIONS = _names(
    "topk sort max min kthvalue median nanmedian mode cummax cummin "
    "unique unique2 unique_dim unique_consecutive"
)
# These can give a floating-point mask: comparisons do in place.
_STEPS = _names("eq ne lt le gt ge sign sgn heaviside")
_READS = _names("local_scalar_dense equal allclose is_nonzero")
_ALLOCATIONS = _names(
    "empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones "
    "new_full"
)


@functools.cache
def _name(op: OpOverload) -> str:
    return op._schema.name.partition("::")[2].strip("_")


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def holds_indices(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _INDEX_DTYPES


def is_wait(op: OpOverload) -> bool:
    return op.namespace == "_c10d_functional" and _name(op) in ("wait_tensor", "wait_tensors")


def is_saved_collective(op: OpOverload, args: Any) -> bool:
    if _name(op) not in _COLLECTIVES.get(op.namespace, ()):
        return False
    # Gathered parameters and activations are W times their shards, which defeats the sharding.
    gathers = _name(op).startswith(("allgather", "all_gather"))
    return not gathers or all(map(holds_indices, tensors_in(args)))


def written_by(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if op.namespace == "c10d":
        return tensors_in(args[0])
    if not op._schema.is_mutable:
        return []
    return tensors_in(
        [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(op._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    )


def is_decision(op: OpOverload, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    name = _name(op)
    if op.is_view or op.namespace in _COLLECTIVES or name in _ALLOCATIONS:
        return False
    outputs = [result] if isinstance(result, torch.Tensor) else tensors_in(result)
    indices = [holds_indices(output) for output in outputs or written_by(op, args, kwargs)]
    if op.namespace != "aten":
        decides = any(indices)  # a fused router, for all we know
    elif name in _SELECTIONS and len(outputs) > 1:
        return True
    else:
        # Dropout, pooling and attention return bookkeeping beside their values: no decision.
        decides = name in _STEPS or name in _READS or (bool(indices) and all(indices))
        # Dropout draws with one probability, and a router with a tensor of them.
        decides |= name == "bernoulli" and op._overloadname not in ("float", "p")
    return decides and (
        torch.Tag.nondeterministic_seeded in op.tags
        or any(tensor.is_floating_point() for tensor in tensors_in((args, kwargs)))
    )
