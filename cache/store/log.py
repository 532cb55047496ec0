"""A numbered log in the store. Of two writers exactly one gets each number, and the other reads its commit.

A fold is a commit that stands for all those before it, which are then deleted. That frees their numbers, so a writer
that was paused may create one of them anew. But the highest number is never deleted, and each commit names the latest
fold. So readers go by the highest commit, and a writer that finds a higher one than its own looks at what it followed.
"""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import xxhash

from sweepfleet.base.record import Record
from sweepfleet.cache.store import DamagedRecordError, MissingFileError, Store, StoreError

_SUFFIX = ".commit"
_WRITERS_REMEMBERED = 1000


class _Header(Record, frozen=True):
    number: int = 0
    fold: int = 0
    """The number of the latest fold, which may be this commit."""
    writers: tuple[str, ...] = ()
    """A token of this commit's writer. In a fold, those of the commits before it come first."""


@dataclass(frozen=True)
class Commit:
    content: bytes
    _header: _Header

    @property
    def number(self) -> int:
        return self._header.number

    @property
    def is_fold(self) -> bool:
        return self._header.fold == self.number


class Log:
    """One reader's and writer's place in the log in `folder`. Threads that share it need a lock."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder = store, folder
        self.number = self._fold = 0
        self._writers: tuple[str, ...] = ()

    @property
    def unfolded(self) -> int:
        """The number of commits since the latest fold."""
        return self.number - self._fold

    def read_on(self) -> list[Commit]:
        """Give the commits that are new. If the first is a fold, it replaces all that was read before.

        A commit that is damaged or missing raises DamagedRecordError.
        """
        # Without `head`, a log that has lost its newest commit would look whole.
        head = self._store.read_bytes(f"{self._folder}/head") or b""
        commits = self._after(self.number, at_least=max(self.number, int(head) if head.isdigit() else 0))
        for commit in commits:
            self._advance(commit._header)
        return commits

    def append(self, content: bytes) -> bool:
        """Commit what follows `number`. False means that another writer came first: read on, and decide again."""
        return self._commit(content, self._fold, ())

    def fold(self, content: bytes) -> bool:
        """Append the whole state as of `number`, and delete the commits that it stands for."""
        if not self._commit(content, self.number + 1, self._writers):
            return False
        # The next fold deletes what this one could not.
        with suppress(StoreError):
            self._store.delete_all([self.path(each) for each in self._listed() if each < self.number])
        return True

    def path(self, number: int) -> str:
        return f"{self._folder}/{number:012}{_SUFFIX}"

    def _commit(self, content: bytes, fold: int, earlier_writers: Sequence[str]) -> bool:
        header = _Header(number=self.number + 1, fold=fold, writers=(*earlier_writers, uuid.uuid4().hex[:16]))
        body = header.model_dump_json().encode() + b"\n" + content
        # A file that was in the way may be gone by the time that the store compares it with this one.
        with suppress(MissingFileError):
            if not self._store.create(self.path(header.number), _checksum(body) + b"\n" + body):
                return False
        if not self._counts(header):
            return False
        self._advance(header)
        with suppress(StoreError):
            self._store.replace(f"{self._folder}/head", str(header.number).encode(), durable=False)
        return True

    def _counts(self, own: _Header) -> bool:
        """Say whether a commit that was just created is part of the log, and did not take a freed number."""
        if max(self._listed(), default=0) == own.number:
            return True
        found = self._after(own.number - 1, at_least=own.number)[0]._header
        if found.number - own.number >= len(found.writers):
            raise StoreError(
                f"This process was paused for so long that it cannot tell whether its last write to "
                f"{self._store.locate(self._folder)} counted. Run the command again."
            )
        return own.writers[-1] in found.writers

    def _after(self, known: int, *, at_least: int) -> list[Commit]:
        """Read until a listing shows nothing newer, since only that proves that no freed number was read."""
        commits: list[Commit] = []
        failed: tuple[int, DamagedRecordError] | None = None
        while (highest := max([at_least, *self._listed()])) > known:
            if failed and failed[0] == highest:
                raise failed[1]
            try:
                [newest] = self._read([highest])
                news = [*self._read(range(max(newest._header.fold, known + 1), highest)), newest]
            except DamagedRecordError as error:
                # A fold may have deleted it just now.
                failed = highest, error
            else:
                commits, known = news if news[0].is_fold else commits + news, highest
        return commits

    def _read(self, numbers: Sequence[int]) -> list[Commit]:
        commits, paths = [], [self.path(each) for each in numbers]
        for number, path, stored in zip(numbers, paths, self._store.read_many(paths), strict=True):
            checksum, _, body = (stored or b"").partition(b"\n")
            line, _, content = body.partition(b"\n")
            if checksum != _checksum(body) or (header := _Header.model_validate_json(line)).number != number:
                raise DamagedRecordError(
                    f"{self._store.locate(path)} is {'missing' if stored is None else 'damaged'}. Restore it from a "
                    "backup. To give up what it and all later commits held, remove them and the file `head` there.",
                    path,
                )
            commits.append(Commit(content, header))
        return commits

    def _advance(self, header: _Header) -> None:
        earlier = () if header.fold == header.number else self._writers
        self.number, self._fold = header.number, header.fold
        self._writers = (*earlier, *header.writers)[-_WRITERS_REMEMBERED:]

    def _listed(self) -> list[int]:
        stems = (name.removesuffix(_SUFFIX) for name in self._store.names(self._folder) if name.endswith(_SUFFIX))
        return [int(stem) for stem in stems if stem.isdecimal()]


def _checksum(body: bytes) -> bytes:
    return xxhash.xxh3_128_hexdigest(body).encode()
