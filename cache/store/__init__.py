"""The store: every lasting fact, in a folder or at any fsspec URL. docs/store.md gives its layout."""

import json
import re
import shutil
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from urllib.parse import urlsplit

import pydantic
import xxhash

from sweepfleet.base.record import Record
from sweepfleet.cache.store.backends import LOCAL_CHUNK, UNFINISHED_PREFIX, Backend, FileInfo, Folder, open_backend
from sweepfleet.cache.store.blobs import Blob, BlobWriter
from sweepfleet.cache.store.errors import (
    DamagedRecordError,
    DiskFullError,
    MissingFileError,
    StoreError,
    TransientStoreError,
    local_disk,
    retrying,
    translated,
)

__all__ = [
    "FORMAT",
    "Blob",
    "BlobWriter",
    "DamagedRecordError",
    "DiskFullError",
    "MissingFileError",
    "Store",
    "StoreError",
    "is_url",
    "local_disk",
]

FORMAT = 3

_FORMAT_FILE = "format.json"


T = TypeVar("T")
R = TypeVar("R", bound=Record)


def is_url(location: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]*(://|::)", location) is not None


@dataclass(frozen=True)
class Store:
    """Reads and writes records and blobs, retrying transient faults for up to `patience` seconds."""

    url: str
    patience: float = 120

    def __post_init__(self) -> None:
        if is_url(self.url) and (urlsplit(self.url).password or urlsplit(self.url).query):
            raise StoreError("The store's URL holds a password or a query. Give credentials in the environment.")

    def __getstate__(self) -> dict[str, Any]:
        return {"url": self.url, "patience": self.patience}

    def initialise(self) -> None:
        """Make the store if it is new, and refuse one that cannot be written safely."""
        impatient = Store(self.url, patience=min(self.patience, 5))
        known = impatient.check_format()
        probe = f"leases/probe-{uuid.uuid4().hex}"
        try:
            exclusive = self._backend.creates_exclusively and impatient.create(probe, b"1")
        except MissingFileError as error:
            raise StoreError(f"The store {self.url} does not exist. Create its bucket, or correct the URL.") from error
        exclusive = exclusive and not impatient.create(probe, b"2")
        impatient.delete(probe)
        if not exclusive:
            raise StoreError(
                f"The store {self.url} cannot create a file exclusively, so two writers could both win. "
                "Use a folder (EFS too), or S3 with conditional writes."
            )
        if not known:
            impatient.raise_format()

    def raise_format(self) -> None:
        """From now on, earlier releases refuse the store."""
        self.replace(_FORMAT_FILE, json.dumps({"format": FORMAT}).encode())

    def check_format(self) -> int:
        """Refuse a store of a newer format. Returns its format, or 0 if there is no store."""
        content = self.read_bytes(_FORMAT_FILE)
        if content is None:
            return 0
        try:
            found = int(json.loads(content)["format"])
        except (ValueError, KeyError, TypeError) as error:
            raise StoreError(f"{self.locate(_FORMAT_FILE)} is not sweepfleet's. Choose another store.") from error
        if found > FORMAT:
            raise StoreError(
                f"The store {self.url} has format {found}, and this sweepfleet reads up to {FORMAT}: "
                "upgrade sweepfleet."
            )
        return found

    def locate(self, path: str) -> str:
        """Give the full path or URL, for people."""
        return f"{self.url.rstrip('/')}/{path}"

    def read(self, path: str, kind: type[R]) -> R | None:
        content = self.read_bytes(path)
        return None if content is None else self._parse(path, content, kind)

    def read_all(
        self, paths: Sequence[str], kind: type[R], damaged: list[DamagedRecordError] | None = None
    ) -> dict[str, R]:
        """Read records side by side, leaving out those that do not exist.

        A damaged record raises its error or, if `damaged` is given, is left out and has its error put there.
        """
        records = {}
        for path, content in zip(paths, self.read_many(paths), strict=True):
            try:
                if content is not None:
                    records[path] = self._parse(path, content, kind)
            except DamagedRecordError as error:
                if damaged is None:
                    raise
                damaged.append(error)
        return records

    def read_folder(self, folder: str, kind: type[R], damaged: list[DamagedRecordError] | None = None) -> list[R]:
        paths = [f"{folder}/{name}" for name in self.names(folder) if name.endswith(".json")]
        return list(self.read_all(paths, kind, damaged).values())

    def read_bytes(self, path: str) -> bytes | None:
        try:
            return self._attempt(lambda: self._backend.read(path))
        except MissingFileError:
            return None

    def read_many(self, paths: Sequence[str]) -> Sequence[bytes | None]:
        return self._attempt(lambda: self._backend.read_many(paths))

    def read_range(self, path: str, offset: int, size: int) -> bytes:
        """Read a part of a large file, unchecked."""
        return self._attempt(lambda: self._backend.read_range(path, offset, size))

    def create(self, path: str, record: Record | bytes, *, durable: bool = True) -> bool:
        """Write a record unless one is there. Say whether the file now holds this very record.

        So writers that must know which of them won each put something of their own in the record.
        """
        content = record if isinstance(record, bytes) else record.model_dump_json().encode()

        def create() -> bool:
            try:
                self._backend.put(path, content, exclusive=True, durable=durable)
            except FileExistsError:
                # If the answer to a write is lost, the client sends it again and meets its own file. NFS does so too.
                return self._backend.read(path) == content
            return True

        return self._attempt(create)

    def replace(self, path: str, content: Record | bytes, *, durable: bool = True) -> None:
        """Write a small file over what is there. Readers see the old or the new, whole."""
        raw = content if isinstance(content, bytes) else content.model_dump_json().encode()
        self._attempt(lambda: self._backend.put(path, raw, exclusive=False, durable=durable))

    def exists(self, path: str) -> bool:
        return self._attempt(lambda: self._backend.exists(path))

    def names(self, folder: str) -> list[str]:
        names = self._attempt(lambda: self._backend.names(folder))
        return sorted(name for name in names if not name.startswith(UNFINISHED_PREFIX))

    def numbers(self, folder: str) -> list[int]:
        """List the numbers of the entries named like 7 or 7.json, in order."""
        stems = (name.removesuffix(".json") for name in self.names(folder))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def walk(self, folder: str) -> list[FileInfo]:
        return self._attempt(lambda: self._backend.walk(folder))

    def delete(self, path: str) -> None:
        with suppress(MissingFileError):
            self._attempt(lambda: self._backend.delete(path))

    def delete_all(self, paths: Sequence[str]) -> None:
        """Delete files in no particular order, with one request for many where the store can."""
        self._attempt(lambda: self._backend.delete_many(paths))

    def delete_tree(self, folder: str) -> None:
        with suppress(MissingFileError):
            self._attempt(lambda: self._backend.delete_tree(folder))

    def write_blob(self, path: str, produce: Callable[[BlobWriter], T]) -> tuple[Blob, T]:
        """Let `produce` stream a blob. It is called again if the store fails meanwhile."""
        for attempt in retrying(self.patience):
            with attempt:
                writer = BlobWriter(path, lambda: self._backend.writer(path), self._faults)
                result = produce(writer)
        return writer.blob, result

    def upload(self, local: Path, path: str) -> Blob:
        def produce(writer: BlobWriter) -> None:
            with local.open("rb") as source, writer.open() as target:
                shutil.copyfileobj(source, target, LOCAL_CHUNK)

        return self.write_blob(path, produce)[0]

    def download(self, blob: Blob, local: Path) -> None:
        """Copy a blob to a local file, checking it against its checksum."""
        if blob.offset is not None:
            content = self.read_blob(blob)
            with local_disk(local):
                local.write_bytes(content)
            return

        def copy(target: BinaryIO) -> str:
            target.seek(0)
            checksum = xxhash.xxh3_128()
            with self._backend.reader(blob.path) as source:
                while chunk := source.read(self._backend.chunk):
                    checksum.update(chunk)
                    with local_disk(local):
                        target.write(chunk)
            return checksum.hexdigest()

        with local_disk(local), local.open("wb") as target:
            checksum = self._attempt(lambda: copy(target))
        self._verify(blob, checksum)

    def read_blob(self, blob: Blob) -> bytes:
        """Read a blob that fits in memory, checking it against its checksum."""
        content = self._attempt(lambda: self._backend.read_part(blob.path, blob.offset or 0, blob.size))
        self._verify(blob, xxhash.xxh3_128_hexdigest(content))
        return content

    def _verify(self, blob: Blob, checksum: str) -> None:
        if checksum != blob.checksum:
            raise MissingFileError(f"{self.locate(blob.path)} is damaged: it does not match its checksum.")

    @cached_property
    def _backend(self) -> Backend:
        location = self.url.removeprefix("file://")
        if not is_url(location):
            return Folder(Path(location))
        try:
            return open_backend(location)
        except (ImportError, ValueError) as error:
            fix = ' Install sweepfleet with its "s3" extra.' if location.startswith("s3") else ""
            raise StoreError(f"The store {self.url} cannot be opened: {error}.{fix}") from error

    def _parse(self, path: str, content: bytes, kind: type[R]) -> R:
        try:
            return kind.model_validate_json(content)
        except pydantic.ValidationError as error:
            raise DamagedRecordError(
                f"{self.locate(path)} is damaged. Restore it from a backup, or remove it.", path
            ) from error

    def _attempt(self, operation: Callable[[], T]) -> T:
        # Setting up retries costs more than reading a small file, so it waits for the first fault.
        try:
            with self._faults():
                return operation()
        except TransientStoreError as error:
            first = [error]

        def again() -> T:
            if first:
                raise first.pop()
            with self._faults():
                return operation()

        return retrying(self.patience)(again)

    def _faults(self) -> AbstractContextManager[None]:
        return translated(self.url, lambda: self._backend.reconnect())
