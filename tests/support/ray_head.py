"""`ray start --head` on loopback, with its Jobs API and token auth."""

import os
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.daemons import daemon
from tests.support.waiting import free_port, wait_until


class RayHead:
    def __init__(self):
        self.port, self.dashboard_port = free_port(), free_port()
        self.address, self.url = f"127.0.0.1:{self.port}", f"http://127.0.0.1:{self.dashboard_port}"
        token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        self.http = httpx.Client(base_url=f"{self.url}/api", headers=token, trust_env=False, timeout=60)

    def jobs(self, fleet):
        """The jobs that were submitted for a fleet, the earliest first."""
        jobs = self.http.get("jobs/").raise_for_status().json()
        found = [job for job in jobs if (job["submission_id"] or "").startswith(f"sweepfleet-{fleet}-")]
        return sorted(found, key=lambda job: job["start_time"])

    def last_job_ended(self, fleet):
        return wait_until(lambda: (job := self.jobs(fleet)[-1])["status"] not in ("PENDING", "RUNNING") and job)

    def open_groups(self):
        groups = self.http.get("v0/placement_groups").raise_for_status().json()["data"]["result"]["result"]
        return [group for group in groups if group["state"] != "REMOVED"]


@contextmanager
def ray_head(env):
    head = RayHead()
    # A short path, since Ray keeps its sockets there.
    with tempfile.TemporaryDirectory(prefix="sf", dir="/tmp", ignore_cleanup_errors=True) as folder:
        command = ["ray", "start", "--head", "--block", "--disable-usage-stats", f"--temp-dir={folder}"]
        command += ["--num-cpus=3", "--num-gpus=0", f"--memory={64 * 10**9}", "--object-store-memory=100000000"]
        command += [f"--port={head.port}", "--dashboard-host=127.0.0.1", f"--dashboard-port={head.dashboard_port}"]
        command += [f"--dashboard-agent-listen-port={free_port()}", f"--ray-client-server-port={free_port()}"]
        command += ["--min-worker-port=0", "--max-worker-port=0"]
        log = Path(folder, "start.log")
        with daemon(command, log, {"RAY_enable_worker_prestart": "0", **env}) as process:

            def is_up():
                assert process.poll() is None, log.read_text()
                with suppress(httpx.HTTPError):
                    return head.http.get("jobs/").is_success

            wait_until(is_up)
            yield head
