"""The few file operations that a store or a target needs, on a folder and on any other fsspec file system."""

import functools
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO, Protocol

UNFINISHED_PREFIX = ".part-"
# Each read of a larger size would get fresh memory from the kernel, which costs more than the copying.
LOCAL_CHUNK = 2**17

_READS_IN_A_ROW = 8
_PACKS_IN_MEMORY = 8
_DELETES_IN_A_REQUEST = 1000


@dataclass(frozen=True)
class FileInfo:
    path: str
    size: int
    modified: float


class Backend(Protocol):
    """Paths are relative and use "/". A missing folder is empty.

    A missing file is a FileNotFoundError, except that `read_many` gives None for it.
    """

    creates_exclusively: bool
    chunk: int
    """The bytes to ask of a `reader` at a time."""

    def read(self, path: str) -> bytes: ...
    def read_part(self, path: str, offset: int, size: int) -> bytes: ...
    def read_range(self, path: str, offset: int, size: int) -> bytes: ...
    def read_many(self, paths: Sequence[str]) -> list[bytes | None]: ...
    def put(self, path: str, content: bytes, *, exclusive: bool, durable: bool) -> None: ...
    def reader(self, path: str) -> AbstractContextManager[BinaryIO]: ...
    def writer(self, path: str) -> AbstractContextManager[BinaryIO]: ...
    def exists(self, path: str) -> bool: ...
    def names(self, folder: str) -> list[str]: ...
    def walk(self, folder: str) -> list[FileInfo]: ...
    def delete(self, path: str) -> None: ...
    def delete_many(self, paths: Sequence[str]) -> None: ...
    def delete_tree(self, folder: str) -> None: ...
    def reconnect(self) -> None: ...


def _if_there(backend: Backend, path: str) -> bytes | None:
    try:
        return backend.read(path)
    except FileNotFoundError:
        return None


class Folder:
    """A local or network folder. Files are written aside and then linked or renamed, which NFS does atomically."""

    creates_exclusively = True
    chunk = LOCAL_CHUNK

    def __init__(self, root: Path) -> None:
        self._root = root

    def read(self, path: str) -> bytes:
        with open(self._at(path), "rb", buffering=0) as file:
            return file.readall()

    def read_part(self, path: str, offset: int, size: int) -> bytes:
        with open(self._at(path), "rb") as file:
            file.seek(offset)
            return file.read(size)

    read_range = read_part

    def read_many(self, paths: Sequence[str]) -> list[bytes | None]:
        def read_each(share: Sequence[str]) -> list[bytes | None]:
            return [_if_there(self, path) for path in share]

        # Threads hide a network folder's latency, but starting one costs as much as several reads.
        if len(paths) <= _READS_IN_A_ROW:
            return read_each(paths)
        shares = (paths[start : start + _READS_IN_A_ROW] for start in range(0, len(paths), _READS_IN_A_ROW))
        with ThreadPoolExecutor(8) as threads:
            return [content for share in threads.map(read_each, shares) for content in share]

    def put(self, path: str, content: bytes, *, exclusive: bool, durable: bool) -> None:
        with self.writer(path, exclusive=exclusive, durable=durable) as file:
            file.write(content)

    def reader(self, path: str) -> BinaryIO:
        return open(self._at(path), "rb")

    @contextmanager
    def writer(self, path: str, *, exclusive: bool = False, durable: bool = True) -> Iterator[BinaryIO]:
        parent = os.path.dirname(target := self._at(path))
        if not os.path.isdir(parent):
            os.makedirs(parent, exist_ok=True)
        aside = f"{parent}/{UNFINISHED_PREFIX}{uuid.uuid4().hex}"
        try:
            with open(aside, "wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            (os.link if exclusive else os.replace)(aside, target)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(aside)

    def exists(self, path: str) -> bool:
        try:
            os.stat(self._at(path))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(self._at(folder))
        except FileNotFoundError:
            return []

    def walk(self, folder: str) -> list[FileInfo]:
        found = []
        for parent, _, names in os.walk(self._root / folder):
            for file in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):
                    stat = file.stat()
                    found.append(FileInfo(file.relative_to(self._root).as_posix(), stat.st_size, stat.st_mtime))
        return found

    def delete(self, path: str) -> None:
        (self._root / path).unlink()

    def delete_many(self, paths: Sequence[str]) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                os.unlink(self._at(path))

    def delete_tree(self, folder: str) -> None:
        shutil.rmtree(self._root / folder)

    def reconnect(self) -> None:
        pass

    def _at(self, path: str) -> str:
        """Making a Path costs more than most of these operations."""
        return f"{self._root}/{path}"


