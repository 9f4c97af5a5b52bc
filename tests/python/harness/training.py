"""A small model trained with unmodified FSDP2, and the same training in one process."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from harness.data import values

STEPS = 3
UNITS = 3  # the modules that FSDP shards separately


@dataclass(frozen=True)
class Recipe:
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    reshard_after_forward: bool = True
    microbatches: int = 1  # all but the last skip the reduction
    divide_factor: float | None = None  # makes FSDP reduce with PREMUL_SUM
    max_norm: float | None = None
    cpu_offload: bool = False
    allocate_from_group: bool = False


def new_model(device, seed=0):
    torch.manual_seed(seed)
    # Odd widths give uneven shards, and with eight ranks some empty ones.
    layers = [nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 129), nn.Tanh(), nn.Linear(129, 3)]
    return nn.Sequential(*layers).to(device)


def mesh_of(rank, group, name):
    # DTensor caches by mesh, and takes meshes that differ only in their groups for equal.
    return DeviceMesh.from_group(group, rank.device.type, mesh_dim_names=(name,))


def sharded_model(rank, mesh, recipe, seed=0):
    model = new_model(rank.device, seed)
    arguments = {
        "mesh": mesh,
        "mp_policy": MixedPrecisionPolicy(recipe.param_dtype, recipe.reduce_dtype),
        "reshard_after_forward": recipe.reshard_after_forward,
    }
    if recipe.cpu_offload:
        arguments["offload_policy"] = CPUOffloadPolicy()
    for module in (model[0], model[2], model):
        fully_shard(module, **arguments)
        module.set_allocate_memory_from_process_group_for_comm(recipe.allocate_from_group)
        if recipe.divide_factor:
            module.set_gradient_divide_factor(recipe.divide_factor)
    return model


def _loss(model, device, *seed):
    inputs, targets = (values((5, 10), torch.float32, seed).to(device) / 50).split([7, 3], dim=1)
    return (model(inputs).float() - targets).square().mean()


def _train(model, recipe, backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(STEPS):
        for microbatch in range(recipe.microbatches):
            backward(step, microbatch)
        if recipe.max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), recipe.max_norm)
        optimizer.step()
        optimizer.zero_grad()
    return model


def train_sharded(rank, model, recipe):
    def backward(step, microbatch):
        model.set_requires_gradient_sync(microbatch == recipe.microbatches - 1)
        _loss(model, rank.device, step, microbatch, rank.index).backward()

    return _train(model, recipe, backward)


def train_unsharded(rank, recipe):
    """In fp32, on every rank's batches in turn."""
    model, divisor = new_model(rank.device), recipe.divide_factor or rank.size

    def backward(step, microbatch):
        for index in range(rank.size):
            (_loss(model, rank.device, step, microbatch, index) / divisor).backward()

    return _train(model, recipe, backward)


def local_parameters(model):
    """This rank's shards, or whole parameters if the model is not sharded."""
    parameters = [parameter.detach() for parameter in model.parameters()]
    return [(p.to_local() if isinstance(p, DTensor) else p).cpu() for p in parameters]
