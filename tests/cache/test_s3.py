"""What only a bucket does: credentials that must be looked up, refusals, and a price on each request."""

import json
import os
import re
import threading
from pathlib import Path

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from s3fs import S3FileSystem

from sweepfleet.cache.sources import FilesSource
from sweepfleet.cache.store import Store, StoreError
from tests.cache.test_store import write
from tests.support.rows import Pulls
from tests.support.s3 import http_mock

NEVER = threading.Event()
ROLE = {"AccessKeyId": "a", "SecretAccessKey": "b", "Token": "c", "Expiration": "2999-01-01T00:00:00Z"}


@pytest.fixture
def store(s3_server):
    return Store(s3_server.new_store_url())


@pytest.fixture
def environment(s3_server, monkeypatch):
    """Variables for a client that is made afresh, with no keys from any file."""
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    S3FileSystem.clear_instance_cache()
    yield monkeypatch
    S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize(
    "first_use", [lambda store: store.replace("a", b"1"), lambda store: write(store, "a", b"1")], ids=["record", "blob"]
)
def test_a_lookup_of_credentials_that_times_out_is_tried_again(store, environment, first_use):
    tokens_asked = []

    def instance_profile(method, path):
        if method == "PUT":
            tokens_asked.append(path)
        if len(tokens_asked) == 1:
            return None if method == "PUT" else (401, "")
        return 200, json.dumps(ROLE) if path.endswith("/role") else "role"

    with http_mock(instance_profile) as url:
        environment.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", url)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
            environment.delenv(name)
        first_use(store)

        assert store.read_bytes("a") == b"1"
    assert len(tokens_asked) == 2


def test_credentials_that_never_come_are_named_without_the_wait_of_an_outage(store, environment):
    environment.delenv("AWS_ACCESS_KEY_ID")
    environment.delenv("AWS_SECRET_ACCESS_KEY")

    with pytest.raises(StoreError, match=r"No credentials.*instance profile"):
        Store(store.url, patience=10**6).check_format()


@pytest.mark.parametrize("code", ["AccessDenied", "ACodeThatS3fsDoesNotKnow"])
def test_a_403_is_a_refusal(store, environment, code):
    with http_mock(lambda *_: (403, f"<Error><Code>{code}</Code><Message>Not you</Message></Error>")) as url:
        environment.setenv("AWS_ENDPOINT_URL", url)

        with pytest.raises(StoreError, match=r"refused: .*Not you"):
            Store(store.url, patience=0.1).names("a")


def test_s3_takes_the_lifecycle_rule_of_the_manual(s3_server):
    [rule] = re.findall(r"```json\n(.*?)```", (Path(__file__).parents[2] / "docs/store.md").read_text(), re.DOTALL)
    client = boto3.Session().client("s3")

    client.put_bucket_lifecycle_configuration(Bucket="stores", LifecycleConfiguration=json.loads(rule))

    [stored] = client.get_bucket_lifecycle_configuration(Bucket="stores")["Rules"]
    assert {"AbortIncompleteMultipartUpload", "NoncurrentVersionExpiration"} <= stored.keys()


def test_the_requests_for_small_subsets_rows_do_not_grow_with_their_number(s3_server, store, tmp_path):
    pq.write_table(pa.table({"k": range(500)}), tmp_path / "t.parquet")

    def requests(count):
        sql, subsets = f"select k from t where k = :k and k < {count}", [{"k": k} for k in range(count)]
        return s3_server.count_requests(store, lambda: Pulls(store, FilesSource(tmp_path), sql, subsets).run())

    requests(10)
    pulled, confirmed = requests(500), requests(500)

    assert confirmed < 10 < pulled < 100
