"""Moto's S3 server on loopback."""

import os
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager
from unittest import mock

import boto3

from tests.support.waiting import free_port, wait_until


class S3:
    def __init__(self, port):
        self.env = {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        }

    def new_store_url(self):
        return f"s3://stores/{uuid.uuid4().hex}"


@contextmanager
def s3_server():
    """While it runs, this process and those that it starts reach it as s3://."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = S3(port)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        mock.patch.dict(os.environ, server.env),
    ):
        try:
            wait_until(is_listening)
            boto3.Session().client("s3").create_bucket(Bucket="stores")
            yield server
        finally:
            process.kill()
