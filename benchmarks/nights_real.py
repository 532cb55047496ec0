"""Real batches, night after night, with a sweep every night and under the policy."""

import tempfile
from collections import Counter
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import sweepfleet as sf
from sweepfleet.cache.store import Store
from sweepfleet.orchestrator.cluster.ray_session import connected
from sweepfleet.orchestrator.fleet.settings import load_settings
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords

NIGHTS, SHOPS, TRIALS = 7, 4, 12
FIRST_NIGHT = date(2026, 3, 1)
DAYS_BEFORE, ROWS_A_DAY = 28, 100
WAYS = {"every_night": "", "policy": 'retune="28d", retune_if_worse=0.25'}

FLEET = """
import tempfile
from pathlib import Path

import numpy as np
from ray import tune

import sweepfleet as sf

def prepare(data):
    table = data.table().sort_by("day")
    return np.stack([table["a"], table["b"]], axis=1), table["y"].to_numpy()

def train(config, data):
    x, y = data.prepared
    split = len(y) if data.final else len(y) * 4 // 5
    waves = x @ np.random.default_rng(0).normal(size=(2, 300)) / config["width"]
    features = np.hstack([np.sin(waves), np.cos(waves)])
    seen = features[:split]
    weights = np.linalg.solve(seen.T @ seen + config["penalty"] * np.eye(600), seen.T @ y[:split])
    scores = dict() if data.final else dict(mae=np.abs(features[split:] @ weights - y[split:]).mean())
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "weights.npy"), weights)
        tune.report(scores, checkpoint=tune.Checkpoint.from_directory(folder))

fleet = sf.Fleet(
    "{name}",
    query="select day, a, b, y from points where shop = :shop and day < :run_date",
    subsets="select distinct shop from points",
    prepare=prepare,
    train=train,
    space=dict(width=tune.loguniform(0.1, 10), penalty=tune.loguniform(1e-2, 1e3)),
    metric="mae",
    trials={trials},
    search="optuna",
    final_fit=True,
    {policy}
)
"""


def write_project(folder: Path) -> None:
    shop, day, _ = np.indices((SHOPS, DAYS_BEFORE + NIGHTS, ROWS_A_DAY)).reshape(3, -1)
    a, b, noise = np.random.default_rng(0).normal(size=(3, len(shop)))
    days = np.datetime64(FIRST_NIGHT) - DAYS_BEFORE + day
    table = pa.table({"shop": shop, "day": days, "a": a, "b": b, "y": np.sin(a + shop) * b + 0.3 * noise})
    (folder / "data").mkdir()
    pq.write_table(table, folder / "data" / "points.parquet")
    (folder / "sweepfleet.toml").write_text('[cluster]\nnode_dir = ".node"\n[limits]\nsweeps = 1\n')
    for name, policy in WAYS.items():
        (folder / f"{name}.py").write_text(FLEET.format(name=name, trials=TRIALS, policy=policy))


def run_night(folder: Path, name: str, run_date: date) -> tuple[int, float, float]:
    """Give the batch's trials, the seconds for which it held lanes, and those that they spent on tasks."""
    result = sf.run(folder / f"{name}.py", params={"run_date": str(run_date)})
    state = FleetRecords(Store(str(folder / ".sweepfleet")), name).batch(result.batch)
    assert state is not None
    held = sum(lane.closed - lane.placed for lane in state.lanes if lane.closed and lane.placed)
    busy = sum(span.ended - span.started for lane in state.lanes for span in lane.spans if span.ended)
    work = ", ".join(f"{count} {kind}" for kind, count in Counter(each.work for each in state.subsets).items())
    print(f"{run_date} {name:12} {work:18} lane held {held:5.1f} s, on tasks {busy:5.1f} s", flush=True)
    return sum(each.trials for each in state.subsets), held, busy


def compare() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        write_project(folder := Path(temporary))
        # All batches share one Ray, whose start is no lane time. Each still starts its own lane.
        with connected(load_settings(folder).cluster):
            dates = [FIRST_NIGHT + timedelta(night) for night in range(NIGHTS)]
            costs = np.array([[run_night(folder, name, run_date) for name in WAYS] for run_date in dates])
    print(f"\n{SHOPS} subsets, {TRIALS} trials a sweep, and a final fit both ways")
    print(f"{'':44}{'every night':>12}{'policy':>8}{'ratio':>8}")
    for title, nights in ((f"all {NIGHTS} nights", costs), ("after the first", costs[1:])):
        for what, (theirs, ours) in zip(
            ("trials", "seconds of lanes", "seconds on tasks"), nights.sum(0).T, strict=True
        ):
            print(f"{f'{what}, {title}':44}{theirs:12.0f}{ours:8.0f}{theirs / ours:8.1f}")
