"""What a failure leaves of the calls behind it and of a training step."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from faults.scenes import STATES, group_in, on_host
from harness import each, on_ranks
from harness.data import assert_all_same

pytestmark = on_host

ABORTED = "rank 1 aborted the group"


@on_ranks(2)
@each("state", STATES)
def test_no_work_or_future_behind_a_failure_succeeds(rank, state):
    group = group_in(rank, state).group
    if rank.index == 1:
        rank.process.wait_for("issued", 0)
        return group.abort()
    works = [
        dist.all_reduce(torch.ones(4), group=group, async_op=True),
        dist.broadcast(torch.ones(4), 0, group, async_op=True),
        dist.barrier(group, async_op=True),
    ]
    futures = [work.get_future().then(lambda done: done.value()) for work in works]
    works.append(dist.irecv(torch.ones(4), 1, group))
    rank.process.signal("issued")
    for future in futures:
        with pytest.raises(RuntimeError, match=ABORTED):
            future.wait()
    for work in works * 2:
        with pytest.raises(dist.DistBackendError, match=ABORTED):
            work.wait()
        assert work.is_completed()


def shard(model, group):
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def replicate(model, group):
    return DistributedDataParallel(model, process_group=group)


def weights_of(optimizer):
    parameters = optimizer.param_groups[0]["params"]
    return [getattr(weight, "_local_tensor", weight).detach().clone() for weight in parameters]


@on_ranks(2)
@each("settings", [{}, {"attach": False}, {"path": "stock"}])
@each("wrap", [shard, replicate])
def test_no_optimizer_step_follows_a_failure_in_backward(rank, wrap, settings):
    group = rank.in_new_group(**settings).group
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    model = wrap(layers, group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(before_backward=lambda: None):
        optimizer.zero_grad()
        loss = model(rank.own((3, 6))).square().mean()
        before_backward()
        loss.backward()
        optimizer.step()

    def abort():
        rank.process.meet("forward done")
        if rank.index == 1:
            group.abort()

    step()
    before = weights_of(optimizer)
    with pytest.raises(RuntimeError, match=ABORTED):
        step(abort)
    assert_all_same(weights_of(optimizer), before, "weights")


@on_ranks(2)
def test_ctrl_c_in_a_forward_removes_the_hooks_of_the_option_activations(rank):
    class Interrupted(nn.Linear):
        def forward(self, x):
            assert torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
            raise KeyboardInterrupt

    group = rank.in_new_group(activations="replicated").group
    model = shard(nn.Sequential(Interrupted(2, 2)), group)
    with pytest.raises(KeyboardInterrupt):
        model(torch.ones(2))
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    rank.process.meet("interrupted")
