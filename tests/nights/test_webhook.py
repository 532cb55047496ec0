"""The manual's automations on a real Prefect server, from a bad load to a webhook on loopback."""

import json
import os
import queue
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from prefect.blocks.webhook import Webhook
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogHandler
from prefect.settings import PREFECT_API_URL, temporary_settings

from tests.nights.grocer import Grocer, doubled, times
from tests.support.daemons import BIN
from tests.support.manual import ROOT, code_blocks
from tests.support.prefect_server import prefect_server

ODD_KEY = 'a"}, {{ 7 * 7 }} <b>é\\'


@pytest.fixture
def webhook():
    received = queue.SimpleQueue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.put(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", received
        server.shutdown()


def test_a_webhook_hears_of_a_bad_night_and_of_a_missed_one(trials, command, webhook, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (url, received), grocer = webhook, Grocer(command, [ODD_KEY, *"bcde"])
    page = (ROOT / "docs/bad-nights.md").read_text()
    bad_night, missed_night = (text for kind, text in code_blocks(page) if kind == "json")
    with prefect_server(tmp_path, automations=True) as server, temporary_settings({PREFECT_API_URL: server.url}):
        block = str(Webhook(url=url, headers={"Content-Type": "application/json"}).save("on-call"))
        Path("bad-night.json").write_text(bad_night.replace("BLOCK_ID", block))
        create = [BIN / "prefect", "automation", "create", "--from-file", "bad-night.json"]
        subprocess.run(create, env=os.environ | server.env, check=True, capture_output=True)
        server.ask("POST", "automations/", **json.loads(_soon(missed_night).replace("BLOCK_ID", block)))

        grocer.night(0)
        [objection] = grocer.night(1, doubled, status=1)["objections"]
        EventsWorker.drain_all(timeout=60)
        APILogHandler().flush()

        # Prefect may call a webhook more than once for one thing.
        texts = set()
        while len(texts) < 2:
            texts.add(json.loads(received.get(timeout=90))["text"])
        good, bad = (run["state"] for run in server.runs_named("grocer-"))

    assert (good["type"], bad["type"]) == ("COMPLETED", "FAILED")
    assert good["message"].splitlines()[:3] == [
        "grocer: the night of 2026-03-01 went well.",
        "Training: 5 trained (5 sweeps; 5 trials), 0 suspect, 0 failed",
        "Models: 5 promoted, 0 held back",
    ]
    assert sorted(texts) == [bad["message"], "demand has had no good batch for 26 hours."]
    assert bad["message"].splitlines()[:3] == [
        f'The check "rows" objects to "grocer". {objection["message"]}',
        'grocer: the night of 2026-03-02 went wrong: the check "rows" objects.',
        "Training: 0 trained, 5 suspect, 0 failed",
    ]
    assert "{{ 7 * 7 }} <b>é" in objection["message"]


@pytest.mark.slow
def test_each_kind_of_incident_fails_its_flow_run(trials, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    grocer = Grocer(command, "abcde")
    for night in range(7):
        grocer.night(night)

    with prefect_server(tmp_path) as server, temporary_settings({PREFECT_API_URL: server.url}):
        grocer.run(7, status=1)
        grocer.night(7, times(1000), status=1)
        grocer.night(7, lambda rows: [], status=1)
        grocer.night(7, times(-1, lambda row: row["category"] == "a"), status=1)
        grocer.edit(forecast='[float("nan")]')
        grocer.night(7, status=1)
        EventsWorker.drain_all(timeout=60)
        APILogHandler().flush()
        states = [run["state"] for run in server.runs_named("grocer-")]

    assert [(each["type"], each["message"].partition(" objects")[0]) for each in states] == [
        ("FAILED", f'The check "{check}"') for check in ("late", "rows", "coverage", "prepare", "forecast")
    ]


def _soon(automation):
    """Ten seconds is the least that Prefect allows."""
    return automation.replace("93600", "10").replace("fleet.demand", "fleet.grocer")
