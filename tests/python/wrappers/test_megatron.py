"""Both versions of Megatron-FSDP."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fsdp_backend as fb
from harness import each, on_ranks
from wrappers import toy
from wrappers.no_gpu import cuda_or_host
from wrappers.test_nccl import allocator_on_nccl, with_nccl_windows

pytestmark = toy.needs("megatron_fsdp")


def train_first_version(rank, **flags):
    from megatron_fsdp import fully_shard_model, fully_shard_optimizer

    mesh = init_device_mesh(
        rank.device.type,
        (rank.size, 1),
        mesh_dim_names=("dp", "tp"),
        backend_override={"dp": "fsdp"},  # a group of its own, whose report starts empty
    )
    model = fully_shard_model(
        toy.Toy(),
        mesh,
        dp_shard_dim="dp",
        tp_dim="tp",
        expt_device_mesh=mesh if "average_in_collective" in flags else None,  # or it fails
        fsdp_unit_modules=[toy.Block],
        device=rank.device,
        **flags,
    )
    toy.train(rank, model, fully_shard_optimizer(toy.sgd(model.parameters())))
    report = fb.report(mesh.get_group("dp"))
    toy.assert_trained_as_one(rank, model)
    return report


def train_second_version(rank, **flags):
    from megatron_fsdp.experimental import Flat, Placements, fully_shard, fully_shard_optimizer

    group = rank.in_new_group().group
    mesh = dist.DeviceMesh.from_group(group, rank.device.type, mesh_dim_names=(group.group_name,))
    model = toy.Toy().to(rank.device)
    for module in (*model.blocks, model):
        fully_shard(module, mesh, Placements([0], [Flat()], [Flat()], [Flat()]), **flags)
    optimizer = toy.sgd(model.parameters())
    fully_shard_optimizer(optimizer)
    toy.train(rank, model, optimizer)
    toy.assert_trained_as_one(rank, model)
    return fb.report(group)


@on_ranks(2, 3)
@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("zero_dp_strategy", "optim_grads_params"),
        ("zero_dp_strategy", "optim_grads"),
        ("zero_dp_strategy", "optim"),
        ("average_in_collective", True),  # in the place of PREMUL_SUM
        ("fsdp_double_buffer", True),
    ],
)
def test_first_version(rank, flag, value):
    with cuda_or_host(rank):
        report = train_first_version(rank, **{flag: value})
    toy.assert_paths(report, all_gather="staged", reduce_scatter="staged")


def assert_units_are_direct(report):
    calls = {
        op: {path: counts["calls"] for path, counts in report["paths"][op].items()}
        for op in ("all_gather", "reduce_scatter")
    }
    # The gradients of what lies outside every unit get no user buffer.
    assert calls["reduce_scatter"] == {"direct": toy.STEPS * toy.BLOCKS, "staged": toy.STEPS}, calls
    # Its other gathers are of Python objects.
    assert calls["all_gather"]["direct"] == toy.STEPS * (2 * toy.BLOCKS + 1), calls
    assert not report["fallbacks"], report


@pytest.mark.cuda_only
@toy.needs("megatron")
@on_ranks(2, fresh=True)  # its buffers are global
@each("symmetric", [True, False])
def test_first_version_with_user_buffers(rank, symmetric):
    from megatron.core import nccl_allocator

    nccl_allocator._allocator = allocator_on_nccl()
    report = train_first_version(rank, nccl_ub=True, disable_symmetric_registration=not symmetric)
    assert_units_are_direct(report)


@pytest.mark.host_only("replays the test above")
@on_ranks(2, fresh=True)
def test_first_version_with_user_buffers_on_the_host(rank):
    from megatron_fsdp import param_and_grad_buffer

    def symmetric_empty(*size, dtype, device, **_):
        with mock.patch("torch.empty", ordinary_empty):
            return fb.empty(*size, dtype=dtype, device=device)

    ordinary_empty = torch.empty
    allocator = mock.Mock(nccl_mem=lambda *_, **__: mock.patch("torch.empty", symmetric_empty))
    with (
        cuda_or_host(rank),
        mock.patch.multiple(
            param_and_grad_buffer, nccl_allocator=allocator, NCCL_ALLOCATOR="MCORE"
        ),
    ):
        assert_units_are_direct(train_first_version(rank, nccl_ub=True))


@on_ranks(2, 3)
def test_second_version(rank):
    with cuda_or_host(rank):
        report = train_second_version(rank)
    toy.assert_paths(report, all_gather="staged", reduce_scatter="staged")


@with_nccl_windows
def test_second_version_with_symmetric_memory(rank):
    report = train_second_version(rank, use_symm_mem=True)
    toy.assert_paths(report, all_gather="staged", reduce_scatter="staged")
