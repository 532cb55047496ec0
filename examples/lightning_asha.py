"""Plain Lightning. Four trials share one GPU, and ASHA stops those that fall behind.

It reads the `sales` table that `sweepfleet init` writes. On a machine without a GPU, set `gpu=0`.

    sweepfleet run lightning_asha.py --predict-to forecasts
"""

import lightning.pytorch as pl
import pyarrow as pa
import torch
from ray import tune
from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sweepfleet as sf


class Demand(pl.LightningModule):
    def __init__(self, lr, width):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, price):
        return self.layers(price)

    def training_step(self, batch):
        price, units = batch
        return nn.functional.l1_loss(self(price), units)

    def validation_step(self, batch):
        self.log("mae", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


def prepare(data):
    table = data.table()
    x, y = (torch.tensor(table[name].to_pylist(), dtype=torch.float32).unsqueeze(1) for name in ("price", "units"))
    split = len(table) * 4 // 5
    return TensorDataset(x[:split], y[:split]), TensorDataset(x[split:], y[split:])


def train(config, data):
    past, recent = data.prepared
    trainer = pl.Trainer(
        max_epochs=16,
        callbacks=[TuneReportCheckpointCallback("mae", filename="model.ckpt")],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches = DataLoader(past, batch_size=16, shuffle=True, drop_last=True)
    trainer.fit(Demand(**config), batches, DataLoader(recent, batch_size=256))


def predict(model, data):
    """Give the demand at each price that has been charged."""
    prices = data.table()["price"].to_pylist()
    network = Demand.load_from_checkpoint(model.path / "model.ckpt", map_location="cpu").eval()
    with torch.no_grad():
        units = network(torch.tensor(prices).unsqueeze(1))
    return pa.table({"price": prices, "units": units.flatten().numpy()})


fleet = sf.Fleet(
    "demand-asha",
    query="select price, units from sales where region = :region order by day",
    subsets="select distinct region from sales",
    prepare=prepare,
    train=train,
    space={"lr": tune.loguniform(1e-3, 0.3), "width": tune.choice([8, 32, 128])},
    metric="mae",
    trials=16,
    scheduler="asha",
    resources=sf.Resources(cpu=1, gpu=0.25, parallel_trials=4),
    predict=predict,
    predict_query="select distinct round(price)::double as price from sales where region = :region",
)
