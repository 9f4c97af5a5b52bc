"""`fb.Options`, its environment variables, and what each option does."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fsdp_backend as fb
from harness import each, on_ranks
from harness.calls import COLLECTIVES, SHARDED, Entry, ReduceScatter, check_group_works
from harness.errors import refused

KIB, MIB, GIB = 2**10, 2**20, 2**30
# What a refusal under `strict` or a forced path raises is not part of the contract.
REFUSAL = (ValueError, RuntimeError)


def variables(**options):
    names = {f"FSDP_BACKEND_{name.upper()}": str(value) for name, value in options.items()}
    return mock.patch.dict(os.environ, names)


def staging_of(rank):
    ReduceScatter(rank, Entry((100,))).check()
    return rank.memory()["staging_bytes"]


@on_ranks(1)
def test_sizes_in_every_spelling(rank):
    spellings = {
        3 * MIB: (3 * MIB, "3145728", "3MiB", "3m", "3M", "3 MB", "3072k", "3072 KiB"),
        5 * GIB: (5 * GIB, "5GiB", "5g", "5 GB"),
    }
    for size, texts in spellings.items():
        for text in texts:
            options = fb.Options(staging_size=text, pool_limit=text)
            assert (options.staging_size, options.pool_limit) == (size, size)
            with variables(pool_limit=text):
                assert fb.Options().pool_limit == size


@on_ranks(1)
def test_switches_in_every_spelling(rank):
    for state, texts in ((True, "1 true on yes"), (False, "0 false off no")):
        assert fb.Options(strict=state).strict is state
        for text in texts.split():
            with variables(strict=text):
                assert fb.Options().strict is state


@on_ranks(1)
def test_a_wrong_value_names_its_option_or_variable(rank):
    wrong = {
        "staging_size": ["lots", "", "-1", "64 parsecs", 64 * KIB - 1, 0, "99999999999999999999G"],
        "pool_limit": ["4GiB!", -1],
        "sm_limit": [0, 129, "many"],
        "strict": ["perhaps"],
        "path": ["fastest"],
    }
    for name, values in wrong.items():
        for value in values:
            with pytest.raises(ValueError, match=name):
                fb.Options(**{name: value})
            if value != "":  # an empty variable counts as unset
                variable = f"FSDP_BACKEND_{name.upper()}"
                with variables(**{name: value}), pytest.raises(ValueError, match=variable):
                    fb.Options()
    with pytest.raises((TypeError, ValueError), match="stagging_size"):
        fb.Options(stagging_size=MIB)
    assert [fb.Options(sm_limit=limit).sm_limit for limit in (1, 128)] == [1, 128]


@on_ranks(2, fresh=True)
def test_defaults(rank):
    assert rank.memory()["staging_bytes"] == 0  # until the first use
    assert staging_of(rank) == (64 * MIB if rank.on_cuda else 2 * MIB)
    assert rank.memory()["pool_limit_bytes"] == 4 * GIB
    options = fb.Options()
    assert (options.sm_limit, options.strict, options.path) == (16, False, "auto")


@on_ranks(2)
def test_a_field_comes_before_its_variable(rank):
    with variables(staging_size="4m"):
        assert staging_of(rank.in_new_group()) == 4 * MIB
        assert staging_of(rank.in_new_group(strict=True)) == 4 * MIB
        assert staging_of(rank.in_new_group(staging_size="8m")) == 8 * MIB


@on_ranks(2, backend=None)
def test_options_of_the_default_group(rank):
    rank.process.init(pg_options=fb.Options(staging_size="6MiB"))
    assert staging_of(rank) == 6 * MIB


@on_ranks(3)
def test_a_staging_size_that_is_no_round_number(rank):
    member = rank.in_new_group(staging_size=70_001)
    for collective in COLLECTIVES:
        collective(member, Entry((100_003,))).check()


@on_ranks(2, fresh=True)
def test_ranks_must_agree_on_their_options(rank):
    with pytest.raises(ValueError, match="staging_size"):
        rank.in_new_group(staging_size=(rank.index + 1) * MIB)
    check_group_works(rank)


@pytest.mark.cuda_only
@on_ranks(2)
@each("limit", [1, 3, 128])
def test_results_do_not_depend_on_the_sm_limit(rank, limit):
    member = rank.in_new_group(sm_limit=limit)
    for collective in SHARDED:
        collective(member, Entry((1_000_003,), torch.bfloat16, torch.float32)).check()


@pytest.mark.cuda_only
@on_ranks(2)
def test_nccl_options_are_accepted(rank):
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    group = dist.new_group(pg_options=options)
    check_group_works(rank.within(group))
    dist.destroy_process_group(group)


@on_ranks(2, paths=["direct"])
@each("forced", ["staged", "stock"])
def test_a_forced_path_is_taken_by_symmetric_tensors_too(rank, forced):
    with variables(path=forced):
        member = rank.in_new_group()
    for collective in SHARDED:
        collective(member, Entry((100,), torch.int32)).check(forced)


@on_ranks(2, paths=["direct"])
def test_forcing_direct_refuses_ordinary_tensors(rank):
    member = rank.in_new_group(path="direct")
    for collective in SHARDED:
        call = collective(member.via("staged"), Entry((100,)))
        with refused(member, REFUSAL, "direct", untouched=call.outputs):
            call.complete()
    check_group_works(member)


@on_ranks(2)
def test_strict_refuses_a_fallback_but_not_a_delegated_call(rank):
    member = rank.in_new_group(strict=True)
    tensor, part = rank.place(rank.own((4,))), rank.place(rank.own((2,)))
    with refused(member, REFUSAL, "strict", "PRODUCT", untouched=[part]):
        dist.reduce_scatter_tensor(part, tensor, dist.ReduceOp.PRODUCT, member.group)
    with member.expect(broadcast=1):
        dist.broadcast(tensor, 0, member.group)
    check_group_works(member)


@on_ranks(2)
def test_strict_refuses_to_register_an_ordinary_tensor(rank):
    member = rank.in_new_group(strict=True)
    with refused(member, REFUSAL, "strict"):
        fb.register(rank.empty((4,)), group=member.group)
    check_group_works(member)


@on_ranks(2, paths=["direct"], env={"FSDP_BACKEND_POOL_LIMIT": "8MiB", "FSDP_BACKEND_STRICT": "on"})
def test_strict_refuses_to_go_past_the_pool_limit(rank):
    with refused(rank, REFUSAL, "limit"):
        rank.empty((9 * MIB,), torch.uint8)
    check_group_works(rank)
