"""Files that several processes replace, each only if the file is still the one that it read."""

import fcntl
import os
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import tenacity
import xxhash

from sweepfleet.cache.store import is_url
from sweepfleet.cache.store.backends import open_backend

_LOCK_PATIENCE = 60  # seconds
_ABANDONED_AFTER = 3600  # seconds
_LARGEST_PUT = 5 * 2**30


class VersionedFiles(ABC):
    """The files directly in one folder. Reading a missing one raises FileNotFoundError."""

    @abstractmethod
    def read(self, name: str) -> tuple[bytes, str]:
        """Give a file's content and its version."""

    @abstractmethod
    def read_end(self, name: str, size: int) -> bytes:
        """Give a file's last bytes, or all of a shorter one."""

    @abstractmethod
    def swap(self, name: str, content: bytes, version: str | None) -> bool:
        """Write a file whole, and say so, if it still has this version. With None, it must not exist."""

    @abstractmethod
    def names(self, prefix: str) -> list[str]: ...

    @abstractmethod
    def delete(self, name: str) -> None: ...

    def tidy(self) -> None:  # noqa: B027
        """Clear away what killed writers left."""


def open_versioned(location: str) -> VersionedFiles:
    location = location.removeprefix("file://")
    if not is_url(location):
        return VersionedFolder(Path(os.path.realpath(location)))
    return _VersionedBucket(location) if location.startswith(("s3://", "s3a://")) else _VersionedRemote(location)


class VersionedFolder(VersionedFiles):
    def __init__(self, folder: Path) -> None:
        # polars reads hidden files too, so unfinished ones lie beside the folder and not in it.
        self._folder, self.aside = folder, folder.parent / f".{folder.name[:50]}.unfinished"

    def read(self, name: str) -> tuple[bytes, str]:
        content = (self._folder / name).read_bytes()
        return content, xxhash.xxh3_128_hexdigest(content)

    def read_end(self, name: str, size: int) -> bytes:
        with (self._folder / name).open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - size))
            return file.read()

    def swap(self, name: str, content: bytes, version: str | None) -> bool:
        for folder in (self._folder, self.aside):
            folder.mkdir(parents=True, exist_ok=True)
        unfinished = self.aside / f".part-{uuid.uuid4().hex}"
        try:
            with unfinished.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if version is None:
                os.link(unfinished, self._folder / name)
                return True
            with self._locked():
                if is_unchanged := self.read(name)[1] == version:
                    unfinished.replace(self._folder / name)
                return is_unchanged
        except (FileExistsError, FileNotFoundError):
            return False
        finally:
            unfinished.unlink(missing_ok=True)

    def names(self, prefix: str) -> list[str]:
        try:
            return [name for name in os.listdir(self._folder) if name.startswith(prefix)]  # noqa: PTH208
        except FileNotFoundError:
            return []

    def delete(self, name: str) -> None:
        (self._folder / name).unlink()

    def tidy(self) -> None:
        with suppress(OSError):
            for file in self.aside.glob(".part-*"):
                if file.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                    file.unlink()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The system frees the lock of a process that is killed, also on NFS."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(BlockingIOError),
            stop=tenacity.stop_after_delay(_LOCK_PATIENCE),
            wait=tenacity.wait_exponential(multiplier=0.001, max=0.1),
            reraise=True,
        )
        path = self.aside / "lock"
        # Only NFS needs it open for writing, and the file may be another user's.
        with path.open("rb" if path.exists() and not os.access(path, os.W_OK) else "ab") as lock:
            try:
                retrying(fcntl.flock, lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TimeoutError(f"a process that is stopped or hangs holds the lock on {path}") from None
            yield


class _VersionedRemote(VersionedFiles):
    """fsspec has no conditional overwrite, so here another writer can come between the comparison and the write."""

    def __init__(self, url: str) -> None:
        self._files = open_backend(url)
        if not self._files.creates_exclusively:
            raise ValueError("it cannot create a file exclusively")

    def read(self, name: str) -> tuple[bytes, str]:
        content = self._files.read(name)
        return content, xxhash.xxh3_128_hexdigest(content)

    def read_end(self, name: str, size: int) -> bytes:
        return self._files.read(name)[-size:]

    def swap(self, name: str, content: bytes, version: str | None) -> bool:
        try:
            if version is not None and self.read(name)[1] != version:
                return False
            self._files.put(name, content, exclusive=version is None, durable=True)
        except (FileExistsError, FileNotFoundError):
            return False
        return True

    def names(self, prefix: str) -> list[str]:
        return [name for name in self._files.names("") if name.startswith(prefix)]

    def delete(self, name: str) -> None:
        self._files.delete(name)


class _VersionedBucket(VersionedFiles):
    """S3, where the version is the ETag. Each operation is one request."""

    def __init__(self, url: str) -> None:
        import fsspec

        self._fs, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        self._bucket, _, self._prefix = f"{root.rstrip('/')}/".partition("/")

    def read(self, name: str, **options: str) -> tuple[bytes, str]:
        from fsspec.asyn import sync

        answer = self._fs.call_s3("get_object", Bucket=self._bucket, Key=self._prefix + name, **options)
        return sync(self._fs.loop, answer["Body"].read), answer["ETag"]

    def read_end(self, name: str, size: int) -> bytes:
        return self.read(name, Range=f"bytes=-{size}")[0]

    def swap(self, name: str, content: bytes, version: str | None) -> bool:
        if len(content) >= _LARGEST_PUT:
            raise ValueError("S3 takes at most 5 GB in one write")
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            self._fs.call_s3("put_object", Bucket=self._bucket, Key=self._prefix + name, Body=content, **condition)
        except OSError as error:
            code = (getattr(error.__cause__, "response", None) or {}).get("Error", {}).get("Code")
            if code in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                return False
            raise
        return True

    def names(self, prefix: str) -> list[str]:
        found, more = list[str](), dict[str, str]()
        while True:
            page = self._fs.call_s3(
                "list_objects_v2", Bucket=self._bucket, Prefix=self._prefix + prefix, Delimiter="/", **more
            )
            found += [
                each.get("Key") or each["Prefix"] for each in page.get("Contents", []) + page.get("CommonPrefixes", [])
            ]
            if not page.get("IsTruncated"):
                return [path.removeprefix(self._prefix) for path in found if path != self._prefix]
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def delete(self, name: str) -> None:
        self._fs.rm_file(f"{self._bucket}/{self._prefix}{name}")
