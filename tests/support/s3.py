"""Moto's S3 server on loopback, and a mock for the parts of AWS that it does not play."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import boto3

from tests.support.waiting import free_port, wait_until

# S3 lists a thousand keys a request. With fewer, a small store shows what a large one would cost.
KEYS_PER_PAGE = 20


class S3:
    def __init__(self, port, log):
        self._log = log
        self.env = {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        }

    def new_store_url(self):
        return f"s3://stores/{uuid.uuid4().hex}"

    def count_requests(self, store, work):
        """Say how many requests `work()` makes to a store."""
        start = self._log.stat().st_size
        work()
        prefix = store.url.rpartition("/")[2].encode()
        return sum(prefix in line for line in self._log.read_bytes()[start:].splitlines())


@contextmanager
def s3_server():
    """While it runs, this process and those that it starts reach it as s3://."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    env = {**os.environ, "MOTO_S3_DEFAULT_MAX_KEYS": str(KEYS_PER_PAGE)}

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        tempfile.NamedTemporaryFile("ab") as log,
        subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=log) as process,
        mock.patch.dict(os.environ, (server := S3(port, Path(log.name))).env),
    ):
        try:
            wait_until(is_listening)
            boto3.Session().client("s3").create_bucket(Bucket="stores")
            yield server
        finally:
            process.kill()


@contextmanager
def http_mock(answer):
    """Give the URL of a server on loopback. `answer(method, path)` gives a status and a text, or None for silence."""
    ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            if (reply := answer(self.command, self.path)) is None:
                ended.wait()
                return
            self.send_response(reply[0])
            self.send_header("Content-Length", str(len(reply[1])))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else reply[1].encode())

        do_GET = do_HEAD = do_PUT = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            ended.set()
            server.shutdown()
