"""Kills batches of small refits, `gc` and rollbacks while they race, and checks that nothing is lost or doubled.

    python -m tests.support.chaos_blocks FOLDER STORE TARGET KILLS SEED

Each command is a process of its own, and dies by SIGKILL inside one part of its work. Lanes are threads, as in
no_cluster.py, so that a kill costs a fraction of a second. This process only forks, and so starts no thread.
"""

import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from functools import wraps
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import tests.support.isolation  # noqa: F401
from sweepfleet.cache.store import Store
from sweepfleet.cache.store.log import Log
from sweepfleet.cli import main
from sweepfleet.orchestrator.batch.loop import lane_steps, waiting
from sweepfleet.orchestrator.forecasts.parquet.target import ParquetTarget
from sweepfleet.orchestrator.journal import garbage, journal
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.stored_models import fetch_model
from tests.support import no_cluster
from tests.support.forecasts import read_forecasts

SUBSETS, HORIZON, NIGHTS_IN_A_STORE = 12, 3, 12
FLEET_FILE = f"""
import tempfile
from pathlib import Path

import pyarrow as pa
from ray import tune
import sweepfleet as sf

def train(config, data):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model").write_text(f"{{data.subset['store']}} {{data.table()['units'][0]}}")
        tune.report({{"loss": config["x"]}}, checkpoint=tune.Checkpoint.from_directory(folder))

def predict(model, data):
    return pa.table({{"ahead": range({HORIZON}), "model": [(model.path / "model").read_text()] * {HORIZON}}})

fleet = sf.Fleet(
    "demand",
    query="select units from sales where store = :store",
    subsets=[{{"store": number}} for number in range({SUBSETS})],
    train=train,
    predict=predict,
    space={{"x": tune.uniform(0, 1)}},
    metric="loss",
    search="random",
    trials=1,
    retune="never",
    keep=2,
)
"""
PLACES = {
    "block": (no_cluster._Lane, "run"),
    "commit": (Log, "append"),
    "fold": (Log, "fold"),
    "target write": (ParquetTarget, "replace"),
    "gc": (garbage, "remove"),
}
_FORK = multiprocessing.get_context("fork")


def survive(store, target, kills, seed):
    """In an empty current folder. Gives the kills by place."""
    draw, seen, turn = random.Random(seed), Counter(), 0
    Path("data").mkdir()
    Path("fleet.py").write_text(FLEET_FILE)
    while seen.total() < kills:
        # A new store now and then keeps the checks short.
        era, night = divmod(turn, NIGHTS_IN_A_STORE)
        os.environ["SWEEPFLEET_STORE"], to = f"{store}/{era}", f"{target}-{era}"
        run = ["run", "fleet.py", "--json", "--predict-to", to, "--param", f"run_date=2026-01-{night // 2 + 1:02}"]
        _apart(_sell, turn := turn + 1)
        if night % 4 == 0:
            assert _race([(run, None)], draw) == [0], Path("0.err").read_text()
        else:
            places = [draw.choice(["block", "commit", "fold", "fold", "target write"]) for _ in range(2)]
            rollback = ["rollback", "demand", "--subset", f"store={draw.randrange(SUBSETS)}"]
            others = [(["gc", "--older-than", "0s"], "gc"), (rollback, draw.choice([None, "commit"]))]
            commands = [*((run, place) for place in places), *others]
            for at, ((_, place), ending) in enumerate(zip(commands, _race(commands, draw), strict=True)):
                seen[place] += ending == -signal.SIGKILL
                is_refused = at == 3 and ending == 2
                assert ending in (0, -signal.SIGKILL) or is_refused, Path(f"{at}.err").read_text()
        _apart(_check, to, turn if night % 4 == 0 else None, night == 0)
    return +seen


def _race(commands, draw):
    for old in Path().glob("*.out"):
        old.unlink()
    racers = [_FORK.Process(target=_command, args=(at, *each, draw.random())) for at, each in enumerate(commands)]
    for racer in racers:
        racer.start()
    # The others take a killed process for dead once it has been waited for.
    while any([racer.is_alive() for racer in racers]):  # noqa: C419
        time.sleep(0.01)
    return [racer.exitcode for racer in racers]


