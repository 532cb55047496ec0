"""A project folder with a small table, and ways to run fleets there as a user would."""

import json
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import tomlkit

import sweepfleet as sf
from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.fleet.settings import load_settings
from sweepfleet.orchestrator.fleet.subsets import Subset
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from sweepfleet.orchestrator.journal.models import Trial
from tests.support.journal import Journal

COMMAND = str(Path(sys.executable).with_name("sweepfleet"))

FLEET_FILE = """
import sweepfleet as sf
from ray import tune

import json, os, signal, tempfile, time
from pathlib import Path

import ray

def note(data, event="trial", **entry):
    node = ray.get_runtime_context().get_node_id() if ray.is_initialized() else None
    facts = dict(region=data.subset["region"], event=event, node=node, pid=os.getpid(), time=time.time())
    with open({journal!r}, "a") as journal:
        journal.write(json.dumps(facts | entry) + "\\n")

def notes(data, event="trial"):
    entries = map(json.loads, Path({journal!r}).read_text().splitlines())
    return [each for each in entries if (each["region"], each["event"]) == (data.subset["region"], event)]

def report(loss, saved, **metrics):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "saved").write_text(str(saved))
        tune.report(dict(loss=loss, **metrics), checkpoint=tune.Checkpoint.from_directory(folder))

def wait_for_file(name):
    while not Path({journal!r}).with_name(name).exists():
        time.sleep(0.02)

{code}

fleet = sf.Fleet(
    {name!r},
    {arguments}
)
"""

FLEET_ARGUMENTS = {
    "query": '"select region, units from sales where region = :region"',
    "subsets": '"select distinct region from sales"',
    "train": "train",
    "space": '{"x": tune.uniform(0, 1)}',
    "metric": '"loss"',
    "trials": 2,
    "search": '"random"',
}


class Workspace:
    """The table `sales` has `region` and `units`. Keyword arguments are the settings."""

    def __init__(self, folder, regions=("amer", "emea"), **settings):
        self.folder = Path(folder)
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        self.journal = Journal(self.folder / "journal.log")
        self.set_sales({region: [1, 2, 3 + position] for position, region in enumerate(regions)})
        self._settings = {"cluster": {"node_dir": "node.d"}}
        self.configure(**settings)

    def configure(self, **settings):
        for key, value in settings.items():
            self._settings[key] = {**self._settings.get(key, {}), **value} if isinstance(value, dict) else value
        self.write("sweepfleet.toml", tomlkit.dumps(self._settings))
        self.write(".sweepfleetignore", "node.d/\n")

    def set_sales(self, units_by_region):
        rows = [{"region": region, "units": each} for region, units in units_by_region.items() for each in units]
        pq.write_table(pa.Table.from_pylist(rows), self.folder / "data" / "sales.parquet")

    def write(self, name, text):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        return file

    def write_fleet(self, code="def train(config, data):\n    return {'loss': config['x']}", name="demand", **source):
        """Write fleet.py. Keyword arguments are the source text of arguments of `Fleet`."""
        arguments = ", ".join(f"{key}={text}" for key, text in (FLEET_ARGUMENTS | source).items())
        parts = {"code": textwrap.dedent(code), "name": name, "journal": str(self.journal.file)}
        return self.write("fleet.py", FLEET_FILE.format(arguments=arguments, **parts))

    @property
    def settings(self):
        return load_settings(self.folder)

    @property
    def store(self):
        return self.settings.open_store()

    def results(self, name="demand"):
        return sf.results(name, store=self.settings.store)

    def trials(self, region, name="demand"):
        """The recorded trials of a subset's sweeps, finished or not."""
        records = FleetRecords(self.store, name)
        files = records.store.walk(f"{records.folder}/sweeps/{Subset({'region': region}).id}")
        paths = [file.path for file in files if "/trials/" in file.path and file.path.endswith(".json")]
        return sorted(records.store.read_all(paths, Trial).values(), key=lambda trial: trial.number)

    def saved(self, region, name="demand"):
        """What the winner's trial passed to `report`."""
        return (self.results(name).best({"region": region}).download(self.folder / "model") / "saved").read_text()

    def spec(self, fleet="fleet.py", **request):
        from sweepfleet.orchestrator.batch.spec import BatchSpec, Request

        return BatchSpec(self._project(fleet), Request(**request))

    @contextmanager
    def running(self, fleet="fleet.py", **request):
        """A batch in this process, without Prefect."""
        from sweepfleet.orchestrator.batch.spec import Request
        from sweepfleet.orchestrator.launch import launched

        with launched(self._project(fleet), Request(**request)) as batch:
            yield batch

    def run(self, fleet="fleet.py", **request):
        with self.running(fleet, **request) as batch:
            return finish(batch)

    def start(self, *arguments, env=None):
        """Start the command line in a process group of its own."""
        return subprocess.Popen(
            [COMMAND, *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def start_without_prefect(self):
        """Start a batch in a process of its own, which prints its last state."""
        command = [sys.executable, Path(__file__).with_name("bare_batch.py"), "fleet.py"]
        return subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def cli(self, *arguments, env=None, status=0):
        return finish_command(self.start(*arguments, env=env), status)

    def _project(self, fleet):
        return load_project(self.folder / fleet if isinstance(fleet, str) else fleet, settings=self.settings)


class Printed:
    def __init__(self, out, err):
        self.out, self.err = out, err

    @property
    def json(self):
        return json.loads(self.out)


def finish_command(process, status=0):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status, f"{out}\n{err}"
    return Printed(out, err)


def finish(batch):
    assert batch.wait(300), batch.state()
    batch.raise_if_broken()
    return batch.state()


def by_region(state):
    return {subset.subset["region"]: subset for subset in state.subsets}


def statuses(state):
    return {region: subset.state for region, subset in by_region(state).items()}
