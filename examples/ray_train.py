"""Each trial is a Ray Train run with two workers. It reads the `sales` table that `sweepfleet init` writes."""

import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import torch
from ray import tune
from ray.train.torch import TorchTrainer

import sweepfleet as sf


def prepare(data):
    table = data.table().sort_by("day")
    x, y = (torch.tensor(table[name].to_pylist(), dtype=torch.float32).unsqueeze(1) for name in ("price", "units"))
    split = len(table) * 4 // 5
    return (x[:split], y[:split]), (x[split:], y[split:])


def loop(config):
    """Runs in each Train worker. All of them map the same prepared value on the lane's node."""
    (x, y), (x_valid, y_valid) = config["data"].prepared
    context, device = ray.train.get_context(), ray.train.torch.get_device()
    own = slice(context.get_world_rank(), None, context.get_world_size())
    network = torch.nn.Linear(1, 1)
    model = ray.train.torch.prepare_model(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    for _ in range(2):
        for _ in range(50):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x[own].to(device)), y[own].to(device)).backward()
            optimizer.step()
        loss = torch.nn.functional.mse_loss(network(x_valid.to(device)), y_valid.to(device)).item()
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if context.get_world_rank() == 0:
                torch.save(network.state_dict(), Path(folder, "model.pt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report({"loss": loss, "workers": context.get_world_size()}, checkpoint=checkpoint)


def train(config, data):
    TorchTrainer(
        loop,
        train_loop_config={**config, "data": data},
        scaling_config=data.scaling_config(),
        torch_config=data.torch_config(),
        run_config=data.run_config(),
    ).fit()


fleet = sf.Fleet(
    "demand-train",
    query="select day, price, units from sales where region = :region",
    subsets="select distinct region from sales",
    prepare=prepare,
    train=train,
    space={"lr": tune.loguniform(1e-2, 1.0)},
    metric="loss",
    trials=8,
    # The amounts are per Train worker. With gpu=0.5, the two share one GPU.
    resources=sf.Resources(cpu=1, workers_per_trial=2),
)
