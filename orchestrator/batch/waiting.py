"""The subsets that are ready for a lane. The largest goes first, unless another's data is on the lane's node."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from rpds import HashTrieMap

from sweepfleet.orchestrator.capacity import LaneShape

K = TypeVar("K")


class Waiter(NamedTuple):
    """Waiters sort by who goes first."""

    minus_size: int
    position: int
    checksum: str
    shape: LaneShape


@dataclass(frozen=True)
class WaitingLine:
    by_shape: HashTrieMap[LaneShape, tuple[Waiter, ...]] = field(default_factory=HashTrieMap)
    by_checksum: HashTrieMap[str, tuple[Waiter, ...]] = field(default_factory=HashTrieMap)

    def __iter__(self) -> Iterator[Waiter]:
        return iter(sorted(waiter for line in self.by_shape.values() for waiter in line))

    def __bool__(self) -> bool:
        return bool(self.by_shape)

    def plus(self, waiter: Waiter) -> WaitingLine:
        return WaitingLine(_plus(self.by_shape, waiter.shape, waiter), _plus(self.by_checksum, waiter.checksum, waiter))

    def minus(self, waiter: Waiter) -> WaitingLine:
        by_shape = _minus(self.by_shape, waiter.shape, waiter)
        return WaitingLine(by_shape, _minus(self.by_checksum, waiter.checksum, waiter))

    def counts(self) -> dict[LaneShape, int]:
        """Largest first."""
        lines = sorted(self.by_shape.values(), key=lambda line: (-line[0].shape.total.memory, line[0]))
        return {line[0].shape: len(line) for line in lines}

    def next_for(
        self, lane: LaneShape, *, here: Collection[str] = (), elsewhere: Collection[str] = ()
    ) -> Waiter | None:
        """`here` and `elsewhere` are the checksums of snapshots on this lane's node, and promised to other lanes."""
        fitting = [line for shape, line in self.by_shape.items() if lane.holds(shape)]
        heads = [waiter for line in fitting for waiter in line[: len(elsewhere) + 1]]
        at_hand = [line[0] for key in here if (line := self.by_checksum.get(key)) and lane.holds(line[0].shape)]
        return min(at_hand or [waiter for waiter in heads if waiter.checksum not in elsewhere] or heads, default=None)


def _plus(lines: HashTrieMap[K, tuple[Waiter, ...]], key: K, waiter: Waiter) -> HashTrieMap[K, tuple[Waiter, ...]]:
    at = bisect.bisect(line := lines.get(key, ()), waiter)
    return lines.insert(key, (*line[:at], waiter, *line[at:]))


def _minus(lines: HashTrieMap[K, tuple[Waiter, ...]], key: K, waiter: Waiter) -> HashTrieMap[K, tuple[Waiter, ...]]:
    at = bisect.bisect_left(line := lines[key], waiter)
    return lines.insert(key, line[:at] + line[at + 1 :]) if len(line) > 1 else lines.remove(key)
