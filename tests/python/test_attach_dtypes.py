"""Ranks whose gradients differ in dtype still agree on what the FSDP2 adapter sends."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from harness import each, on_ranks
from harness.adapter import BF16, mesh_of, unattached
from harness.data import assert_all_same

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.15", reason="FSDP2 refuses gradients of several dtypes"
)
SIZE = 8


class WideGradient(torch.autograd.Function):
    """As fused norms do, it gives a bf16 weight an fp32 gradient."""

    @staticmethod
    def forward(context, weight, gradient):
        context.gradient = gradient
        return weight.float().sum()

    @staticmethod
    def backward(context, _):
        return context.gradient.clone(), None


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.narrow, self.wide = (nn.Parameter(torch.zeros(SIZE)) for _ in range(3))

    def forward(self, gradient, uses_all):
        gradient = gradient.tensor.to(self.always.device)
        loss = (self.always * gradient.bfloat16()).float().sum()
        if uses_all:
            loss = loss + (self.narrow * gradient.bfloat16()).float().sum()
            loss = loss + WideGradient.apply(self.wide, gradient)
        return loss


class Values:
    """Hides a tensor from FSDP2, which would cast it."""

    def __init__(self, tensor):
        self.tensor = tensor


def backward(rank, model, seed, uses_all):
    model(Values(rank.own((SIZE,), seed=seed)), uses_all).backward()


def check(rank, program, meshes=None):
    """Returns the bytes that were sent for each element of a shard of each parameter."""
    meshes = meshes or [mesh_of(rank), mesh_of(unattached(rank))]
    models = [fully_shard(Mixed().to(rank.device), mesh=mesh, mp_policy=BF16) for mesh in meshes]
    with rank.record() as activity:
        for model in models:
            program(model)
    ours, theirs = ([p.grad.to_local() for p in model.parameters()] for model in models)
    assert all(gradient.any() for gradient in theirs)
    assert_all_same(ours, theirs, "gradients")
    return activity.bytes["reduce_scatter"] // (SIZE // 2)


@on_ranks(2)
def test_each_gradient_of_a_mixed_list_travels_as_it_is(rank):
    assert check(rank, lambda model: backward(rank, model, 0, uses_all=True)) == 2 + 2 + 4


@on_ranks(2)
def test_one_rank_has_accumulated_what_is_fresh_on_another(rank):
    def program(model):
        for seed in range(2):
            model.set_requires_gradient_sync(seed == 1)
            backward(rank, model, seed, uses_all=seed == rank.index)

    assert check(rank, program) == 4 + 4 + 4


@on_ranks(2)
@each("user", [0, 1])
def test_one_rank_sends_zeros_for_unused_parameters(rank, user):
    def program(model):
        model.set_reduce_scatter_unused_params(True)
        backward(rank, model, 0, uses_all=rank.index == user)

    assert check(rank, program) == 4 + 4 + 4


@on_ranks(2)
def test_one_rank_sends_zeros_while_the_all_reduce_is_put_off(rank):
    def hybrid(rank):
        names = ("alone", f"group{rank.process_group.group_name}")
        groups, layout = [alone, rank.process_group], [list(range(rank.size))]
        return DeviceMesh.from_group(groups, rank.device.type, layout, mesh_dim_names=names)

    def program(model):
        for seed in range(2):
            model.set_requires_all_reduce(seed == 1)
            backward(rank, model, seed, uses_all=seed == 0 or rank.index == 0)

    alone = init_device_mesh(rank.device.type, (1, rank.size)).get_group(0)
    assert check(rank, program, [hybrid(rank), hybrid(unattached(rank))]) == 2 * (2 + 2 + 4)
