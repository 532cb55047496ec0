"""Packs: many small blobs in one file, because a file for each would cost more than its bytes do."""

import uuid

import xxhash

from sweepfleet.cache.store import Blob, Store

# A larger blob gets a file of its own. A reader on S3 fetches a whole pack, so packs stay small too.
MAX_PART_BYTES = 2**20
MAX_PACK_BYTES = 8 * 2**20


class Packer:
    """Gathers blobs into packs in `folder`. No record may point to one of them until `flush` has returned."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder = store, folder
        self._begin()

    def add(self, content: bytes) -> Blob:
        if self._size + len(content) > MAX_PACK_BYTES:
            self.flush()
        blob = Blob(path=self._path, size=len(content), checksum=xxhash.xxh3_128_hexdigest(content), offset=self._size)
        self._parts.append(content)
        self._size += len(content)
        return blob

    def flush(self) -> None:
        if self._parts:
            self._store.replace(self._path, b"".join(self._parts))
            self._begin()

    def _begin(self) -> None:
        self._path, self._parts, self._size = f"{self._folder}/{uuid.uuid4().hex}.pack", list[bytes](), 0
