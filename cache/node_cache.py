"""The node cache: local copies of blobs, shared by every process on a node.

An entry is a folder named after its blob's checksum. Its users hold a shared lock on it, which the kernel drops when
they die; eviction needs the exclusive lock, so it never takes what is in use.

Measuring every entry costs as much as a small task. So a tally beside the cache has an upper bound on its bytes, and
the entries are measured only when that passes the limit, or when they are too many.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from sweepfleet.base.errors import SweepfleetError
from sweepfleet.base.units import format_size
from sweepfleet.cache.store import Blob, DiskFullError, Store, local_disk
from sweepfleet.cache.store.backends import LOCAL_CHUNK

_PARTIAL = ".partial"
_CHECKSUM = ".checksum"
_TALLY_BYTES = 8
# Each use of the cache lists its entries, so thousands of tiny ones would slow it.
_MAX_ENTRIES = 256


def node_folder(configured: Path | None) -> Path:
    """Give this node's folder for cached data and scratch files."""
    folder = configured or Path(tempfile.gettempdir(), f"sweepfleet-{os.getuid()}")
    try:
        with local_disk(folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SweepfleetError(f"{folder} cannot be made: {error.strerror}. Set cluster.node_dir.") from error
    # Code and pickles are loaded from here, so a folder that someone else planted in /tmp will not do.
    if not configured and folder.lstat().st_uid != os.getuid():
        raise SweepfleetError(f"{folder} belongs to another user. Set cluster.node_dir to a folder of your own.")
    return folder


@contextmanager
def locked(folder: Path, mode: int) -> Iterator[None]:
    """Make a folder if need be, and hold a flock on it. With LOCK_NB, a taken lock is a BlockingIOError."""
    while True:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
        except FileNotFoundError:
            folder.mkdir(parents=True, exist_ok=True)
            continue
        try:
            fcntl.flock(descriptor, mode)
            # Whoever held the lock before may have removed the folder.
            if _still_at(folder, descriptor):
                yield
                return
        finally:
            os.close(descriptor)


def remove_if_unused(folder: Path) -> bool:
    with suppress(BlockingIOError), locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        shutil.rmtree(folder, ignore_errors=True)
        return True
    return False


@dataclass(frozen=True)
class NodeCache:
    root: Path
    limit: int | None = None

    @contextmanager
    def held(self, store: Store, blob: Blob, suffix: str) -> Iterator[Path]:
        """Give a checked local copy of a blob, which is not evicted before the block ends."""
        entry = self.root / blob.checksum
        copy = entry / f"blob{suffix}"
        with ExitStack() as stack:
            with local_disk(entry):
                self.root.mkdir(parents=True, exist_ok=True)
                stack.callback(self.make_room, 0)
                stack.enter_context(locked(entry, fcntl.LOCK_SH))
                os.utime(entry)
                with _writing(entry):
                    for file in entry.glob(f"*{_CHECKSUM}"):
                        _drop_if_damaged(file.with_suffix(""), file.read_text())
                    _drop_if_damaged(copy, blob.checksum)
                    if not copy.exists():
                        self._add(copy, blob.size, lambda partial: store.download(blob, partial))
            yield copy

    def derived(self, copy: Path, suffix: str, size: int, write: Callable[[Path], None]) -> Path:
        """Give another form of a copy that is held. It is written once, and evicted with the copy."""
        file = copy.with_suffix(suffix)
        checksum = file.with_name(file.name + _CHECKSUM)
        with local_disk(file), _writing(copy.parent):
            if not (file.exists() and checksum.exists()):
                self._add(file, size, write)
                checksum.write_text(_checksum(file))
        return file

    def checksums(self) -> frozenset[str]:
        """Give the checksums of the blobs that are here, or on their way."""
        try:
            return frozenset(os.listdir(self.root))
        except FileNotFoundError:
            return frozenset()

    def evict_unused(self) -> int:
        """Evict every entry that is not in use, and give the bytes that this freed."""
        if not self.root.is_dir():
            return 0
        with locked(self.root, fcntl.LOCK_EX):
            self._tally.unlink(missing_ok=True)
            return sum(size for _, size, entry in self._entries() if remove_if_unused(entry))

    def make_room(self, size: int) -> bool:
        """Evict the least recently used entries until `size` more bytes fit, or all that is left is in use."""
        with locked(self.root, fcntl.LOCK_EX):
            return self._make_room(size, self._used())

    def _add(self, file: Path, size: int, write: Callable[[Path], None]) -> None:
        partial = file.with_suffix(_PARTIAL)
        # An empty file of the full size books the room against other processes.
        booking = file.with_suffix(".booked")
        booking.unlink(missing_ok=True)
        try:
            with locked(self.root, fcntl.LOCK_EX):
                self._require_room(size + _size(file.parent), self._limit(used := self._used()))
                self._note(used + size)
                with booking.open("wb") as booked:
                    booked.truncate(size)
                self._make_room(0, used + size)
            write(partial)
            partial.chmod(0o444)
            with locked(self.root, fcntl.LOCK_EX):
                self._note(self._used() + max(0, partial.stat().st_size - size))
                partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
            booking.unlink(missing_ok=True)

    def _require_room(self, needed: int, limit: int) -> None:
        if needed > limit and self.limit is None:
            raise DiskFullError(
                f"This subset needs {format_size(needed)} on its node, but the disk of {self.root} has only "
                f"{format_size(limit)} for the node cache, which takes half of the room. Free some, raise "
                "limits.node_cache, or set cluster.node_dir to a larger disk."
            )
        if needed > limit:
            raise SweepfleetError(
                f"This subset needs {format_size(needed)} on its node, but the node cache holds "
                f"{format_size(limit)}. Raise limits.node_cache, or set cluster.node_dir to a larger disk."
            )

    def _limit(self, used: int) -> int:
        return (shutil.disk_usage(self.root).free + used) // 2 if self.limit is None else self.limit

    def _entries(self) -> list[tuple[float, int, Path]]:
        entries = []
        for entry in self.root.iterdir():
            with suppress(FileNotFoundError):
                entries.append((entry.stat().st_mtime, _size(entry), entry))
        return sorted(entries)

    # The callers of these hold the lock on the root.

    def _make_room(self, size: int, used: int) -> bool:
        is_crowded = len(self.checksums()) > _MAX_ENTRIES
        if used + size <= self._limit(used) and not is_crowded:
            return True
        entries = self._entries()
        used = sum(size for _, size, _ in entries)
        limit, surplus = self._limit(used), len(entries) - _MAX_ENTRIES // 2 if is_crowded else 0
        for position, (_, entry_size, entry) in enumerate(entries):
            if used + size <= limit and position >= surplus:
                break
            if remove_if_unused(entry):
                used -= entry_size
        self._note(used)
        return used + size <= limit

    @property
    def _tally(self) -> Path:
        return self.root.with_name(f"{self.root.name}.tally")

    def _used(self) -> int:
        with suppress(FileNotFoundError):
            if len(noted := self._tally.read_bytes()) == _TALLY_BYTES:
                return int.from_bytes(noted)
        return sum(size for _, size, _ in self._entries())

    def _note(self, used: int) -> None:
        """Write in place, which needs no more room on the disk. Without a tally, the entries are measured."""
        try:
            with open(os.open(self._tally, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as tally:
                tally.write(used.to_bytes(_TALLY_BYTES))
        except OSError:
            self._tally.unlink(missing_ok=True)


def _writing(entry: Path) -> AbstractContextManager[None]:
    return locked(entry / "writer", fcntl.LOCK_EX)


def _still_at(folder: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(folder.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _size(entry: Path) -> int:
    size = 0
    for file in os.scandir(entry):
        with suppress(FileNotFoundError):
            size += file.stat().st_size if file.is_file() and not file.name.endswith((_PARTIAL, _CHECKSUM)) else 0
    return size


def _checksum(file: Path) -> str:
    checksum = xxhash.xxh3_128()
    with file.open("rb") as source:
        while chunk := source.read(LOCAL_CHUNK):
            checksum.update(chunk)
    return checksum.hexdigest()


def _drop_if_damaged(file: Path, checksum: str) -> None:
    if file.exists() and _checksum(file) != checksum:
        file.unlink()
