"""The host's time to enqueue a call through the whole backend, with processes as ranks."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from llama import Block
from timers import host_microseconds, without_nans

import fsdp_backend as fb
from fsdp_backend._launch import Rank


def paths_of(group: dist.ProcessGroup | None) -> set[str]:
    paths = fb.report(group)["paths"]
    return {path for op in ("reduce_scatter", "all_gather") for path in paths[op]}


def small_calls(rank: Rank) -> bool:
    with rank.process_group("fsdp"):
        groups = {"ours": dist.new_group(), "NCCL": dist.new_group(backend="nccl")}
        terms = [torch.arange(2048.0, device=rank.device) * (index + 1) for index in range(2)]
        gathered = torch.cat([term.chunk(2)[index] for index, term in enumerate(terms)])
        full, right = terms[rank.index], True
        for function, given, expected in [
            (dist.all_gather_into_tensor, full.chunk(2)[rank.index], gathered),
            (dist.reduce_scatter_tensor, full, (terms[0] + terms[1]).chunk(2)[rank.index]),
        ]:
            outputs = {name: torch.zeros_like(expected) for name in groups}
            calls = {
                name: functools.partial(function, outputs[name], given, group=group)
                for name, group in groups.items()
            }
            times = host_microseconds(calls, burst=20)
            spent = f"{times['ours']:.1f} us, ProcessGroupNCCL {times['NCCL']:.1f} us"
            rank.print(without_nans(f"{function.__name__}, 8 KiB, W=2: {spent}"))
            right &= all(torch.equal(output, expected) for output in outputs.values())
        return right and paths_of(groups["ours"]) == {"staged"}


def block_calls(block: Block, rank: Rank) -> bool:
    with rank.process_group("fsdp"):
        size = rank.layout.world_size
        like = {"dtype": torch.bfloat16, "device": rank.device}
        gradients = [torch.full(shape, rank.index, **like) for shape in block.shapes]
        shards = [gradient.chunk(size)[0].float() for gradient in gradients]
        flat = fb.empty(sum(map(torch.numel, gradients)), **like).fill_(rank.index)
        fb.register(flat)
        own = flat.chunk(size)[rank.index]
        calls: dict[str, Callable[[], object]] = {
            "reduce-scatter": lambda: fb.reduce_scatter(shards, gradients, op=dist.ReduceOp.AVG),
            "all-gather": lambda: fb.all_gather(flat, own),
        }
        for name, spent in host_microseconds(calls, burst=1).items():
            share = f"{spent / block.nvlink_microseconds(size):.0%} of NVLink's time"
            rank.print(without_nans(f"{name} of a block, W={size}: {spent:.0f} us, {share}"))
        gathered = all((part == index).all() for index, part in enumerate(flat.chunk(size)))
        reduced = all((shard == (size - 1) / 2).all() for shard in shards)
        return gathered and reduced and paths_of(None) == {"staged", "direct"}
