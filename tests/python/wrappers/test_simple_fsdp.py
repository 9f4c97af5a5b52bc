"""torchtitan's SimpleFSDP, which shards by redistributing DTensors."""

import pytest
import torch
import torch.distributed as dist

import fsdp_backend as fb
from harness import on_ranks
from wrappers import toy

pytestmark = toy.needs("torchtitan")

# From Inductor's cache on disk a rank can get a peer's graph, whose shards have other sizes.
NO_GRAPH_CACHE = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}


@on_ranks(2, seconds=240, env=NO_GRAPH_CACHE)
@pytest.mark.parametrize(
    "compiler",
    [
        pytest.param(None, marks=pytest.mark.both_devices),
        pytest.param("aot_eager", marks=pytest.mark.both_devices),
        pytest.param("inductor", marks=pytest.mark.slow),
    ],
)
def test_simple_fsdp(rank, compiler):
    try:
        from torchtitan.experiments.simple_fsdp.simple_fsdp import data_parallel
    except ModuleNotFoundError:  # torchtitan 0.4 has moved it
        from torchtitan.experiments.graph_trainer.simple_fsdp import data_parallel

    group = rank.in_new_group().group
    mesh = dist.DeviceMesh.from_group(group, rank.device.type, mesh_dim_names=(group.group_name,))
    eager = data_parallel(toy.Toy().to(rank.device), mesh, mode="fully_shard")
    model = torch.compile(eager, backend=compiler, fullgraph=True) if compiler else eager
    # It sums the gradients.
    toy.train(rank, model, toy.sgd(model.parameters()), loss_scale=1 / rank.size)
    report = fb.report(group)
    toy.assert_trained_as_one(rank, eager)
    toy.assert_paths(report, all_gather="staged", reduce_scatter="staged")
    reductions = report["paths"]["reduce_scatter"]["staged"]["calls"]
    assert reductions == toy.STEPS * len(list(eager.parameters()))
