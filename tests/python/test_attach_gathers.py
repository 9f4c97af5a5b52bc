"""The FSDP2 adapter's all-gathers, under each way in which a program can drive them."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

import fsdp_backend as fb
from harness import each, on_ranks
from harness.adapter import (
    BF16,
    STEPS,
    assert_all_direct,
    batch,
    check_against_unattached,
    descend,
    stack,
    step,
    train,
)


def prefetching_two_ahead(rank):
    model = stack(rank, mp_policy=BF16)
    layers = list(model)
    for index, layer in enumerate(layers):
        layer.set_modules_to_forward_prefetch(layers[index + 1 : index + 3])
        layer.set_modules_to_backward_prefetch(layers[max(index - 2, 0) : index][::-1])
    return train(rank, model)


def asynchronous_throughout(rank):
    model = stack(rank, mp_policy=BF16)
    model._set_unshard_async_op(True)
    return train(rank, model)


def unsharding_before_the_first_forward(rank):
    model = stack(rank)
    for seed in range(STEPS):
        handles = [layer.unshard(async_op=True) for layer in model[:3]]
        handles[1].wait()
        step(rank, model, seed)
    return model


def unused_prefetches(rank):
    """Backward prefetches the frozen first layer, which it never reaches."""
    model = stack(rank)
    model[0].requires_grad_(False)
    return train(rank, model)


def an_exception_in_forward(rank):
    def fail(*_):
        raise KeyError("on purpose")

    model = train(rank, stack(rank))
    model[2].set_modules_to_forward_prefetch([model[3]])
    with model[2].register_forward_pre_hook(fail), pytest.raises(KeyError), torch.no_grad():
        model(batch(rank, model))
    return train(rank, model)


def evaluating_between_steps(rank):
    """The larger model's buffers are made in inference mode, and then serve the smaller."""
    model, larger = stack(rank), stack(rank, (7, 300, 300, 300))
    step(rank, model)
    with torch.no_grad():
        model(batch(rank, model))
    with torch.inference_mode():
        larger(batch(rank, larger))
    return train(rank, model)


def two_models_by_turns(rank):
    small, large = stack(rank, (7, 9, 7)), stack(rank)
    for seed in range(STEPS):
        large(small(batch(rank, small, seed))).square().mean().backward()
        descend(small)
        descend(large)
    return torch.nn.Sequential(small, large)


def offloading_to_the_cpu(rank):
    policy = CPUOffloadPolicy(pin_memory=rank.on_cuda)
    return train(rank, stack(rank, mp_policy=BF16, offload_policy=policy))


def computing_in_a_wider_dtype(rank):
    return train(rank, stack(rank, mp_policy=MixedPrecisionPolicy(torch.float64)))


PROGRAMS = [
    prefetching_two_ahead,
    asynchronous_throughout,
    unsharding_before_the_first_forward,
    unused_prefetches,
    an_exception_in_forward,
    evaluating_between_steps,
    two_models_by_turns,
    offloading_to_the_cpu,
    computing_in_a_wider_dtype,
]


@pytest.mark.both_devices
@on_ranks(2)
@each("program", PROGRAMS)
def test_gathers_are_direct_and_right(rank, program):
    assert_all_direct(check_against_unattached(rank, program))


@pytest.mark.both_devices
@on_ranks(4, fresh=True)
def test_resharding_to_fewer_ranks(rank):
    mesh = init_device_mesh(rank.device.type, (rank.size,))

    def program(rank, asynchronous):
        # FSDP2 makes the smaller groups from the mesh, so they always have the default options.
        own = mesh if rank.group is None else None
        arguments = {"mesh": own, "reshard_after_forward": 2} if own else {}
        models.append(stack(rank, (8, 32, 64, 32, 4), mp_policy=BF16, **arguments))
        models[-1]._set_unshard_async_op(asynchronous)
        return train(rank, models[-1])

    for asynchronous in (False, True):
        models = []
        check_against_unattached(rank, lambda rank, a=asynchronous: program(rank, a))
        meshes = models[0][1]._get_fsdp_state()._fsdp_param_group.post_forward_mesh_info
        report = fb.report(meshes.shard_process_group)
        assert list(report["paths"]["all_gather"]) == ["direct"] and not report["fallbacks"]

    if not rank.on_cuda and torch.__version__ < "2.16":  # later releases drop such a gather
        model = models[0]
        model(batch(rank, model))
        handle = model[1].unshard(async_op=True)
        model[1].reshard()
        with pytest.raises(RuntimeError, match="resharded between its unshard and the wait"):
            handle.wait()


@pytest.mark.host_only("a GPU gathers into flat buffers")
@on_ranks(2)
def test_no_parameter_stays_in_the_pool_after_a_step(rank):
    model = unused_prefetches(rank)
    outputs = [
        parameter.all_gather_outputs[0]
        for layer in model
        for parameter in layer._get_fsdp_state()._fsdp_param_group.fsdp_params
    ]
    assert [output.untyped_storage().nbytes() for output in outputs] == [0] * 2 * len(model)


@pytest.mark.both_devices
@on_ranks(2, fresh=True)
def test_destroying_the_group_and_starting_again(rank):
    kept = []
    for _ in range(2):
        activity = check_against_unattached(rank, two_models_by_turns)
        kept.append(train(rank, stack(rank)))  # with the buffers of a group that is gone
        assert_all_direct(activity)
        rank.process.destroy()
        rank.process.init()
