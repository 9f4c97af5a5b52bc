"""The exact oracle: the documented arithmetic as a plain PyTorch loop on the CPU."""

import torch


def shard(tensor, size, index, dim=0):
    """Rank `index`'s `torch.chunk`, as a view. It is empty for ranks past the last chunk."""
    tensor = torch.atleast_1d(tensor)
    chunks = tensor.chunk(size, dim)
    return chunks[index] if index < len(chunks) else tensor.narrow(dim, 0, 0)


def cast(tensor, dtype):
    """`Tensor.to`, but fp64 rounds once to 16 bits: some versions of torch go by way of fp32."""
    if tensor.dtype == torch.complex128 and dtype == torch.complex32:
        return torch.view_as_complex(cast(torch.view_as_real(tensor), torch.float16))
    if tensor.dtype == torch.float64 and dtype in (torch.float16, torch.bfloat16):
        info = torch.finfo(dtype)
        size = tensor.abs().nan_to_num().clamp(info.tiny, info.max)
        last_place = size / size.frexp().mantissa / 2 * info.eps
        tensor = (tensor / last_place).round() * last_place
    return tensor.to(dtype)


def _sum_type(source, target):
    if not source.is_floating_point:
        return torch.int64
    return torch.float64 if torch.float64 in (source, target) else torch.float32


def _number(value, dtype):
    if isinstance(value, torch.Tensor):
        return value.cpu().reshape(()).to(dtype)
    return torch.tensor(value, dtype=dtype)


def _choose(beats):
    """Unlike `torch.minimum`, this says which of 0.0 and -0.0 is kept: the earlier."""
    return lambda sofar, term: torch.where(beats(term, sofar) | term.isnan(), term, sofar)


def reduce(terms, dtype=None, op="SUM", scale=1.0, factors=None, old=None):
    """round(scale * (x0 + x1 + ...) [+ old]), where `terms` holds one tensor per rank."""
    dtype = dtype or terms[0].dtype
    if dtype.is_complex:
        parts = [torch.view_as_real(term) for term in terms]
        old = None if old is None else torch.view_as_real(old)
        total = reduce(parts, dtype.to_real(), op, scale, factors, old)
        return torch.view_as_complex(total.contiguous())

    wide = _sum_type(terms[0].dtype, dtype)
    terms = [term.to(wide) for term in terms]
    if op == "PREMUL_SUM":
        terms = [term * _number(f, wide) for term, f in zip(terms, factors, strict=True)]
    combine = {"MIN": _choose(torch.lt), "MAX": _choose(torch.gt)}.get(op, torch.add)
    total = terms[0]
    for term in terms[1:]:
        total = combine(total, term)
    if op == "AVG":
        rounding = None if wide.is_floating_point else "trunc"
        total = torch.div(total, torch.full_like(total, len(terms)), rounding_mode=rounding)
    if wide.is_floating_point:
        total = total * _number(scale, wide)
    if old is not None:
        total = total + old.to(wide)
    return cast(total, dtype)


def reduce_across(nodes, terms, dtype=None, op="SUM", scale=1.0, factors=None, old=None):
    """`reduce` in two levels. `nodes` lists each node's ranks, in the order of their lowest."""
    source, dtype = terms[0].dtype, dtype or terms[0].dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        return reduce(terms, dtype, op, scale, factors, old)
    scaled = op != "AVG" and (isinstance(scale, torch.Tensor) or scale != 1)
    if source == dtype == torch.bfloat16 or (source == dtype == torch.float16 and not scaled):
        travelling = dtype
    elif dtype.is_complex:
        travelling = _sum_type(source.to_real(), dtype.to_real()).to_complex()
    else:
        travelling = _sum_type(source, dtype)
    of_nodes = [
        reduce(
            [terms[r] for r in node], travelling, op, 1.0, factors and [factors[r] for r in node]
        )
        for node in nodes
    ]
    return reduce(of_nodes, dtype, "SUM" if op == "PREMUL_SUM" else op, scale, None, old)
