"""Small checkpointed functions whose scores are perturbed on recomputation."""

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import fsdp_backend as fb
from harness import moe

SHAPE = (12, 6)


def saving(function, *arguments, **options):
    options = {"use_reentrant": False, "context_fn": fb.checkpoint_context} | options
    return checkpoint(function, *arguments, **options)


def plainly(function, *arguments, use_reentrant=False):
    return checkpoint(function, *arguments, use_reentrant=use_reentrant)


def inputs(rank):
    return (rank.own(SHAPE).to(rank.device) / 100).requires_grad_()


def gradient(rank, function):
    x = inputs(rank)
    torch.manual_seed(rank.index)
    loss = function(x).sum()
    with moe.perturbed():
        loss.backward()
    return x.grad


def weighted_by(decide):
    return lambda x: x.sin() * decide(moe.jitter(x.detach()))


def all_reduce(values):
    dist.all_reduce(values)
    return values


def top_two(scores):
    return scores.topk(2).indices.sum(dim=1, keepdim=True)
