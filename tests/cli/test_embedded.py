"""The default: no settings, a Ray on this machine, and no Prefect server."""

import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray

import tests.support
from sweepfleet import SweepfleetError
from sweepfleet.orchestrator.capacity.ray_internals import can_fork_workers
from sweepfleet.orchestrator.journal.fleet_records import FleetRecords
from tests.support.daemons import BIN
from tests.support.waiting import wait_until
from tests.support.workspace import COMMAND, finish_command

CODE = """
def train(config, data):
    print("a trial's own output")
    time.sleep(SECONDS)
    assert data.subset["region"] != "amer", "no [bold]model[/bold] for amer"
    report(config["x"], saved=data.subset["region"])

SECONDS = 0
"""
ONE_CPU = ("taskset", "--cpu-list", str(min(os.sched_getaffinity(0))))
# What the product must switch off by itself.
SWITCHES = ("RAY_", "DO_NOT_TRACK", "PREFECT_SERVER_ANALYTICS", "AWS_", "SNOWFLAKE_", "http_proxy")


@pytest.fixture
def environment(tmp_path):
    """A user's plain environment, with a mark that every process started from it inherits."""
    mark = uuid.uuid4().hex
    plain = {name: value for name, value in os.environ.items() if not name.startswith(SWITCHES)}
    yield plain | {"HOME": str(tmp_path), "MARK": mark, "SPT_NOENV": "1"}
    assert [each.cmdline() for each in marked(mark)] == []


def marked(mark):
    everything = psutil.process_iter(["environ", "name"])
    return [each for each in everything if (each.info["environ"] or {}).get("MARK") == mark]


def start(command, environment, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, text=True, **streams)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_batch_on_one_cpu_stays_on_loopback_and_prints_one_document(workspace, environment, tmp_path):
    workspace.configure(limits={"sweeps": 1})
    workspace.write_fleet(CODE, resources="sf.Resources(cpu=0.5)")
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmmsg", "-o", tmp_path / "calls"]

    printed = finish_command(start([*trace, *ONE_CPU, COMMAND, "run", "fleet.py", "--json"], environment), status=1)

    keys = "fleet batch to error warnings objections accuracy subsets night deferred cost overhead_cost cost_unit"
    assert printed.json.keys() == set(keys.split())
    assert printed.json["error"] is None
    amer, emea = printed.json["subsets"]
    assert (amer["status"], amer["error"]) == ("failed", "AssertionError: no [bold]model[/bold] for amer")
    assert "a trial's own output" in Path(amer["log"]).read_text()
    assert (emea["status"], emea["pulled"], emea["trials"], emea["score"]) == ("done", True, 2, emea["config"]["x"])
    assert not re.search(r"INFO|WARNING|token|\x1b|a trial's own output", printed.err)
    addresses = set(re.findall(r'inet_addr\("(.+?)"\)|inet_pton\(AF_INET6, "(.+?)"', (tmp_path / "calls").read_text()))
    assert {"".join(each).removeprefix("::ffff:") for each in addresses} - {"::1"} == {"127.0.0.1"}


def test_a_terminal_shows_the_lanes_and_then_the_winners_and_failures(workspace, environment):
    workspace.write_fleet(f"{CODE}SECONDS = 0.5", trials=4)
    ours, theirs = pty.openpty()
    process = start([COMMAND, "run", "fleet.py"], environment | {"TERM": "xterm"}, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while chunk := terminal.read(65536):
            shown += chunk

    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode())
    assert process.wait() == 1
    assert re.search(r"lane \d +node \w+ +region=emea +\d of 4 trials", text)
    assert re.search(r"region=emea +done +sweep +4 +0\.\d+ +x=0\.\d+", text)
    assert re.search(r"Failed: region=amer.*no \[bold\]model\[/bold\] for amer.*Its output: ", text, re.DOTALL)


def test_a_batch_runs_under_uv_and_when_it_is_killed_nothing_stays(workspace, environment):
    code = """
    import subprocess

    def train(config, data):
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        note(data, folder=ray._private.worker._global_node.get_temp_dir_path(), batch=BATCH)
        wait_for_file("never")

    BATCH = os.getpid()
    """
    workspace.write_fleet(code, subsets='[{"region": "emea"}]', trials=1)
    workspace.write("pyproject.toml", '[project]\nname = "shop"\nversion = "1"\ndependencies = ["not-to-be-had"]')
    uv = [BIN / "uv", "run", "--no-sync", "python", Path(tests.support.__file__).with_name("bare_batch.py"), "fleet.py"]
    process = start(uv, environment | {"UV_PROJECT_ENVIRONMENT": sys.prefix, "UV_OFFLINE": "1"})
    try:
        [trial] = workspace.journal.wait_for()
        assert [each.pid for each in marked(environment["MARK"]) if each.name() == "uv"] == [process.pid]
        os.kill(trial["batch"], signal.SIGKILL)
        wait_until(lambda: not marked(environment["MARK"]), timeout=60)
    finally:
        for each in marked(environment["MARK"]):
            each.kill()
        process.communicate()

    assert not Path(trial["folder"]).exists()


