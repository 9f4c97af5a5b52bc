"""ZeRO-1 on `fb.reduce_scatter` and `fb.all_gather`, for CPUs or GPUs.

    torchrun --standalone --nproc-per-node 2 examples/zero1.py

Every rank has the whole model in bf16, and fp32 master weights and optimizer state for its shards
only. Gradients travel as bf16 and arrive as fp32 averages; new weights are cast as they are
gathered. Nothing is packed or padded: a bucket is just the list of tensors in one call.
"""

import argparse
import os
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import nn

import fsdp_backend as fb

WIDTH = 250


def _in_buckets(parameters: Iterable[nn.Parameter], cap_bytes: int) -> list[list[nn.Parameter]]:
    """A parameter above the cap gets a bucket of its own."""
    buckets: list[list[nn.Parameter]] = []
    room = 0
    for parameter in parameters:
        if not buckets or parameter.nbytes > room:
            buckets.append([])
            room = cap_bytes
        buckets[-1].append(parameter)
        room -= parameter.nbytes
    return buckets


class Zero1:
    """Shards an element-wise optimizer. All ranks must start from the same weights."""

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        make_optimizer: Callable[[list[torch.Tensor]], torch.optim.Optimizer],
        bucket_bytes: int,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self.group = group
        self.buckets = _in_buckets((p for p in parameters if p.requires_grad), bucket_bytes)
        self.masters = [[self._master_of(p) for p in bucket] for bucket in self.buckets]
        self.optimizer = make_optimizer([master for bucket in self.masters for master in bucket])

    def _master_of(self, parameter: nn.Parameter) -> torch.Tensor:
        whole = torch.atleast_1d(parameter.detach())
        rows = -(-len(whole) // dist.get_world_size(self.group))
        first = rows * dist.get_rank(self.group)
        master = whole[first : first + rows].to(torch.float32, copy=True)
        master.grad = torch.empty_like(master)
        return master

    @torch.no_grad()
    def step(self, scale: float = 1.0) -> None:
        """Averages the gradients, multiplies them by `scale`, updates, and clears them."""
        for bucket, masters in zip(self.buckets, self.masters, strict=True):
            fb.reduce_scatter(
                [master.grad for master in masters],
                # Another rank may have used a parameter that this one did not.
                [torch.zeros_like(p) if p.grad is None else p.grad for p in bucket],
                scale=scale / dist.get_world_size(self.group),
                group=self.group,
            )
            for parameter in bucket:
                parameter.grad = None
        self.optimizer.step()
        for bucket, masters in zip(self.buckets, self.masters, strict=True):
            fb.all_gather(bucket, masters, group=self.group)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small network with ZeRO-1.")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--bucket-mib", type=float, default=0.25, help="most gradient bytes a call")
    flags = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start it with torchrun --standalone --nproc-per-node 2")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("fsdp")

    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
    model = nn.Sequential(*layers, nn.Linear(WIDTH, 1)).to(device, torch.bfloat16)
    zero = Zero1(model.parameters(), torch.optim.AdamW, int(flags.bucket_mib * 2**20))

    torch.manual_seed(1 + dist.get_rank())
    for step in range(flags.steps):
        inputs = torch.randn(64, WIDTH).to(device, torch.bfloat16)
        loss = (model(inputs).float() - inputs[:, :1] - 2).square().mean()
        loss.backward()
        zero.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    if dist.get_rank() == 0:
        print(fb.report()["paths"])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
