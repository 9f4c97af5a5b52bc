"""One rank's work on the device in a group of eight, whose other ranks' buffers are local."""

from collections.abc import Callable
from typing import Any

import torch
from llama import Block
from lone_call import MIB, NEVER, RANKS, LoneCall
from timers import device_microseconds, host_microseconds, is_timed, without_nans

from fsdp_backend.bench.table import format_size

SM_LIMITS = (16, 32, 64, 128)


def _call(block: Block, counts: list[int], staging: int = 64 * MIB, **settings: Any) -> LoneCall:
    return LoneCall(counts, staging=block.scaled(staging), **settings)


def _by_sm_limit(call: LoneCall) -> dict[int, float]:
    return {sms: device_microseconds(lambda sms=sms: call.enqueue(sms)) for sms in SM_LIMITS}


def _row(name: str, cells: list[str]) -> None:
    print(f"  {name:34}" + "".join(f"{without_nans(cell):>18}" for cell in cells), flush=True)


def _heading(title: str) -> None:
    print(f"\n{without_nans(title)}")
    _row("", [f"{sms} SMs" for sms in SM_LIMITS])


def fused_reduce(block: Block) -> None:
    size = block.scaled(256 * MIB)
    source = torch.randn(size // 4, device="cuda")
    target = torch.empty_like(source)
    copy_rate = 2 * size / device_microseconds(lambda: target.copy_(source))
    times = _by_sm_limit(_call(block, [size // 2], symmetric=True)).values()
    moved = size + 2 * size // RANKS
    _heading(
        f"Reducing {format_size(size)} of bf16 to fp32. A copy moves {copy_rate / 1e3:.0f} GB/s"
    )
    _row("input", [f"{size / time / 1e3:.0f} GB/s" for time in times])
    _row("reads and writes, of the copy's", [f"{moved / time / copy_rate:.0%}" for time in times])


def tensor_lists(block: Block) -> None:
    flat = _by_sm_limit(_call(block, [sum(block.counts)], symmetric=True))
    odd = [count + RANKS * (2 * index + 1) for index, count in enumerate(block.counts)]
    _heading("Reducing a block's symmetric gradients, against one flat tensor")
    _row("flat", [f"{time:.0f} us" for time in flat.values()])
    for name, counts in [("nine tensors", block.counts), ("nine tensors, unaligned", odd)]:
        times = _by_sm_limit(_call(block, counts, symmetric=True))
        _row(name, [f"{times[sms]:.0f} us {times[sms] / flat[sms] - 1:+.0%}" for sms in SM_LIMITS])


def ordinary_gradients(block: Block) -> None:
    gradients = [torch.randn(count, device="cuda").bfloat16() for count in block.counts]
    packed = torch.empty(RANKS, sum(block.counts) // RANKS, device="cuda")
    shard = torch.empty_like(packed[0])

    def stock() -> None:
        torch._chunk_cat(gradients, 0, RANKS, out=packed)
        torch.mean(packed, 0, out=shard)

    stock_time = device_microseconds(stock)
    _heading(
        f"Reducing a block's ordinary gradients. FSDP2's pack and a sum take {stock_time:.0f} us "
        f"on all SMs, and {format_size(packed.nbytes)}"
    )
    for name, staging, least in [
        ("kernel", 64, NEVER),
        ("kernel", 192, NEVER),
        ("copy engines", 192, 1),
    ]:
        times = _by_sm_limit(_call(block, block.counts, staging * MIB, copy_engines_from=least))
        cells = [f"{time:.0f} us {stock_time / time:.2f}x" for time in times.values()]
        _row(f"{name}, {format_size(block.scaled(staging * MIB))} of staging", cells)


def registered_all_gather(block: Block) -> None:
    call = _call(block, [sum(block.counts)], gathers=True, symmetric=True)
    source, target = (torch.empty_like(call.fulls[0][0]).normal_() for _ in range(2))
    source, target = (tensor[tensor.numel() // RANKS :] for tensor in (source, target))
    matrix = torch.randn(2 * block.width, 2 * block.width, device="cuda").bfloat16()
    side = torch.cuda.Stream()

    def matmul_beside(transfer: Callable[[], object]) -> float:
        def both() -> None:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                matrix @ matrix
            transfer()
            torch.cuda.current_stream().wait_stream(side)

        return device_microseconds(both)

    print(f"\nGathering a block into a registered buffer launches {call.enqueue()} kernels")
    for name, transfer in [
        ("alone", lambda: None),
        ("and the all-gather", call.enqueue),
        ("and a copy of its bytes", lambda: target.copy_(source)),
    ]:
        _row(f"a matmul {name}", [f"{matmul_beside(transfer):.0f} us"])


def both_forms(block: Block) -> None:
    sizes = [block.scaled(size) for size in (1024, MIB // 4, MIB, 8 * MIB)]
    print("\nBoth forms on 16 SMs, by the bytes for each peer")
    _row("", [format_size(size) for size in sizes])
    for op, gathers in [("all-gather", True), ("reduce-scatter", False)]:
        for form, least in [("kernel", NEVER), ("copy engines", 1)]:
            settings = {"gathers": gathers, "symmetric": gathers, "copy_engines_from": least}
            calls = (_call(block, [RANKS * size // 2], **settings) for size in sizes)
            _row(f"{op}, {form}", [f"{device_microseconds(c.enqueue):.0f} us" for c in calls])


def executor_enqueue(block: Block) -> None:
    link = block.nvlink_microseconds(RANKS)
    print(
        "\nThe executor's host time to enqueue a block, and that as a share of its time on NVLink"
    )
    for name, counts, settings in [
        ("all-gather", [sum(block.counts)], {"gathers": True, "symmetric": True}),
        ("reduce-scatter, kernel", block.counts, {"copy_engines_from": NEVER}),
        ("reduce-scatter, copy engines", block.counts, {"copy_engines_from": 1}),
    ]:
        spent = host_microseconds({name: _call(block, counts, **settings).enqueue}, burst=1)[name]
        _row(name, [f"{spent:.0f} us {spent / link:.0%}"])


def main(block: Block) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    if not is_timed():
        print("No times are given: only values and paths are checked.")
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        fused_reduce(block)
        tensor_lists(block)
        ordinary_gradients(block)
        registered_all_gather(block)
        both_forms(block)
        executor_enqueue(block)
