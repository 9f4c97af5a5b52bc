"""examples/zero1.py."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from harness import on_ranks
from harness.data import assert_all_same
from wrappers import toy
from wrappers.launching import launch

EXAMPLE = Path(__file__).parents[3] / "examples" / "zero1.py"
# A scalar, a frozen one, fewer rows than ranks, and one above the cap that one rank does not use.
SHAPES = [(), (9, 4), (1, 5), (7, 11), (40, 10), (6,)]
FROZEN, UNUSED = 1, 4


@on_ranks(1, 2, 3)
@pytest.mark.parametrize(
    ("cap", "buckets"), [(2**20, 1), pytest.param(200, 3, marks=pytest.mark.both_devices), (0, 5)]
)
def test_gives_the_bits_of_unsharded_mixed_precision(rank, cap, buckets):
    starts = [rank.common(shape, torch.bfloat16, shape).to(rank.device) for shape in SHAPES]
    parameters = [torch.nn.Parameter(start.clone(), i != FROZEN) for i, start in enumerate(starts)]
    masters = [start.float() for start in starts]

    def descend(tensors):  # by a power of two, so that a fused multiply-add changes no bit
        return torch.optim.SGD(tensors, lr=0.125, momentum=0.5)

    zero = runpy.run_path(str(EXAMPLE))["Zero1"](parameters, descend, cap)
    reference = descend(masters)
    for step in range(toy.STEPS):
        for index in set(range(len(SHAPES))) - {FROZEN}:
            gradients = rank.everyones(SHAPES[index], torch.bfloat16, (step, index))
            if index == UNUSED:
                gradients[0].zero_()
            if (index, rank.index) != (UNUSED, 0):
                parameters[index].grad = gradients[rank.index].to(rank.device)
            total = sum(gradient.float() for gradient in gradients)
            masters[index].grad = (total * (0.25 / rank.size)).to(rank.device)
        with rank.expect(reduce_scatter=buckets, all_gather=buckets):
            zero.step(scale=0.25)
        reference.step()
        assert_all_same(parameters, [master.bfloat16() for master in masters])


def test_learns_under_torchrun(pytestconfig):
    run = launch("torch.distributed.run", EXAMPLE, device=pytestconfig.getoption("--device"))
    assert run.returncode == 0, run.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run.stdout)]
    assert len(losses) == 20
    assert losses[-1] < losses[0] / 2
    for op in ("reduce_scatter", "all_gather"):
        assert f"'{op}': {{'staged': {{'calls': 40," in run.stdout
