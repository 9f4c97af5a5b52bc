"""The executor's forms side by side, at the sizes around the two options that choose among them."""

from collections.abc import Callable
from functools import partial

import local_ranks
import torch
from llama import Block
from lone_call import KIB, MIB, NEVER, RANKS, LoneCall, settings_for
from timers import device_microseconds, is_timed, without_nans

from fsdp_backend.bench.table import format_size

_LEAST_SIZE = 2 * RANKS


def small_calls(block: Block) -> None:
    """All ranks take part, since a packet can be received only once."""
    burst = 20 if is_timed() else 1
    sizes = [size * KIB for size in (4, 16, 64, 256, 1024)]
    _sweep(
        block,
        "small_call_size",
        sizes,
        {
            "packets": {"small_call_size": block.scaled(sizes[-1])},
            "kernel": {"small_call_size": 0},
        },
        lambda call: device_microseconds(partial(call.together, burst)) / burst,
    )


def copy_engines(block: Block, sms: int) -> None:
    """Rank 0 alone, since eight ranks would share one GPU's copy engines."""
    _sweep(
        block,
        "copy_engine_size",
        [size * MIB for size in (1, 4, 16, 64, 256)],
        {"kernel": {"copy_engine_size": NEVER}, "copy engines": {"copy_engine_size": 1}},
        lambda call: device_microseconds(partial(call.alone, sms)),
    )


def _sweep(
    block: Block,
    option: str,
    sizes: list[int],
    forms: dict[str, dict[str, int]],
    time: Callable[[LoneCall], float],
) -> None:
    sizes = [max(block.scaled(size), _LEAST_SIZE) for size in sizes]
    if not is_timed():
        sizes = sizes[1::3]
    default = format_size(getattr(local_ranks.Settings(), option))
    print(f"\nFor {option}, by default {default}: a call in bf16, by the size of the full tensor")
    _row("", [format_size(size) for size in sizes])
    for op, gathers in [("all-gather", True), ("reduce-scatter", False)]:
        for form, changes in forms.items():
            settings = settings_for(block, **changes)
            calls = (
                LoneCall([size // 2], settings, form, gathers=gathers, shard_dtype=torch.bfloat16)
                for size in sizes
            )
            _row(f"{op}, {form}", [f"{time(call):.1f} us" for call in calls])


def _row(name: str, cells: list[str]) -> None:
    print(f"  {name:30}" + "".join(f"{without_nans(cell):>12}" for cell in cells), flush=True)