@pytest.mark.skipif(not can_fork_workers(), reason="This Ray starts each process afresh.")
def test_lanes_are_forked_and_each_process_has_only_the_libraries_that_it_needs(workspace, environment):
    code = """
    import psutil, sys
    from scipy import linalg

    def heavy():
        return [name for name in ("duckdb", "optuna", "prefect", "scipy") if name in sys.modules]

    def train(config, data):
        note(data, has=heavy(), parent=psutil.Process().parent().cmdline())
        if len(notes(data)) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"loss": linalg.norm([1])}

    def stop(trial, result):
        note(type("Data", (), {"subset": {"region": "runner"}}), has=heavy())
    """
    workspace.write_fleet(code, subsets='[{"region": "emea"}]', trials=1, stop="stop")
    program = "import sys, sweepfleet as sf; sf.run('fleet.py'); print({'prefect'} & set(sys.modules))"

    printed = finish_command(start([sys.executable, "-c", program], environment))

    hosts = workspace.journal.read(region="emea")
    assert [(each["has"], each["parent"][3].rpartition(".")[2]) for each in hosts] == [(["scipy"], "fork_server")] * 2
    assert workspace.journal.read(region="runner")[0]["has"] == []
    assert printed.out.strip() == "set()"


def test_ray_starts_during_the_first_pull_and_ends_if_that_fails(workspace, environment, snowflake_server):
    workspace.configure(source={"snowflake": "test"})
    workspace.write_fleet(subsets='[{"region": "emea"}]', query='"select * from held_up where region = :region"')
    snowflake_server.slow(600, matching="from held_up")
    process = start([COMMAND, "run", "fleet.py"], environment | snowflake_server.env)
    try:
        wait_until(lambda: "raylet" in [each.info["name"] for each in marked(environment["MARK"])], timeout=60)
    finally:
        snowflake_server.slow(0)
        printed = process.communicate()

    assert process.returncode
    assert "held_up" in "".join(printed).lower()


def test_a_ray_that_does_not_start_in_time_gives_one_line(workspace, monkeypatch):
    def time_out(*_, _temp_dir, **__):
        folders.append(Path(_temp_dir))
        raise Exception("The current node timed out during startup. This could happen because...")

    folders = []
    monkeypatch.setattr(ray, "init", time_out)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    workspace.write_fleet()

    with pytest.raises(
        SweepfleetError, match=r"^Ray did not start on this machine: .* during startup\. That .* again\.$"
    ):
        workspace.run()

    # One start is tried during the pull, and one for the first lane.
    assert [folder.exists() for folder in folders] == [False, False]


@pytest.mark.slow
def test_run_works_twice_in_one_process_and_with_ray_already_started(workspace):
    workspace.configure(limits={"sweeps": 1})
    workspace.write_fleet(CODE, trials=1)
    script = """
    import ray
    import sweepfleet as sf
    from fleet import fleet

    first = sf.run(fleet, subsets=[{"region": "emea"}])
    assert not ray.is_initialized()
    ray.init(include_dashboard=False)
    try:
        sf.run("fleet.py")
    except sf.SweepfleetError as error:
        print([each.status for result in (first, error.result) for each in result.subsets])
    assert ray.is_initialized()
    ray.shutdown()
    """
    workspace.write("script.py", script)

    printed = finish_command(start([sys.executable, "script.py"], os.environ))

    assert printed.out.strip() == "['done', 'failed', 'unchanged']"


def test_sigterm_stops_the_batch_of_a_script_before_it_ends_the_script(workspace, environment):
    workspace.write_fleet("def train(config, data):\n    note(data)\n    wait_for_file('never')", trials=1)
    process = start([sys.executable, "-c", "import sweepfleet as sf; sf.run('fleet.py')"], environment)
    workspace.journal.wait_for()

    process.terminate()

    finish_command(process, -signal.SIGTERM)
    records = FleetRecords(workspace.store, "demand")
    batch = records.batch(records.last_batch("training"))
    assert (batch.cancelled, bool(batch.ended)) == (True, True)


@pytest.mark.parametrize("statement", ["import sweepfleet", "from sweepfleet.cli import main; main(['--help'])"])
def test_help_and_import_load_no_heavy_library(statement):
    program = f"import sys; {statement}; print(sorted({{'ray', 'prefect', 'torch'}} & set(sys.modules)))"

    assert finish_command(start([sys.executable, "-c", program], os.environ)).out.splitlines()[-1] == "[]"
