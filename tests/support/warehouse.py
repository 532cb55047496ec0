"""A stand-in for Snowflake on loopback, to which the real connector signs in."""

import json
import socket
import subprocess
import urllib.request
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

PYTHON = Path(__file__).parents[2] / ".venv-fakesnow" / "bin" / "python"
SERVER = Path(__file__).with_name("warehouse_server.py")
PLAIN_SERVER = SERVER.with_name("plain_warehouse_server.py")
PASSWORD = "correct-horse-battery"


@dataclass(frozen=True)
class Received:
    """A query as the server saw it. Its status is running, done, reused or aborted."""

    sql: str
    values: list
    tag: dict
    session: int
    status: str


def column(name, type, precision=None, scale=None):
    """Describe a column of a canned result."""
    return {"name": name, "type": type, "precision": precision, "scale": scale, "nullable": True, "length": None}


class Warehouse:
    def __init__(self, folder, port):
        self.folder, self.port = folder, port
        self.settings = {
            "account": "fakesnow",
            "user": "tester",
            "password": PASSWORD,
            "host": "127.0.0.1",
            "port": port,
            "protocol": "http",
            "database": "db",
            "schema": "public",
        }
        connections = folder / "connections.toml"
        connections.write_text("[test]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in self.settings.items()))
        connections.chmod(0o600)
        self.env = {"SNOWFLAKE_HOME": str(folder), "SNOWFLAKE_DISABLE_PLATFORM_DETECTION": "true"}

    def execute(self, sql):
        """Run a statement outside the log of queries, and give its rows."""
        return self._post("execute", sql=sql)

    def queries(self):
        return [Received(**entry) for entry in self._post("control")["queries"]]

    def logins(self):
        """Give the user and authenticator of every sign-in that was tried."""
        return self._post("control")["logins"]

    def most_chunks_at_once(self):
        return self._post("control")["most_chunks_at_once"]

    def slow(self, seconds, matching=""):
        """Hold each query whose SQL has this text. `slow(0)` also lets go of those being held."""
        self._post("control", delay=seconds, delay_matching=matching)

    def slow_chunks(self, seconds):
        self._post("control", chunk_delay=seconds)

    def fail_chunks(self, count):
        """Answer the next downloads with 403, as when their addresses have expired."""
        self._post("control", failing_chunks=count)

    def refuse_logins(self, refuse=True):
        """Refuse new sign-ins, and end the sessions that clients may have kept."""
        self._post("control", refuse_logins=refuse)
        self.expire_sessions()

    def expire_sessions(self, code="390114"):
        """Answer the sessions that exist with this error of Snowflake's, or with the HTTP status 401."""
        self._post("control", expired_up_to=self._post("control")["last_session"], expiry_code=code)

    def busy(self, count):
        """Answer the next queries with 503."""
        self._post("control", busy_answers=count)

    def refuse(self, verb, code, sqlstate, times):
        """Answer the next statements that start so with this error of Snowflake's."""
        self._post("control", refusals=[(verb, code, sqlstate)] * times)

    def session_parameters(self):
        """Give those of the last sign-in."""
        return self._post("control")["session_parameters"]

    def set_user_zones(self, **zones):
        self._post("control", user_zones=zones)

    def trust(self, public_key):
        self._post("control", public_key=public_key)

    def can(self, sql, columns, chunks):
        """Answer this SQL with these chunks, each a list of arrays as Snowflake puts them on the wire."""
        saved = {}
        for arrays in chunks:
            if id(arrays) not in saved:
                saved[id(arrays)] = self._save_chunk(columns, arrays)
        result = {"rowtype": columns, "chunks": [saved[id(arrays)] for arrays in chunks]}
        self._post("control", canned={**self._post("control")["canned"], sql: result})

    def can_json(self, sql, columns, rows):
        """Answer this SQL in Snowflake's JSON format, where each value is text."""
        self._post("control", canned={**self._post("control")["canned"], sql: {"rowtype": columns, "rowset": rows}})

    def keep_results(self, chunk_rows):
        """As Snowflake does, answer a repeated query from its first result, in chunks, until a table changes."""
        self._post("control", kept_chunk_rows=chunk_rows)

    def reset(self):
        """Empty the logs and lift every fault. Tables stay."""
        faults = {"refuse_logins": False, "delay": 0, "chunk_delay": 0, "failing_chunks": 0, "busy_answers": 0}
        self._post("control", queries=[], logins=[], refusals=[], user_zones={}, most_chunks_at_once=0, **faults)

    def _save_chunk(self, columns, arrays):
        schema = pa.schema(
            pa.field(
                about["name"],
                array.type,
                metadata={
                    "logicalType": about["type"].upper(),
                    "precision": str(about["precision"] or 38),
                    "scale": str(about["scale"] or 0),
                    "charLength": "0",
                    "byteLength": "16",
                },
            )
            for about, array in zip(columns, arrays, strict=True)
        )
        path = self.folder / f"{uuid.uuid4().hex}.arrow"
        with pa.ipc.new_stream(str(path), schema) as writer:
            writer.write_batch(pa.record_batch(arrays, schema))
        return {"file": path.name, "rows": len(arrays[0]), "size": path.stat().st_size}

    def _post(self, route, **body):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://127.0.0.1:{self.port}/{route}", json.dumps(body).encode(), timeout=120) as answer:
                return json.load(answer)
        except OSError as error:
            raise RuntimeError(f"The warehouse failed:\n{(self.folder / 'server.log').read_text()[-3000:]}") from error


@contextmanager
def warehouse(folder, *, plain=False):
    """Start a server. Any process with its `.env` finds it as the connection "test".

    A `plain` one is fakesnow with only its login mended, and takes none of the commands above.
    """
    if not PYTHON.exists():
        raise RuntimeError(f"{PYTHON} is missing. `make test` sets it up.")
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "server.log").open("w") as log:
        started = Warehouse(folder, listener.getsockname()[1])
        command = [PYTHON, "-I", PLAIN_SERVER if plain else SERVER, folder, str(listener.fileno())]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, pass_fds=[listener.fileno()])
    with process:
        try:
            if not plain:
                started.reset()
            yield started
        finally:
            process.kill()