class Remote:
    """An object store, or anything else that fsspec can reach."""

    chunk = 16 * 2**20

    def __init__(self, url: str) -> None:
        import fsspec

        self._url = url
        self._fs, root = _open(url)
        self._root = root.rstrip("/") + "/"
        # The parts of a pack are read one after another, and a request for each would cost more than the whole pack.
        self._read_pack = functools.lru_cache(_PACKS_IN_MEMORY)(self.read)
        # fsspec's fallback looks first and writes afterwards, which lets two writers both win.
        self.creates_exclusively = self._fs.async_impl or (
            type(self._fs).pipe_file is not fsspec.AbstractFileSystem.pipe_file
        )

    def read(self, path: str) -> bytes:
        return bytes(self._fs.cat_file(self._root + path))

    def read_part(self, path: str, offset: int, size: int) -> bytes:
        return self._read_pack(path)[offset : offset + size]

    def read_range(self, path: str, offset: int, size: int) -> bytes:
        return bytes(self._fs.cat_file(self._root + path, start=offset, end=offset + size))

    def read_many(self, paths: Sequence[str]) -> list[bytes | None]:
        with ThreadPoolExecutor(32) as threads:
            return list(threads.map(functools.partial(_if_there, self), paths))

    def put(self, path: str, content: bytes, *, exclusive: bool, durable: bool) -> None:
        self._fs.pipe_file(self._root + path, content, mode="create" if exclusive else "overwrite")

    def reader(self, path: str) -> BinaryIO:
        file: BinaryIO = self._fs.open(self._root + path, "rb", cache_type="none")
        return file

    @contextmanager
    def writer(self, path: str) -> Iterator[BinaryIO]:
        file = self._fs.open(self._root + path, "wb")
        try:
            yield file
        except BaseException:
            # Closing would commit the part written so far.
            with suppress(Exception):
                file.discard()
            file.closed = True
            raise
        file.close()

    def exists(self, path: str) -> bool:
        try:
            self._fs.info(self._root + path)
        except FileNotFoundError:
            return False
        return True

    def names(self, folder: str) -> list[str]:
        try:
            return [path.rstrip("/").rpartition("/")[2] for path in self._fs.ls(self._root + folder, detail=False)]
        except FileNotFoundError:
            return []

    def walk(self, folder: str) -> list[FileInfo]:
        found = self._fs.find(self._root + folder, detail=True)
        return [
            FileInfo(path.removeprefix(self._root), info["size"], self._modified(path, info))
            for path, info in found.items()
        ]

    def delete(self, path: str) -> None:
        self._fs.rm_file(self._root + path)

    def delete_many(self, paths: Sequence[str]) -> None:
        # rm() would read the brackets and stars in a user's file names as patterns.
        for path in paths:
            with suppress(FileNotFoundError):
                self.delete(path)

    def delete_tree(self, folder: str) -> None:
        self.delete_many([path.removeprefix(self._root) for path in self._fs.find(self._root + folder)])

    def reconnect(self) -> None:
        """A client that found no credentials never looks again, and fsspec would hand out the same one."""
        self._fs.clear_instance_cache()
        self._fs, _ = _open(self._url)

    def _modified(self, path: str, info: dict[str, Any]) -> float:
        moment: datetime = info.get("LastModified") or self._fs.modified(path)
        return moment.timestamp()


class Bucket(Remote):
    """S3, asked in the ways for which s3fs makes one request."""

    def read(self, path: str) -> bytes:
        # By default, s3fs first asks for the size.
        return bytes(self._fs.cat_file(self._root + path, max_concurrency=1))

    def delete_many(self, paths: Sequence[str]) -> None:
        bucket, _, prefix = self._root.partition("/")
        for start in range(0, len(paths), _DELETES_IN_A_REQUEST):
            some = paths[start : start + _DELETES_IN_A_REQUEST]
            keys = {"Objects": [{"Key": prefix + path} for path in some], "Quiet": True}
            # The request succeeds even if some keys were refused. One by one, they raise the reason.
            if self._fs.call_s3("delete_objects", Bucket=bucket, Delete=keys).get("Errors"):
                super().delete_many(some)

    def names(self, folder: str) -> list[str]:
        # ls() answers for a missing folder by listing its whole parent, which has an entry for each subset.
        bucket, _, prefix = f"{self._root}{folder}".rstrip("/").partition("/")
        try:
            found = self._fs.find(bucket, prefix=prefix and f"{prefix}/", maxdepth=1, withdirs=True)
        except FileNotFoundError:
            return []
        return [path.rpartition("/")[2] for path in found if path.rstrip("/") != f"{bucket}/{prefix}".rstrip("/")]


def open_backend(url: str) -> Backend:
    return Bucket(url) if url.startswith(("s3://", "s3a://")) else Remote(url)


def is_refusal(error: Exception) -> bool:
    """Say whether the service answered 401 or 403. Each library words that in its own way."""
    response = getattr(error.__cause__, "response", None)
    from_s3fs = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
    from_gcsfs = 403 if str(error).startswith("Forbidden:") else getattr(error, "code", None)
    return isinstance(error, PermissionError) or (from_s3fs or from_gcsfs) in (401, 403)


def _open(url: str) -> tuple[Any, str]:
    import fsspec

    # A cached listing would hide the files that other processes have written since.
    file_system, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
    return file_system, root