def _command(at, arguments, place, seed):
    draw = random.Random(seed)
    for descriptor, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{at}.{suffix}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    waiting.MAX_BLOCK_SUBSETS, lane_steps.LEAST_BLOCK_SECONDS, journal._LEAST_TO_FOLD = 4, 0, 1
    is_remote = os.environ["SWEEPFLEET_STORE"].startswith("s3:")
    if place:
        _die_inside(*PLACES[place], lambda: draw.expovariate(1 / (0.02 if is_remote else 0.001)), draw)
    time.sleep(draw.random() * (0.1 if arguments[0] == "run" else 1))
    with no_cluster.no_cluster():
        status = main(arguments)
    sys.stdout.flush()
    os._exit(status)


def _die_inside(owner, name, delay, draw):
    real = getattr(owner, name)

    @wraps(real)
    def doomed(*given, **named):
        killer = threading.Timer(delay(), os.kill, (os.getpid(), signal.SIGKILL))
        if name in ("fold", "remove") or draw.random() < 0.6:
            killer.start()
        try:
            return real(*given, **named)
        finally:
            killer.cancel()

    setattr(owner, name, doomed)


def _apart(function, *arguments):
    (process := _FORK.Process(target=function, args=arguments)).start()
    process.join()
    assert process.exitcode == 0, f"{function.__name__} failed."


def _sell(units):
    pq.write_table(pa.table({"store": range(SUBSETS), "units": [units] * SUBSETS}), "data/sales.parquet")


def _check(target, tonight, is_new):
    """`tonight` is given after a batch that ran alone, and must have trained and predicted every subset."""
    records, before = FleetRecords(Store(os.environ["SWEEPFLEET_STORE"]), "demand"), {"histories": {}, "issued": []}
    before = before if is_new else json.loads(Path("seen.json").read_text())
    histories = {each[0].subset["store"]: each for each in records.histories(records.outcomes()).values()}
    told = {str(store): [entry.model_dump_json() for entry in history] for store, history in histories.items()}
    for store, entries in before["histories"].items():
        assert told[store][: len(entries)] == entries, "What was committed is lost."
    models = {store: {entry.winner.id for entry in history} for store, history in histories.items()}
    for store, history in histories.items():
        assert [entry.sequence for entry in history] == list(range(1, len(history) + 1))
        rows = list(dict.fromkeys((entry.winner.id, entry.winner.parts["rows"]) for entry in history))
        assert len({digest for _, digest in rows}) == len(rows), "One night's rows gave two models."
        with tempfile.TemporaryDirectory() as folder:
            model = fetch_model(records.store, history[-1].serving.model, Path(folder))
            whose, units = (model.path / "model").read_text().split()
        assert (int(whose), int(units)) == (store, tonight or int(units))

    forecasts = defaultdict(list)
    for row in read_forecasts(target):
        forecasts[row["store"], str(row["run_date"])].append(row)
    assert forecasts.keys() >= set(map(tuple, before["issued"])), "A forecast is lost."
    for (store, _), rows in forecasts.items():
        assert [row["ahead"] for row in rows] == list(range(HORIZON)), "A forecast is doubled, or half written."
        [(model, content)] = {(row["model_id"], row["model"]) for row in rows}
        assert (model in models[store], int(content.split()[0])) == (True, store)
    if tonight:
        latest = max(day for _, day in forecasts)
        assert all(forecasts[store, latest][0]["model"] == f"{store} {tonight}" for store in range(SUBSETS))

    for out in Path().glob("[01].out"):
        with suppress(ValueError):
            for each in json.loads(out.read_text())["subsets"]:
                assert each["serving"] in models[each["subset"]["store"]], "A batch told of a model that is not there."
    Path("seen.json").write_text(json.dumps({"histories": told, "issued": list(forecasts)}))


if __name__ == "__main__":
    folder, store, target, kills, seed = sys.argv[1:]
    os.chdir(folder)
    # Each of the processes would import these for itself.
    import duckdb  # noqa: F401
    import s3fs  # noqa: F401

    import sweepfleet.display.ending
    import sweepfleet.display.progress
    import sweepfleet.flows.following
    import sweepfleet.orchestrator.launch  # noqa: F401

    print(json.dumps(survive(store, target, int(kills), int(seed))))
