"""The fork server, asked as a raylet asks it. tests/cli/test_embedded.py has it under a real Ray."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from sweepfleet.orchestrator.cluster import fork_client
from sweepfleet.orchestrator.cluster.fork_server import Template, serving
from sweepfleet.orchestrator.lanes.environment import FORK_SERVER
from tests.support.journal import Journal
from tests.support.waiting import wait_until

WORKER = """
import json, os, sys, time
had = [name for name in ("numpy", "colorsys") if name in sys.modules]
import numpy, threadpoolctl
threads = [each["num_threads"] for each in threadpoolctl.threadpool_info()]
seen = dict(name=sys.argv[2], had=had, pid=os.getpid(), draw=numpy.random.rand(), threads=threads)
with open(sys.argv[1], "a") as journal:
    journal.write(json.dumps(seen | dict(mark=os.environ.get("MARK"))) + "\\n")
time.sleep(600 * bool(had))
"""
TEMPLATES = [
    Template(["numpy.random", "not_installed"], {"OMP_NUM_THREADS": "1"}),
    Template(["colorsys"], {"OMP_NUM_THREADS": "2"}, once_for="MARK"),
]


@pytest.fixture
def start(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    (tmp_path / "setup.py").write_text("import runpy, sys\ndel sys.argv[0]\nrunpy.run_path(sys.argv[0])")
    journal = Journal(tmp_path / "journal")

    def start(name, server, threads, **variables):
        context = json.dumps({"env_vars": {FORK_SERVER: server, "OMP_NUM_THREADS": threads, **variables}})
        command = [tmp_path / "setup.py", tmp_path / "worker.py", journal.file, name]
        subprocess.run(
            [sys.executable, fork_client.__file__, *command, f"--serialized-runtime-env-context={context}"], check=True
        )
        return journal.wait_for(name=name)[0]

    return start


def test_a_process_is_forked_only_where_it_is_as_good_as_a_new_one(start):
    with serving(TEMPLATES, os.environ) as (runners, hosts):
        runner = start("runner", runners, "1")
        first, second = (start(mark, hosts, "2", MARK=mark) for mark in "ab")
        its_actor, wider = start("actor", hosts, "2", MARK="a"), start("wider", hosts, "3", MARK="c")

    assert (runner["had"], runner["threads"]) == (["numpy"], [1])
    assert (first["had"], first["threads"], first["mark"]) == (["numpy", "colorsys"], [2], "a")
    assert first["draw"] != second["draw"]
    assert its_actor["had"] == wider["had"] == start("too late", hosts, "2")["had"] == []
    wait_until(lambda: not any(_runs(each["pid"]) for each in (runner, first, second)))


def test_a_fork_that_ends_before_it_has_joined_its_node_is_started_again_in_the_usual_way(tmp_path):
    (tmp_path / "worker.py").write_text("import sys\nprint('ray' in sys.modules, file=open(sys.argv[1], 'a'))")
    (tmp_path / "setup.py").write_text("import runpy, sys\ndel sys.argv[0]\nrunpy.run_path(sys.argv[0])")

    with serving([Template(["ray"], {})], os.environ) as [server]:
        context = f"--serialized-runtime-env-context={json.dumps({'env_vars': {FORK_SERVER: server}})}"
        command = [sys.executable, fork_client.__file__, "setup.py", tmp_path / "worker.py", tmp_path / "had", context]
        subprocess.run(command, cwd=tmp_path, check=True)

    assert (tmp_path / "had").read_text().split() == ["True", "False"]


def _runs(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
