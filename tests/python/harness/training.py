"""Trains a model in a wrapper on ours and on the stock backend, and unwrapped in one process."""

import contextlib
import itertools
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import fsdp_backend as fb
from harness.models import BLOCKS, ODD_WIDTHS, Net, batch, loss_of
from harness.rank import Activity

STEPS = 3
UNITS = BLOCKS + 1  # what FSDP shards separately: each block, and the rest
MIXED = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}


@dataclass(frozen=True)
class Recipe:
    """How to train, by default with FSDP2. A subclass changes the model or its wrapping."""

    widths: tuple = ODD_WIDTHS
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    reshard_after_forward: bool | int | None = None
    microbatches: int = 1
    no_sync: bool = False  # all microbatches but the last skip the reduction
    divide_factor: float | None = None  # makes FSDP reduce with PREMUL_SUM
    max_norm: float | None = None
    cpu_offload: bool = False
    allocate_from_group: bool = False

    def new_model(self, device, seed=0):
        torch.manual_seed(seed)
        return Net(self.widths).to(device)

    def mesh(self, rank):
        # DTensor caches by mesh, and takes meshes that differ only in their groups for equal.
        name = f"{dist.get_backend(rank.group)}{rank.process_group.group_name}"
        return DeviceMesh.from_group(rank.process_group, rank.device.type, mesh_dim_names=(name,))

    def data_parallel_place(self, rank):
        """Whose batches this rank takes, and among how many."""
        return rank.index, rank.size

    def wrapped_model(self, rank, seed=0):
        return self.shard(self.new_model(rank.device, seed), self.mesh(rank))

    def shard(self, model, mesh, **arguments):
        arguments["mp_policy"] = MixedPrecisionPolicy(self.param_dtype, self.reduce_dtype)
        if self.cpu_offload:
            arguments["offload_policy"] = CPUOffloadPolicy()
        for module in (*model.blocks.values(), model):
            reshard = self.reshard_after_forward
            fully_shard(module, mesh=mesh, reshard_after_forward=reshard, **arguments)
            if self.allocate_from_group:
                module.set_allocate_memory_from_process_group_for_comm(True)
            if self.divide_factor:
                module.set_gradient_divide_factor(self.divide_factor)
        return model

    def optimizer(self, model):
        # Unlike Adam, it shows a gradient that is wrong by a factor.
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)

    def syncing(self, model, sync):
        model.set_requires_gradient_sync(sync)
        return contextlib.nullcontext()

    def backward(self, loss, optimizer, step, place):
        loss.backward()

    def update(self, model, optimizer):
        if self.max_norm:
            assert nn.utils.clip_grad_norm_(model.parameters(), self.max_norm) > self.max_norm
        optimizer.step()

    def train(self, rank, model, steps=range(STEPS), optimizer=None):
        """Returns this rank's losses."""
        optimizer, losses = optimizer or self.optimizer(model), []
        place, _ = self.data_parallel_place(rank)
        for step in steps:
            for part in range(self.microbatches):
                tokens, targets = batch(rank.device, step, part, place)
                syncing = (
                    self.syncing(model, part == self.microbatches - 1) if self.no_sync else None
                )
                with syncing or contextlib.nullcontext():
                    losses.append(loss_of(model(tokens), targets))
                    self.backward(losses[-1] / self.microbatches, optimizer, step, place)
            self.update(model, optimizer)
            optimizer.zero_grad()
        return [loss.item() for loss in losses]

    def weights(self, model):
        """Collective. The whole parameters, by their names in the unwrapped model."""
        return {
            name.replace("_orig_mod.", ""): _whole(parameter.detach()).to("cpu", copy=True)
            for name, parameter in model.named_parameters()
        }


@dataclass
class Result:
    losses: list
    weights: dict
    activity: Activity = field(default_factory=Activity)


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train_unsharded(rank, recipe):
    """With no communication, on every rank's batches in turn, in the recipe's precision."""
    model, losses = recipe.new_model(rank.device), []
    optimizer, (own, places) = Recipe.optimizer(recipe, model), recipe.data_parallel_place(rank)
    divisor = (recipe.divide_factor or places) * recipe.microbatches
    for step in range(STEPS):
        for part, place in itertools.product(range(recipe.microbatches), range(places)):
            tokens, targets = batch(rank.device, step, part, place)
            cast = {
                name: p.to(recipe.param_dtype or p.dtype) for name, p in model.named_parameters()
            }
            loss = loss_of(torch.func.functional_call(model, cast, (tokens,)), targets)
            recipe.backward(loss / divisor, optimizer, step, place)
            losses += [loss.item()] if place == own else []
        recipe.update(model, optimizer)
        optimizer.zero_grad()
    return Result(losses, Recipe.weights(recipe, model))


