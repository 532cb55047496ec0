"""Files of any size, which are written as a stream and checked against a checksum."""

import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, BinaryIO, cast

import xxhash

from sweepfleet.base.record import Record

# Turns what a back end raises into a StoreError.
_Faults = Callable[[], AbstractContextManager[None]]


class Blob(Record, frozen=True):
    """A file in the store, under a name that is never used again. With an `offset`, it is one part of a pack."""

    path: str
    size: int
    checksum: str
    offset: int | None = None


class BlobWriter:
    """Opens a blob for writing, afresh each time, and knows its size and checksum afterwards."""

    blob: Blob

    def __init__(self, path: str, opened: Callable[[], AbstractContextManager[BinaryIO]], faults: _Faults) -> None:
        self._path, self._opened, self._faults = path, opened, faults

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self._faults():
            writer = self._opened()
            sink = _ChecksumSink(writer.__enter__(), self._faults)
        try:
            yield cast(BinaryIO, sink)
        except BaseException as error:
            # The producer's own error must pass untouched, so it is kept out of _faults().
            with suppress(Exception):
                writer.__exit__(type(error), error, error.__traceback__)
            raise
        with self._faults():
            writer.__exit__(None, None, None)
        self.blob = Blob(path=self._path, size=sink.tell(), checksum=sink.checksum.hexdigest())


class _ChecksumSink(io.RawIOBase):
    def __init__(self, file: BinaryIO, faults: _Faults) -> None:
        self._file, self._faults, self._size = file, faults, 0
        self.checksum = xxhash.xxh3_128()

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        view = memoryview(content)
        with self._faults():
            self._file.write(view)
        self.checksum.update(view)
        self._size += view.nbytes
        return view.nbytes

    def tell(self) -> int:
        return self._size
