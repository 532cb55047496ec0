"""Leases in the store: one holder at a time, over all processes and clusters.

A lease is a folder of numbered claims, and the highest number holds it. The holder rewrites its claim as a heartbeat.
A waiter times that heartbeat on its own clock, so clocks need not agree, and claims the next number once it stalls.

A paused holder may wake up and go on, so a lease only saves work. What keeps results right is that every result is
committed by an exclusive create.
"""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sweepfleet.base.errors import CancelledError
from sweepfleet.base.processes import Process
from sweepfleet.base.record import Record
from sweepfleet.cache.store import Store, StoreError

STALL_SECONDS = 30.0


class _LeaseRecord(Record, frozen=True):
    token: str
    holder: Process
    stall: float
    beat: int = 0
    released: bool = False


class Lease:
    """One contender for a named lease. Keep it between tries: it remembers how long the holder has been silent."""

    def __init__(self, store: Store, name: str, *, stall: float = STALL_SECONDS) -> None:
        self._store, self.folder, self._stall = store, f"leases/{name}", stall
        self._watched: tuple[object, float] = (None, 0.0)
        self._release = threading.Event()
        self._heartbeat: threading.Thread | None = None

    def is_free(self) -> bool:
        numbers = self._store.numbers(self.folder)
        return not numbers or self._is_over(numbers[-1])

    def try_acquire(self) -> bool:
        numbers = self._store.numbers(self.folder)
        if numbers and not self._is_over(numbers[-1]):
            return False
        number = max(numbers, default=0) + 1
        claim = _LeaseRecord(token=uuid.uuid4().hex, holder=Process.current(), stall=self._stall)
        if not self._store.create(self._path(number), claim, durable=False):
            return False
        # Old claims are deleted, so a contender that was paused just now may have made one of them anew.
        if not self._is_highest(number):
            return False
        self._release = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, args=(number, claim, numbers), daemon=True)
        self._heartbeat.start()
        return True

    def release(self) -> None:
        if self._heartbeat:
            self._release.set()
            # With the store unreachable, the claim just stalls.
            self._heartbeat.join(timeout=5)
            self._heartbeat = None

    @contextmanager
    def held(self, cancel: threading.Event) -> Iterator[None]:
        _wait_for(self.try_acquire, cancel)
        try:
            yield
        finally:
            self.release()

    def _path(self, number: int) -> str:
        return f"{self.folder}/{number}.json"

    def _is_highest(self, number: int) -> bool:
        return max(self._store.numbers(self.folder), default=number) == number

    def _is_over(self, number: int) -> bool:
        content = self._store.read_bytes(self._path(number))
        stall = self._stall
        # Claims are not flushed to disk, so a power cut may leave an empty one. It stalls like any other.
        with suppress(ValueError):
            claim = _LeaseRecord.model_validate_json(content or b"")
            if claim.released or claim.holder.known_dead():
                return True
            stall = claim.stall
        if self._watched[0] != (number, content):
            self._watched = ((number, content), time.monotonic())
        return time.monotonic() - self._watched[1] > stall

    def _beat(self, number: int, claim: _LeaseRecord, earlier: list[int]) -> None:
        with suppress(StoreError):
            for old in earlier:
                self._store.delete(self._path(old))
        while not self._release.wait(self._stall / 6):
            with suppress(StoreError):
                if not self._is_highest(number):
                    return
                claim = claim.model_copy(update={"beat": claim.beat + 1})
                self._store.replace(self._path(number), claim, durable=False)
        with suppress(StoreError):
            self._store.replace(self._path(number), claim.model_copy(update={"released": True}), durable=False)


class Slots:
    """At most `count` holders at once, over all users of the store."""

    def __init__(self, store: Store, name: str, count: int, *, stall: float = STALL_SECONDS) -> None:
        self._store, self._name, self._count, self._stall = store, name, count, stall
        self._one_contender = threading.Lock()

    @contextmanager
    def held(self, cancel: threading.Event) -> Iterator[None]:
        slots = [self._lease(str(index)) for index in range(self._count)]
        try:
            # Only the holder of "next" may take a slot. Without it, a batch that frees one would take it again at
            # once, and a backfill would wait for all of that batch's pulls.
            with self._one_contender, self._lease("next").held(cancel):
                _wait_for(lambda: any(slot.try_acquire() for slot in slots), cancel)
            yield
        finally:
            for slot in slots:
                slot.release()

    def _lease(self, name: str) -> Lease:
        return Lease(self._store, f"{self._name}/{name}", stall=self._stall)


def _wait_for(acquired: Callable[[], bool], cancel: threading.Event) -> None:
    pause = 0.01
    while not cancel.is_set():
        if acquired():
            return
        cancel.wait(pause)
        pause = min(pause * 1.5, 0.5)
    raise CancelledError
