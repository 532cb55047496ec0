"""Each trial is a Lightning model under Ray Train. It reads the `sales` table that `sweepfleet init` writes."""

import lightning.pytorch as pl
import torch
from ray import tune
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback, prepare_trainer
from ray.train.torch import TorchTrainer
from torch.utils.data import DataLoader, TensorDataset

import sweepfleet as sf


class Demand(pl.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.line = lr, torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.line(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def prepare(data):
    table = data.table().sort_by("day")
    x, y = (torch.tensor(table[name].to_pylist(), dtype=torch.float32).unsqueeze(1) for name in ("price", "units"))
    split = len(table) * 4 // 5
    return (x[:split], y[:split]), (x[split:], y[split:])


def loop(config):
    loaders = [DataLoader(TensorDataset(*part), batch_size=8) for part in config["data"].prepared]
    trainer = pl.Trainer(
        max_epochs=2,
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[RayTrainReportCallback()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    prepare_trainer(trainer).fit(Demand(config["lr"]), *loaders)


def train(config, data):
    TorchTrainer(
        loop,
        train_loop_config={**config, "data": data},
        scaling_config=data.scaling_config(),
        torch_config=data.torch_config(),
        run_config=data.run_config(),
    ).fit()


fleet = sf.Fleet(
    "demand-lightning",
    query="select day, price, units from sales where region = :region",
    subsets="select distinct region from sales",
    prepare=prepare,
    train=train,
    space={"lr": tune.loguniform(1e-2, 1.0)},
    metric="loss",
    trials=8,
    resources=sf.Resources(cpu=1, workers_per_trial=1),
)
