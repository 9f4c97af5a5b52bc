"""fairscale's FSDP, and the bucketer with which it reduces."""

from unittest import mock

import pytest
import torch

import fsdp_backend as fb
from harness import each, on_ranks
from harness.data import assert_all_same, assert_same
from wrappers import toy

pytestmark = toy.needs("fairscale")


def train(rank, backend, **arguments):
    from fairscale.nn import FullyShardedDataParallel

    # It reduces on a group of its own, from another stream than it gathers.
    groups = [torch.distributed.new_group(backend=backend) for _ in range(2)]
    model = toy.Toy().to("cpu" if arguments.get("move_params_to_cpu") else rank.device)
    blocks = (FullyShardedDataParallel(block, *groups, **arguments) for block in model.blocks)
    model.blocks = torch.nn.Sequential(*blocks)
    model = FullyShardedDataParallel(model, *groups, **arguments)
    toy.train(rank, model, toy.sgd(model.parameters()))
    if backend == "fsdp":
        toy.assert_paths(fb.report(groups[0]), all_gather="staged")
        toy.assert_paths(fb.report(groups[1]), reduce_scatter="staged")
    return model


@pytest.mark.cuda_only
@on_ranks(2, fresh=True)
def test_fsdp(rank):
    toy.assert_trained_as_one(rank, train(rank, "fsdp"))


@pytest.mark.slow
@pytest.mark.cuda_only
@on_ranks(3, fresh=True)
def test_fsdp_with_a_call_for_each_parameter(rank):
    toy.assert_trained_as_one(rank, train(rank, "fsdp", flatten_parameters=False, bucket_cap_mb=0))


@pytest.mark.slow
@pytest.mark.cuda_only
@on_ranks(2, fresh=True)
@each("offload", [False, True])
def test_fsdp_in_mixed_precision_has_nccls_bits(rank, offload):
    arguments = {
        "mixed_precision": True,
        "fp32_reduce_scatter": True,
        "move_params_to_cpu": offload,
    }
    ours, nccls = (train(rank, backend, **arguments) for backend in ("fsdp", "nccl"))
    assert_all_same(*([each.detach() for each in model.parameters()] for model in (ours, nccls)))


@pytest.mark.both_devices
@on_ranks(2, 3)
@each("as_lists", [False, True])
def test_bucketer(rank, as_lists):
    from fairscale.internal import reduce_scatter_bucketer as module

    bucketer = module.ReduceScatterBucketer(bucket_cap_mb=1)
    room = 2**20 // 2 // rank.size
    # The second bucket starts at the fourth size, and the last is too large for any.
    sizes = [1, 7, room - 100, 1001, room + 1]
    everyones = [rank.everyones((rank.size, size), torch.bfloat16, size) for size in sizes]
    shards = {}
    with (
        mock.patch.object(module, "enable_nccl_base_collectives", not as_lists),
        rank.expect(reduce_scatter=3),
    ):
        for inputs in everyones:
            bucketer.reduce_scatter_async(
                list(inputs[rank.index].to(rank.device)),
                rank.process_group,
                lambda shard: shards.update({len(shard): shard}),
            )
        bucketer.flush()
    for size, inputs in zip(sizes, everyones, strict=True):
        assert_same(shards[size], sum(x[rank.index].float() for x in inputs).bfloat16())