@contextlib.contextmanager
def record_all_groups():
    """Like `Rank.record`, for every "fsdp" group, also those that a wrapper makes by itself."""

    def add(sign):
        for group in dist.distributed_c10d._world.pg_map:
            if dist.get_backend(group) == "fsdp":
                activity.add(fb.report(group), sign)

    activity = Activity()
    add(-1)
    yield activity
    add(+1)
    activity.calls, activity.fallbacks = +activity.calls, +activity.fallbacks


def train_wrapped(rank, recipe):
    model = recipe.wrapped_model(rank)
    with record_all_groups() as activity:
        losses = recipe.train(rank, model)
    return Result(losses, recipe.weights(model), activity)


def assert_trained_alike(recipe, ours, theirs):
    """Compares what training changed in each parameter, which is far less than the parameter."""
    tolerance = 0.03 if recipe.param_dtype else 1e-4
    if ours.losses:
        torch.testing.assert_close(ours.losses, theirs.losses, rtol=tolerance / 10, atol=0)
    start = Recipe.weights(recipe, recipe.new_model("cpu"))
    changes = {name: theirs.weights[name] - start[name] for name in ours.weights}
    usual = torch.cat([change.flatten() for change in changes.values()]).abs().mean()
    assert usual > 0
    for name, change in changes.items():
        error = (ours.weights[name] - theirs.weights[name]).norm()
        # A small parameter's change may cancel by chance. One that is not trained must not move.
        size = max(change.norm(), usual * change.numel() ** 0.5) if change.any() else 0
        assert error <= tolerance * size, f"{name} is off by {error}, and moved by {change.norm()}"


@contextlib.contextmanager
def default_backend(rank, name):
    """For ranks that have none yet. Groups that a wrapper makes then get this backend too."""
    rank.process.init(("nccl" if rank.on_cuda else "gloo") if name == "stock" else name)
    yield
    dist.barrier()
    rank.process.destroy()


def mesh_of(rank, **sizes):
    """A new mesh on the default backend, whose name is in those of its dimensions."""
    names = tuple(f"{name}_{dist.get_backend()}" for name in sizes)
    return init_device_mesh(rank.device.type, tuple(sizes.values()), mesh_dim_names=names)


def check_training(rank, recipe, on_stock=None):
    """Ours must match the stock backend and one process, with no fallback. Returns our calls.

    `on_stock` is a recipe with the same result, where the stock backend cannot run `recipe`.
    """
    if dist.is_initialized():
        stock = train_wrapped(rank.within(rank.stock_group), on_stock or recipe)
        ours = train_wrapped(rank, recipe)
    else:
        with default_backend(rank, "stock"):
            stock = train_wrapped(rank, on_stock or recipe)
        with default_backend(rank, "fsdp"):
            ours = train_wrapped(rank, recipe)
    assert not stock.activity.calls, f"the stock run used our backend: {stock.activity.calls}"
    assert not ours.activity.fallbacks, ours.activity.fallbacks
    assert_trained_alike(recipe, ours, stock)
    assert_trained_alike(recipe, ours, train_unsharded(rank, recipe))
    return ours.activity.calls


def fsdp2_calls(recipe, gather=None, scatter="staged", units=UNITS, reducing_units=None):
    """The calls of FSDP2's training, by (op, path). By default only the root stays unsharded.

    For `assert_calls`, the path None is that of the adapter's gathers on the rank's device.
    """
    again = {None: units - 1, False: 0}.get(recipe.reshard_after_forward, units)
    reductions = STEPS * (1 if recipe.no_sync else recipe.microbatches)
    return {
        ("all_gather", gather): STEPS * recipe.microbatches * (units + again),
        ("reduce_scatter", scatter): reductions * (reducing_units or units),
    }


def assert_calls(rank, calls, expected, all_reduces=0):
    expected = {(op, path or rank.adapter_gathers): n for (op, path), n in expected.items()}
    if all_reduces:
        expected = expected | {("all_reduce", rank.path_of("all_reduce")): all_reduces}
    assert calls == expected, f"expected calls {expected}, reported {dict(calls)}"
