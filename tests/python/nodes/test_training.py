"""FSDP2 and HSDP on test hosts, against the same model in one process."""

from collections import Counter
from dataclasses import dataclass

import pytest

from harness import each, on_hosts
from harness.adapter import BF16, packs, stack
from harness.training import (
    MIXED,
    STEPS,
    UNITS,
    Recipe,
    assert_calls,
    assert_trained_alike,
    fsdp2_calls,
    mesh_of,
    train_unsharded,
    train_wrapped,
)

pytestmark = pytest.mark.host_only("the expected paths are the host's")

LAYOUTS = ("2x2", "3x2", "3+1", "4x1")


def train_and_compare(rank, recipe):
    ours = train_wrapped(rank, recipe)
    assert_trained_alike(recipe, ours, train_unsharded(rank, recipe))
    return ours.activity


@on_hosts(*LAYOUTS, "shuffled")
@each("precision", [pytest.param("fp32", marks=pytest.mark.slow), "bf16"])
def test_fsdp2(rank, precision):
    recipe = Recipe(**(MIXED if precision == "bf16" else {}))
    activity, path = train_and_compare(rank, recipe), rank.path_of("all_gather")
    assert_calls(rank, activity.calls, fsdp2_calls(recipe, path, path))
    reasons = {reason for _, reason in activity.fallbacks}
    assert bool(reasons) == (path == "stock"), reasons
    assert all(rank.why_stock in reason for reason in reasons), reasons


@on_hosts("2x2")
def test_the_adapter_packs_no_gradients(rank):
    assert not packs(rank, stack(rank, mp_policy=BF16))


@dataclass(frozen=True)
class Hybrid(Recipe):
    shards: int = 2

    def mesh(self, rank):
        return mesh_of(rank, replicate=rank.size // self.shards, shard=self.shards)


def check_hybrid(rank, shards):
    recipe, ranks = Hybrid(shards=shards), range(rank.size)
    row = rank.within(None, [r for r in ranks if r // shards == rank.index // shards])
    column = rank.within(None, [r for r in ranks if r % shards == rank.index % shards])
    scatter, reduce = row.via("staged").path_of("reduce_scatter"), column.via("staged")
    expected = Counter(fsdp2_calls(recipe, None if scatter == "staged" else scatter, scatter))
    expected["all_reduce", reduce.path_of("all_reduce")] = UNITS * STEPS
    assert_calls(rank, train_and_compare(rank, recipe).calls, expected)
    return {path for _, path in expected}


@on_hosts(*LAYOUTS)
def test_hsdp_with_shards_in_pairs(rank):
    check_hybrid(rank, 2)


@pytest.mark.slow
@on_hosts("4x2")
def test_hsdp_with_shards_on_two_nodes(rank):
    assert "network" in check_hybrid(rank, 4)
