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
        if len(self._content) + len(content) > MAX_PACK_BYTES:
            self.flush()
        checksum, offset = xxhash.xxh3_128_hexdigest(content), len(self._content)
        self._content += content
        self._is_used = True
        return Blob(path=self._path, size=len(content), checksum=checksum, offset=offset)

    def flush(self) -> None:
        if self._is_used:
            self._store.replace(self._path, bytes(self._content))
            self._begin()

    def _begin(self) -> None:
        self._path, self._content, self._is_used = f"{self._folder}/{uuid.uuid4().hex}.pack", bytearray(), False
