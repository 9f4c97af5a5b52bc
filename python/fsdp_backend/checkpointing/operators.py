"""Which operator calls are saved: those that communicate, and those that decide.

A decision is a step from floating-point numbers, or from chance, to indices, masks or Python
values. Counts, splits and permutations follow from decisions in exact arithmetic, so they come out
the same again, whether or not the dispatcher sees how they are read.

A rounding is such a step too, but may as well belong to a quantizer or a pooling as to a router.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

# 8-bit integers are left out: they hold quantized values and raw bytes.
_INDEX_DTYPES = {torch.bool, torch.int16, torch.int32, torch.int64}
_INTEGER_DTYPES = _INDEX_DTYPES | {
    *(torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
}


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
# Floating-point results that jump. So does `div` with a `rounding_mode`.
_ROUNDINGS = _names("round floor ceil trunc fix floor_divide histc histogram")
# These jump too, but are continuous in between. Each function says between which jumps an element
# lies. Adding 0.0 turns -0.0 into 0.0, so that they hash alike.
_INTERVALS: dict[str, Callable[..., torch.Tensor]] = {
    "remainder": lambda x, y: (x // y).add_(0.0),
    "fmod": lambda x, y: x.copysign(y) // y,
    "frac": lambda x: x.trunc().add_(0.0),
    "threshold": lambda x, threshold, value: (x <= threshold) & (value != threshold),
    "hardshrink": lambda x, limit=0.5: (x.abs() <= limit) & (limit > 0),
    "copysign": lambda x, y: torch.as_tensor(y).signbit(),
}
# These declare themselves quantizers, and their observers are meant to change between the passes.
_FAKE_QUANTIZERS = ("fake_quantize", "fused_moving_avg_obs_fq")
_UNINITIALIZED = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_ALLOCATIONS = _UNINITIALIZED | _names(
    "zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full"
)
_BOOKKEEPING = _names("record_stream is_pinned is_same_size is_set_to set resize resize_as")
_SLICINGS = _names("select slice roll split_with_sizes")
_SPLITS = _names("split split_with_sizes unsafe_split unsafe_split_with_sizes unbind")


@functools.cache
def _name(op: OpOverload) -> str:
    return op._schema.name.partition("::")[2].strip("_")


def tensors_in(values: Any) -> list[torch.Tensor]:
    """Of an operator's arguments or results. It runs for every call, so pytree is too slow."""
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in tensors_in(value)]
    return []


def holds_indices(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _INDEX_DTYPES


def holds_integers(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _INTEGER_DTYPES


def is_allocation(op: OpOverload) -> bool:
    return op.namespace == "aten" and _name(op) in _ALLOCATIONS


def leaves_uninitialized(op: OpOverload) -> bool:
    return _name(op) in _UNINITIALIZED


@functools.cache
def reads_values(op: OpOverload) -> bool:
    """A collective does not count, as its tensors may still be in flight."""
    if op.is_view or op.namespace in _COLLECTIVES or is_allocation(op):
        return False
    return _name(op) not in _BOOKKEEPING


def selects_by_number(op: OpOverload, args: Any, outputs: list[torch.Tensor]) -> bool:
    """Whether Python integers among the arguments could say where a token goes."""
    if op.namespace == "aten" and _name(op) in _SLICINGS and args[0].requires_grad:
        return True
    computes = reads_values(op) or is_allocation(op)
    return computes and any(map(holds_indices, outputs))


def splits(op: OpOverload, args: Any) -> bool:
    """Whether Python could say where a token goes by picking among the results."""
    return op.namespace == "aten" and _name(op) in _SPLITS and args[0].requires_grad


def is_piecewise_continuous(op: OpOverload, args: Any) -> bool:
    return op.namespace == "aten" and _name(op) in _INTERVALS and _takes_floats(args, {})


def intervals_of(op: OpOverload, args: Any) -> torch.Tensor:
    """What changes only if a piecewise continuous result jumps."""
    return _INTERVALS[_name(op)](*args)


def await_copies_to_host(args: Any, results: list[torch.Tensor]) -> None:
    """A result on the host may be that of a non-blocking copy."""
    if any(tensor.is_cpu for tensor in results):
        for device in {tensor.device for tensor in tensors_in(args) if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()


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
    return decides and (_is_random(op) or _takes_floats(args, kwargs))


def rounded_by(op: OpOverload, args: Any, kwargs: dict[str, Any], result: Any) -> list[Any]:
    """The results of a call that is no decision which a small change of its input can make jump."""
    name = _name(op)
    if not reads_values(op) or name.startswith(_FAKE_QUANTIZERS):
        return []
    results = tensors_in(result) + written_by(op, args, kwargs)
    results = list({id(tensor): tensor for tensor in results}.values())
    integers = list(filter(holds_integers, results))
    if op.namespace != "aten":
        return integers  # it may have a state of its own
    if name not in _ROUNDINGS and name not in _INTERVALS and kwargs.get("rounding_mode") is None:
        # Beside values, other integers are a mask of dropout, a seed or a workspace.
        chooses = len(integers) == len(results) or "max_pool" in name or name == "frexp"
        results = integers if chooses else []
    return results if results and (_is_random(op) or _takes_floats(args, kwargs)) else []


def _is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def _takes_floats(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(t.is_floating_point() or t.is_complex() for t in tensors_in((args, kwargs)))
