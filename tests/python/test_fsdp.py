"""Unmodified FSDP2 and DDP, against the stock backend and against training in one process."""

from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import fsdp_backend as fb
from harness import WORLD_SIZES, each, on_ranks, reference
from harness.data import assert_all_same
from harness.training import (
    STEPS,
    UNITS,
    Recipe,
    local_parameters,
    mesh_of,
    new_model,
    sharded_model,
    train_sharded,
    train_unsharded,
)

RECIPES = {
    "plain": Recipe(),
    "keep_unsharded": Recipe(reshard_after_forward=False),
    "bf16_compute": Recipe(torch.bfloat16, torch.float32),
    "bf16_reduction": Recipe(torch.bfloat16, torch.bfloat16),
    "accumulation": Recipe(microbatches=3),
    "divide_factor": Recipe(divide_factor=5.0),
    "clipping": Recipe(max_norm=0.05),
}


def assert_trained_alike(rank, ours, theirs, recipe):
    """Compares what training changed, which is much smaller than the parameters."""
    start = shards_of(rank, new_model("cpu"))
    ours, theirs = (
        torch.cat([(after - before).flatten() for after, before in zip(end, start, strict=True)])
        for end in (ours, theirs)
    )
    assert theirs.norm() > 0
    assert (ours - theirs).norm() <= (0.03 if recipe.param_dtype else 1e-4) * theirs.norm()


def shards_of(rank, unsharded):
    return [reference.shard(full, rank.size, rank.index) for full in local_parameters(unsharded)]


def check_training(rank, recipe):
    model = sharded_model(rank, mesh_of(rank, rank.process_group, "ours"), recipe)
    with rank.record() as activity:
        ours = local_parameters(train_sharded(rank, model, recipe))
    assert_trained_alike(rank, ours, shards_of(rank, train_unsharded(rank, recipe)), recipe)

    if rank.on_cuda or not recipe.divide_factor:  # Gloo has no PREMUL_SUM
        # NCCL cannot take the offloaded gradients' norm, and offloading changes no values.
        plain = replace(recipe, cpu_offload=False, allocate_from_group=False)
        model = sharded_model(rank, mesh_of(rank, rank.stock_group, "stock"), plain)
        theirs = local_parameters(train_sharded(rank, model, plain))
        assert_trained_alike(rank, ours, theirs, recipe)
    return activity.calls


def expected_calls(recipe, path="staged"):
    gathers = UNITS * STEPS * recipe.microbatches * (2 if recipe.reshard_after_forward else 1)
    return {("reduce_scatter", path): UNITS * STEPS, ("all_gather", path): gathers}


@on_ranks(*WORLD_SIZES)
def test_training_on_any_number_of_ranks(rank):
    calls = check_training(rank, Recipe())
    # FSDP makes no collective call on a single rank.
    assert calls == (expected_calls(Recipe()) if rank.size > 1 else {})


@on_ranks(3)
@each("name", RECIPES)
def test_training_with_fsdps_options(rank, name):
    recipe = RECIPES[name]
    calls = check_training(rank, recipe)
    if recipe.max_norm:
        assert calls.pop(("all_reduce", rank.path_of("all_reduce"))) >= STEPS
    assert calls == expected_calls(recipe)


@on_ranks(2, fresh=True)
def test_buffers_from_the_groups_allocator_make_training_direct(rank):
    if rank.on_cuda:
        fb.empty(2**22, device=rank.device)  # grows the pool before the first use maps it
    recipe = Recipe(allocate_from_group=True)
    assert check_training(rank, recipe) == expected_calls(recipe, "direct")


@pytest.mark.cuda_only
@on_ranks(2, fresh=True)
def test_cpu_offload_with_clipping(rank):
    recipe = Recipe(cpu_offload=True, max_norm=0.05)
    calls = check_training(rank, recipe)
    # The norm is a CPU tensor, so its all-reduce is ours.
    assert calls.pop(("all_reduce", "staged")) >= STEPS
    assert calls == expected_calls(recipe)


@on_ranks(4, fresh=True)
def test_hybrid_sharding_on_a_mesh(rank):
    mesh = init_device_mesh(rank.device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
    replica, shard = (rank.within(group) for group in mesh.get_all_groups())
    model, recipe = sharded_model(rank, mesh, Recipe()), Recipe()
    calls = UNITS * STEPS
    with shard.expect(reduce_scatter=calls, all_gather=2 * calls), replica.expect(all_reduce=calls):
        train_sharded(rank, model, recipe)
    expected = shards_of(shard, train_unsharded(rank, recipe))
    assert_trained_alike(shard, local_parameters(model), expected, recipe)


@on_ranks(2, fresh=True)
def test_an_asynchronous_checkpoint_saves_the_state_at_its_call(rank):
    mesh, recipe = mesh_of(rank, rank.process_group, "ours"), Recipe()
    model = train_sharded(rank, sharded_model(rank, mesh, recipe), recipe)
    saved = [tensor.clone() for tensor in local_parameters(model)]
    folder = rank.process.folder / "checkpoint"
    # The save makes its collective calls from another thread, so it has a group of its own.
    saver = rank.in_new_group()
    with saver.record() as activity:
        done = dcp.async_save(model.state_dict(), checkpoint_id=folder, process_group=saver.group)
        train_sharded(rank, model, recipe)
        done.result(60)
    assert activity.calls["all_gather", "staged"] > 0

    restored = sharded_model(rank, mesh, recipe, seed=1)
    dcp.load(restored.state_dict(), checkpoint_id=folder)
    assert_all_same(local_parameters(restored), saved, "parameters")


@on_ranks(3)
def test_distributed_data_parallel(rank):
    # DDP drives the backend from C++, through futures. It starts from rank 0's parameters.
    model, alone = DistributedDataParallel(new_model(rank.device, rank.index)), new_model("cpu")
    batches = [batch / 50 for batch in rank.everyones((5, 7))]
    with rank.expect(all_reduce=1):
        model(rank.place(batches[rank.index])).square().mean().backward()
    alone(torch.cat(batches)).square().mean().backward()
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), expected.grad)
