"""One rank's work on the device in a group of eight, whose other ranks' buffers are local."""

from functools import partial

import local_ranks
import sweeps
import targets
import torch
from llama import Block
from lone_call import MIB, RANKS, LoneCall, settings_for, stream
from timers import device_microseconds, is_timed

from fsdp_backend.bench.table import format_size

FEW_SMS = 8
DEFAULT_SMS = local_ranks.Settings().sm_limit


def _all_sms() -> int:
    return torch.cuda.get_device_properties().multi_processor_count


def _kernel_time(call: LoneCall, sms: int) -> float:
    return device_microseconds(partial(call.kernels_alone, sms))


def the_sum(block: Block) -> None:
    size = block.scaled(256 * MIB)
    # A copy of as many bytes as the sum reads and writes.
    source = torch.randn((size + 2 * size // RANKS) // 8, device="cuda")
    copy = ("a copy", device_microseconds(partial(torch.empty_like(source).copy_, source)))
    # With this much, the call has one round.
    one_round = settings_for(block, staging=4 * size, small_staging=4 * size)
    for settings in (one_round, settings_for(block)):
        call = LoneCall([size // 2], settings)
        launches = call.kernels_alone(FEW_SMS)
        what = f"Sum of {format_size(size)} in {launches} launch{'es' if launches > 1 else ''}"
        time = _kernel_time(call, _all_sms())
        targets.row(f"{what}, all SMs", time, copy, copy[1] / time, "{:.0%}", least=0.9)
        time = _kernel_time(call, FEW_SMS)
        rate = size / time / 1e3
        targets.row(f"{what}, {FEW_SMS} SMs", time, copy, rate, "{:.0f} GB/s", least=410)


def unaligned_tensors(block: Block) -> None:
    def times(counts: list[int], **skews: int) -> dict[str, float]:
        call = LoneCall(counts, settings_for(block), **skews)
        return {str(FEW_SMS): _kernel_time(call, FEW_SMS), "all": _kernel_time(call, _all_sms())}

    flat = times([sum(block.counts)])
    for what, skews in [
        ("Nine unaligned gradients", {"full_skew": 1}),
        ("Nine unaligned gradients and shards", {"full_skew": 2, "shard_skew": 1}),
    ]:
        for sms, time in times(block.counts, **skews).items():
            peer, more = ("one flat tensor", flat[sms]), time / flat[sms] - 1
            targets.row(f"{what}, {sms} SMs", time, peer, more, "{:+.0%}", most=0.05)


def sm_time(block: Block) -> None:
    """A step gathers twice and reduces once. Its SM time is that of each kernel times its SMs."""
    tensors = [torch.randn(count, device="cuda").bfloat16() for count in block.counts]
    packed = torch.empty(RANKS, sum(block.counts) // RANKS, device="cuda")
    gathered = torch.randn_like(packed).bfloat16()
    rows = [tensor.view(RANKS, -1) for tensor in tensors]
    widths = [row.size(1) for row in rows]
    pack = device_microseconds(lambda: torch._chunk_cat(tensors, 0, RANKS, out=packed))
    copy_out = device_microseconds(
        lambda: torch.split_with_sizes_copy(gathered, widths, dim=1, out=rows)
    )
    stock = _all_sms() * (2 * copy_out + pack)

    gather, reduce = (
        _kernel_time(LoneCall(block.counts, settings_for(block), gathers=gathers), DEFAULT_SMS)
        for gathers in (True, False)
    )
    ours = DEFAULT_SMS * (2 * gather + reduce)
    peer = ("packing and copy-outs", stock)
    targets.row("SM time of a block's step", ours, peer, ours / stock, "{:.2f}x", most=1 / 3)


def main(block: Block) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    if not is_timed():
        print("No times are given: only values and paths are checked.")
    with torch.cuda.stream(stream()):
        sweeps.small_calls(block)
        sweeps.copy_engines(block, DEFAULT_SMS)
        targets.heading()
        the_sum(block)
        unaligned_tensors(block)
        sm_time(block)
