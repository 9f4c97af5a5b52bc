"""Seeded test data, and comparison bit for bit."""

import zlib

import torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
COMPLEX = (torch.complex64, torch.complex128)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
WIDE_UNSIGNED = (torch.uint16, torch.uint32)


def _generator(seed):
    return torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))


def values(shape, dtype, seed, exact=False):
    """Random values. Floats span many exponents, so that the order of a sum shows in its bits.

    With `exact` they are multiples of 1/4 instead, which sum without rounding in fp32.
    """
    generator = _generator(seed)
    if dtype.is_complex:
        return torch.view_as_complex(values((*shape, 2), dtype.to_real(), seed, exact))
    if dtype == torch.bool:  # mostly false, or an "or" of eight would always be true
        return torch.randint(4, shape, generator=generator) == 0
    if not dtype.is_floating_point:  # int64 beyond 2^53, but with room for a sum
        return torch.randint(-(2**58), 2**58, shape, generator=generator).to(dtype)
    if exact:
        return (torch.randint(-200, 200, shape, generator=generator) / 4).to(dtype)
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    base = torch.rand(shape, generator=generator, dtype=wide) * 2 - 1
    return (base * base * base * 100).to(dtype)


def bit_patterns(count, dtype, seed):
    """Random bytes as `dtype`, among them NaNs with payloads and subnormal numbers."""
    limit = 2 if dtype == torch.bool else 256
    size = (count * dtype.itemsize,)
    return torch.randint(limit, size, generator=_generator(seed), dtype=torch.uint8).view(dtype)


def _flat(tensor):
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).view(-1)
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


def assert_same(actual, expected, what="the result", nan_payloads=False):
    """Equal bits in logical order, so 0.0 is not -0.0. Any NaN equals any other by default."""
    assert actual.dtype == expected.dtype, f"{what} is {actual.dtype}, not {expected.dtype}"
    assert actual.numel() == expected.numel(), f"{what} is {actual.shape}, not {expected.shape}"
    if not actual.numel():
        return
    actual, expected = _flat(actual), _flat(expected)
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
    if torch.equal(actual.view(bits), expected.view(bits)):
        return
    differs = actual.view(bits) != expected.view(bits)
    if actual.is_floating_point() and not nan_payloads:
        differs &= ~(actual.float().isnan() & expected.float().isnan())
    if where := differs.nonzero().view(-1).tolist():
        first = where[0]
        raise AssertionError(
            f"{what} differs in {len(where)} of {actual.numel()} {actual.dtype} elements, from "
            f"{first} to {where[-1]}: first {actual[first].item()!r}, "
            f"expected {expected[first].item()!r}"
        )


def assert_all_same(actuals, expecteds, what="outputs"):
    for index, (actual, expected) in enumerate(zip(actuals, expecteds, strict=True)):
        assert_same(actual, expected, f"{what}[{index}]")
