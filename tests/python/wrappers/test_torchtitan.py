"""torchtitan's Trainer, which chooses NCCL itself: as it is, and then as under our launcher."""

import dataclasses
import importlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

import fsdp_backend as fb
from fsdp_backend._substitution import substitute
from harness import on_ranks
from harness.data import values
from wrappers import toy
from wrappers.launching import act_as_torchrun

pytestmark = toy.needs("torchtitan")
VOCABULARY, LENGTH, LAYERS = 64, 16, 4


def use_the_host():
    """torchtitan has no CPU mode, but asks its device for little beyond memory statistics."""
    host = mock.Mock()
    host.get_device_properties().total_memory = 1
    host.get_device_name.return_value = "CPU"
    host.memory_stats.return_value = {}
    host.current_device.return_value = 0
    importlib.import_module("torchao")  # which must not see the patch
    with mock.patch.multiple(
        torch._utils, _get_available_device_type=lambda: "cpu", _get_device_module=lambda _: host
    ):
        importlib.import_module("torchtitan.tools.utils")


def register_tiny_llama():
    from torchtitan.models import llama3
    from torchtitan.protocols.train_spec import register_train_spec

    def batches(dp_rank, **_):
        for step in range(toy.STEPS):
            tokens = values((2, LENGTH + 1), torch.int64, (step, dp_rank)) % VOCABULARY
            yield {"input": tokens[:, :-1]}, tokens[:, 1:]

    sizes = {"dim": 32, "n_layers": LAYERS, "n_heads": 2, "vocab_size": VOCABULARY}
    spec = dataclasses.replace(
        llama3.get_train_spec(),
        model_args={"tiny": llama3.TransformerModelArgs(multiple_of=8, **sizes)},
        build_dataloader_fn=batches,
        build_tokenizer_fn=None,
        state_dict_adapter=None,
    )
    register_train_spec("tiny", spec)


def train(rank, on_gloo=False):
    """With its default precision: bf16 parameters, and gradients reduced in fp32."""
    from torchtitan.config import JobConfig
    from torchtitan.train import Trainer

    config = JobConfig()
    config.job.dump_folder = str(rank.process.folder / "titan")
    config.model.name = config.model.flavor = "tiny"
    config.training.steps, config.training.seq_len = toy.STEPS, LENGTH
    config.training.local_batch_size = 2
    config.lr_scheduler.warmup_steps = 1
    config.debug.seed = 0
    act_as_torchrun(rank)
    trainer = Trainer(config)
    for module in trainer.model_parts[0].modules():
        if on_gloo and isinstance(module, FSDPModule):  # Gloo has no PREMUL_SUM
            module.set_force_sum_reduction_for_comms(True)
    trainer.train()
    trainer.close()
    return [parameter.detach().to_local() for parameter in trainer.model_parts[0].parameters()]


@on_ranks(2, backend=None, seconds=180)
def test_trains_as_on_the_stock_backend_with_half_the_bytes(rank):
    if not rank.on_cuda:
        use_the_host()
    register_tiny_llama()
    expected = train(rank, on_gloo=not rank.on_cuda)
    dist.destroy_process_group()

    substitute()
    shards = train(rank)
    torch.testing.assert_close(shards, expected)

    (report,) = (
        report
        for group in dist.distributed_c10d._world.pg_map
        if dist.get_backend(group) != "fake"
        and "reduce_scatter" in (report := fb.report(group))["paths"]
    )
    toy.assert_paths(report, all_gather="direct", reduce_scatter="staged")
    in_bf16 = toy.STEPS * sum(shard.numel() for shard in shards) * 2
    # In later releases of torch, autograd makes the norms' gradients in fp32.
    norms = toy.STEPS * sum(shard.numel() for shard in shards if shard.dim() == 1) * 2
    assert report["paths"]["reduce_scatter"]["staged"]["bytes"] - in_bf16 in (0, norms), report
