"""A node's disk fills, and the store is damaged. Each subset must end with the model that a calm batch gives.

It mounts a small disk, so `chaos` starts it in namespaces of its own.
"""

import argparse
import random
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from sweepfleet import SweepfleetError
from sweepfleet.orchestrator.fleet.subsets import Subset
from tests.support.cluster import ray_cluster
from tests.support.workspace import Workspace, by_region

REGIONS = [f"r{number}" for number in range(8)]
CODE = """
def prepare(data):
    return data.table()["region"].to_pylist()

def train(config, data):
    note(data, x=config["x"])
    for epoch in range(2):
        time.sleep(0.1)
        report(config["x"] - epoch, saved=(data.prepared, config["x"], "weights" * 10_000))
"""


def project(folder: Path, node_dir: Path) -> Workspace:
    workspace = Workspace(folder, REGIONS, cluster={"node_dir": str(node_dir)}, limits={"sweeps": 2})
    workspace.write_fleet(CODE, prepare="prepare", trials=6, warm_start=False)
    return workspace


def models(workspace: Workspace) -> dict[str, str]:
    return {region: workspace.saved(region) for region in REGIONS}


def fill_the_disk(workspace: Workspace, disk: Path, draw: random.Random) -> str:
    """Fill it again and again while a batch runs. What fails must name the disk, and a second batch completes it."""
    fills = 0
    with workspace.running() as batch:
        workspace.journal.wait_for()
        while not batch.wait(draw.uniform(0.5, 2)):
            with suppress(OSError), (disk / "ballast").open("wb", buffering=0) as ballast:
                while ballast.write(bytes(2**20)):
                    pass
            time.sleep(draw.uniform(0.2, 1))
            (disk / "ballast").unlink()
            fills += 1
        failures = [subset.error.summary for subset in batch.state().subsets if subset.error]
        try:
            batch.raise_if_broken()
        except SweepfleetError as error:
            failures.append(str(error))
    assert all("no space left" in failure.lower() for failure in failures), failures
    assert workspace.run().counts().keys() <= {"done", "unchanged"}
    trials = [trial for region in REGIONS for trial in workspace.trials(region)]
    assert not any(trial.error for trial in trials), [trial.error for trial in trials if trial.error]
    again = len(workspace.journal.read()) - len(trials)
    return f"The disk filled {fills} times: {again} trials began again, and {len(failures)} subsets failed for it."


def damage_records(workspace: Workspace, draw: random.Random, rounds: int) -> str:
    """Damage five records a round. Only their own subsets may fail, and --force must mend those."""
    root, forced = Path(workspace.store.url), 0
    for _ in range(rounds):
        files = sorted(
            file for file in root.rglob("*.json") if file.name != "format.json" and "leases" not in file.parts
        )
        # Trials are most of the files, and a finished sweep's are never read again.
        damaged = draw.sample([file for file in files if file.parent.name != "trials"], 5)
        for file in damaged:
            file.write_bytes(file.read_bytes()[: draw.choice([0, 20])])
        failed = [region for region, subset in by_region(workspace.run()).items() if subset.state != "unchanged"]
        assert all(any(Subset({"region": region}).id in str(file) for file in damaged) for region in failed)
        if failed:
            state = workspace.run(force=True, subsets=[{"region": region} for region in failed])
            assert state.counts() == {"done": len(failed)}
        forced += len(failed)
    return f"{5 * rounds} records were damaged: {forced} subsets failed for it, and --force mended them."


def damage_commits(workspace: Workspace, draw: random.Random) -> str:
    """Damage each commit in turn. Every command must name it, and none may answer from the commits before it."""
    commits = sorted(Path(workspace.store.url).glob("fleets/demand/journal/*.commit"))
    assert len(commits) > 1
    for file in commits:
        whole, at = file.read_bytes(), draw.randrange(file.stat().st_size)
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], None):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            for command in (workspace.run, lambda: models(workspace)):
                try:
                    command()
                except SweepfleetError as error:
                    assert str(file) in str(error), error  # noqa: PT017
                else:
                    raise AssertionError(f"The damage to {file} went unnoticed.")
        file.write_bytes(whole)
    return f"{len(commits)} commits were each cut short, changed by one bit and removed: every error named its commit."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    draw = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as temporary, ray_cluster({"cpu": 2}):
        folder = Path(temporary)
        (disk := folder / "disk").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk], check=True)
        try:
            calm, troubled = project(folder / "calm", disk), project(folder / "troubled", disk)
            calm.run()
            print(fill_the_disk(troubled, disk, draw), flush=True)
            assert models(troubled) == models(calm)
            print(damage_records(troubled, draw, options.rounds), flush=True)
            print(damage_commits(troubled, draw), flush=True)
            assert models(troubled) == models(calm)
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)
    print("Every model is that of the calm batch.")


if __name__ == "__main__":
    main()
