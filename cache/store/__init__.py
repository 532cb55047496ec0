"""The store: every lasting fact, in a folder or at any fsspec URL. docs/store.md gives its layout."""

import errno
import io
import json
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast
from urllib.parse import urlsplit

import pydantic
import tenacity
import xxhash

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.record import Record
from sweepfleet.cache.store.backends import (
    LOCAL_CHUNK,
    UNFINISHED_PREFIX,
    Backend,
    Bucket,
    FileInfo,
    Folder,
    Remote,
    is_refusal,
)

FORMAT = 3

_FORMAT_FILE = "format.json"
_CREDENTIAL_LOOKUPS = 4
_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_LASTING = _FULL | {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EINVAL, errno.EOPNOTSUPP}


class Blob(Record, frozen=True):
    """A file in the store, under a name that is never used again. With an `offset`, it is one part of a pack."""

    path: str
    size: int
    checksum: str
    offset: int | None = None


class StoreError(SweepfleetError):
    """The store cannot be read or written."""


class MissingFileError(StoreError):
    """A file that a record points to is gone or damaged."""


class DamagedRecordError(StoreError):
    """A record cannot be parsed. `path` is its place within the store."""

    def __init__(self, message: str, path: str) -> None:
        super().__init__(message)
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.path)


class DiskFullError(SweepfleetError):
    """A node's own disk has no room. That is a fault of the machine, not of the store or of the user's code."""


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
        try:
            return self._attempt(lambda: self._backend.read_many(paths))
        except MissingFileError:
            return [self.read_bytes(path) for path in paths]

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

    def write_blob(self, path: str, produce: Callable[["BlobWriter"], T]) -> tuple[Blob, T]:
        """Let `produce` stream a blob. It is called again if the store fails meanwhile."""
        for attempt in self._retrying():
            with attempt:
                writer = BlobWriter(self, path)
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
            return Bucket(location) if location.startswith(("s3://", "s3a://")) else Remote(location)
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
        except _TransientStoreError as error:
            first = [error]

        def again() -> T:
            if first:
                raise first.pop()
            with self._faults():
                return operation()

        return self._retrying()(again)

    def _retrying(self) -> tenacity.Retrying:
        def gives_up(state: tenacity.RetryCallState) -> bool:
            # A lookup that timed out looks like having no credentials, and whoever has none should hear it soon.
            lacks_credentials = state.outcome and isinstance(state.outcome.exception(), _NoCredentialsError)
            if lacks_credentials and state.attempt_number >= _CREDENTIAL_LOOKUPS:
                return True
            # Time spent inside the attempts does not count: a pull may fail in its fifteenth minute.
            return state.idle_for >= self.patience

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TransientStoreError),
            stop=gives_up,
            wait=tenacity.wait_exponential(multiplier=0.1, max=5),
            reraise=True,
        )

    @contextmanager
    def _faults(self) -> Iterator[None]:
        """Turn whatever a backend raises into a StoreError that says whether trying again can help."""
        try:
            yield
        except SweepfleetError:
            raise
        except FileNotFoundError as error:
            raise MissingFileError(f"A file is missing from the store {self.url}: {error}") from error
        except Exception as error:
            number = getattr(error, "errno", None)
            if number in _FULL:
                raise StoreError(
                    f"The store {self.url} has no space left. Free some (`sweepfleet gc`) and run again."
                ) from error
            if "Credentials" in type(error).__name__:
                self._backend.reconnect()
                raise _NoCredentialsError(
                    f"No credentials were found for the store {self.url}: {error}. "
                    "Set them in the environment, or give this machine an instance profile."
                ) from error
            if number in _LASTING or is_refusal(error):
                raise StoreError(
                    f"The store {self.url} refused: {error}. Check its path, and the right to read and write there."
                ) from error
            raise _TransientStoreError(
                f"The store {self.url} cannot be reached: {error}. Run again once it is back; nothing is lost."
            ) from error


class _TransientStoreError(StoreError):
    """A fault of the store that may pass."""


class _NoCredentialsError(_TransientStoreError):
    """The lookup of credentials found none, perhaps because it timed out."""


class BlobWriter:
    """Opens a blob for writing, afresh each time, and knows its size and checksum afterwards."""

    blob: Blob

    def __init__(self, store: Store, path: str) -> None:
        self._store, self._path = store, path

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self._store._faults():
            writer = self._store._backend.writer(self._path)
            sink = _ChecksumSink(writer.__enter__(), self._store)
        try:
            yield cast(BinaryIO, sink)
        except BaseException as error:
            # The producer's own error must pass untouched, so it is kept out of _faults().
            with suppress(Exception):
                writer.__exit__(type(error), error, error.__traceback__)
            raise
        with self._store._faults():
            writer.__exit__(None, None, None)
        self.blob = Blob(path=self._path, size=sink.tell(), checksum=sink.checksum.hexdigest())


class _ChecksumSink(io.RawIOBase):
    def __init__(self, file: BinaryIO, store: Store) -> None:
        self._file, self._store, self._size = file, store, 0
        self.checksum = xxhash.xxh3_128()

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        view = memoryview(content)
        with self._store._faults():
            self._file.write(view)
        self.checksum.update(view)
        self._size += view.nbytes
        return view.nbytes

    def tell(self) -> int:
        return self._size


@contextmanager
def local_disk(path: Path) -> Iterator[None]:
    """Name a full local disk as such, so that it is not taken for a fault of the store."""
    try:
        yield
    except OSError as error:
        if error.errno not in _FULL:
            raise
        raise DiskFullError(
            f"The disk of {path.parent} has no space left. Free some, lower limits.node_cache, "
            "or set cluster.node_dir to a larger disk."
        ) from error
