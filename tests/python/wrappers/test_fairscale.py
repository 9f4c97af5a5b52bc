"""fairscale's FSDP, and the bucketer with which it reduces."""

from unittest import mock

import torch

import fsdp_backend as fb
from harness import each, on_ranks
from harness.data import assert_same
from wrappers import toy
from wrappers.no_gpu import cuda_or_host

pytestmark = toy.needs("fairscale")


@on_ranks(2, 3)
@each("flatten", [True, False])
def test_fsdp(rank, flatten):
    from fairscale.nn import FullyShardedDataParallel

    # It reduces on a group of its own, from another stream than it gathers.
    gathering, reducing = rank.in_new_group().group, rank.in_new_group().group

    def shard(module):
        return FullyShardedDataParallel(
            module, gathering, reducing, flatten_parameters=flatten, compute_device=rank.device
        )

    with cuda_or_host(rank), mock.patch("torch.cuda.is_available", return_value=True):
        model = toy.Toy().to(rank.device)
        model.blocks = torch.nn.Sequential(*map(shard, model.blocks))
        model = shard(model)
        toy.train(rank, model, toy.sgd(model.parameters()))
        toy.assert_trained_as_one(rank, model)
    toy.assert_paths(fb.report(gathering), all_gather="staged")
    toy.assert_paths(fb.report(reducing), reduce_scatter="staged")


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
