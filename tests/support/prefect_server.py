"""`prefect server start` on loopback, read through its REST API."""

from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime

import httpx

from sweepfleet.flows.prefect_internals import drop_queued
from tests.support.daemons import daemon
from tests.support.waiting import free_port, wait_until

FINAL = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")
OTHER_WRITERS = ("SCHEDULER", "TASK_RUN_RECORDER", "EVENT_PERSISTER", "LATE_RUNS", "FOREMAN", "CANCELLATION_CLEANUP")


class PrefectServer:
    def __init__(self, folder, ui, automations):
        self._automations = automations
        self.folder, self._port, self._ui = folder, free_port(), ui
        self.url = f"http://127.0.0.1:{self._port}/api"
        self.env = {"PREFECT_API_URL": self.url, "PREFECT_HOME": str(folder / "home")}
        self._http = httpx.Client(base_url=self.url, trust_env=False, timeout=60, headers={"Connection": "close"})
        self._process = ExitStack()

    def start(self):
        settings = {
            "PREFECT_SERVER_UI_ENABLED": str(self._ui),
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
            "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": str(self._automations),
            "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "3",
        }
        if self._automations:
            # On SQLite, a trigger that meets another service's write may lose its event or fire twice.
            settings |= {f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in OTHER_WRITERS}
        command = ["prefect", "server", "start", "--host", "127.0.0.1", "--port", self._port]
        self.process = self._process.enter_context(daemon(command, self.folder / "server.log", self.env | settings))

        def is_up():
            assert self.process.poll() is None, (self.folder / "server.log").read_text()
            with suppress(httpx.TransportError):
                return self._http.get("health").is_success

        wait_until(is_up)

    def kill(self):
        self._process.close()

    @contextmanager
    def worker(self, pool, env):
        """A Prefect worker for a process pool, which it makes if there is none."""
        command = ["prefect", "worker", "start", "--pool", pool, "--type", "process"]
        with daemon(command, self.folder / "worker.log", self.env | {"PREFECT_WORKER_QUERY_SECONDS": "1"} | env):
            wait_until(lambda: self._http.get(f"work_pools/{pool}").json().get("status") == "READY")
            yield

    def ask(self, method, path, listed=None, /, **body):
        # A server whose SQLite is busy answers 503, and Prefect's own client tries again too.
        def answer():
            response = self._http.request(method, path, json=listed or body if method != "GET" else None)
            return response.status_code != 503 and response

        response = wait_until(answer)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def deployment(self, fleet):
        return self.ask("GET", f"deployments/name/sweepfleet/{fleet}")

    def trigger(self, fleet, **parameters):
        path = f"deployments/{self.deployment(fleet)['id']}/create_flow_run"
        return self.ask("POST", path, parameters=parameters, state={"type": "SCHEDULED"})

    def runs_of(self, fleet):
        """A deployment's flow runs, the earliest first."""
        chosen = {"name": {"any_": [fleet]}}
        return self.ask("POST", "flow_runs/filter", deployments=chosen, sort="EXPECTED_START_TIME_ASC")

    def runs_named(self, start):
        return self.ask("POST", "flow_runs/filter", flow_runs={"name": {"like_": start}}, sort="START_TIME_ASC")

    def ended(self, run):
        """Wait for a flow run to end, and give it."""

        def ended():
            now = self.ask("GET", f"flow_runs/{run['id']}")
            return now["state"] and now["state"]["type"] in FINAL and now

        return wait_until(ended)

    def cancel(self, run):
        """What the UI's button does."""
        self.ask("POST", f"flow_runs/{run['id']}/set_state", state={"type": "CANCELLING"})

    def bring_forward(self, run):
        state = {"type": "SCHEDULED", "state_details": {"scheduled_time": datetime.now(UTC).isoformat()}}
        self.ask("POST", f"flow_runs/{run['id']}/set_state", state=state, force=True)

    def task_runs(self, run):
        return self.ask("POST", "task_runs/filter", flow_runs={"id": {"any_": [run["id"]]}})

    def task_states(self, run, count):
        """Wait for so many task runs to have ended, and give their states by name."""

        def ended():
            # On SQLite the server writes a task run before its state, so "state_type" may be there without "state".
            known = {each["name"]: each["state"] for each in self.task_runs(run) if each["state"]}
            states = {name: state for name, state in known.items() if state["type"] in FINAL}
            return len(states) >= count and states

        return wait_until(ended)

    def artifacts(self, run):
        found = self.ask("POST", "artifacts/filter", artifacts={"flow_run_id": {"any_": [run["id"]]}})
        return {each["key"].rpartition("-")[2]: each for each in found}

    def errors(self, run):
        logs = self.ask("POST", "logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}, "level": {"ge_": 40}})
        return [each["message"] for each in logs]

    def holds(self, text):
        """Say whether the text is anywhere in the server's database, or in what it or its worker has printed."""
        files = [*self.folder.glob("*.log"), *self.folder.glob("home/prefect.db*")]
        return any(text.encode() in file.read_bytes() for file in files)


@contextmanager
def prefect_server(folder, *, ui=False, automations=False):
    server = PrefectServer(folder, ui, automations)
    try:
        server.start()
        yield server
    finally:
        # A process has one sender of events, which would go on sending those for the next server to this one.
        drop_queued()
        server.kill()
