"""Lightning's Trainer, with each of its strategies for data parallelism."""

import os

import pytest
from torch.distributed.fsdp import fully_shard

import fsdp_backend as fb
from harness import on_ranks
from wrappers import toy
from wrappers.launching import act_as_torchrun

pytestmark = toy.needs("lightning")


def fit(rank, strategy):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.toy = toy.Toy()

        def configure_model(self):
            if getattr(self, "device_mesh", None):
                for module in (*self.toy.blocks, self.toy):
                    fully_shard(module, mesh=self.device_mesh["data_parallel"])

        def configure_optimizers(self):
            return toy.sgd(self.parameters())

        def forward(self, inputs):
            return self.toy(inputs)

        def training_step(self, inputs):
            loss = toy.loss_of(self, inputs)
            self.log("loss", loss, sync_dist=True)
            return loss

    local_size = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        accelerator=rank.device.type,
        devices=local_size,
        num_nodes=rank.size // local_size,
        strategy=strategy,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )

    class Check(lightning.Callback):
        def on_train_end(self, trainer, module):  # after which the model leaves the device
            reports.append(fb.report())
            toy.assert_trained_as_one(rank, trainer.strategy.model)

    reports = []
    trainer.callbacks.append(Check())
    trainer.fit(Module(), iter([toy.batch(step, rank.index) for step in range(toy.STEPS)]))
    return reports[0]


@pytest.mark.both_devices
@on_ranks(2, backend=None, seconds=180)
def test_fsdp2(rank):
    from lightning.pytorch.strategies import ModelParallelStrategy

    act_as_torchrun(rank)
    report = fit(rank, ModelParallelStrategy(rank.size, 1, process_group_backend="fsdp"))
    toy.assert_paths(report, all_gather=rank.adapter_gathers, reduce_scatter="staged")


@pytest.mark.both_devices
@on_ranks(2, backend=None, seconds=180)
def test_ddp(rank):
    from lightning.pytorch.strategies import DDPStrategy

    act_as_torchrun(rank)
    report = fit(rank, DDPStrategy(process_group_backend="fsdp"))
    toy.assert_paths(report, all_reduce=rank.path_of("all_reduce"))


@pytest.mark.cuda_only
@on_ranks(2, backend=None, seconds=180)
def test_fsdp1(rank):
    from lightning.pytorch.strategies import FSDPStrategy

    act_as_torchrun(rank)
    report = fit(rank, FSDPStrategy(process_group_backend="fsdp", auto_wrap_policy={toy.Block}))
    toy.assert_paths(report, all_gather="staged", reduce_scatter="staged")
