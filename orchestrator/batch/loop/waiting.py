"""The subsets that are ready for a lane.

Small ones go first, many to a block. Of the others the largest goes first, unless another's data is on the lane's node.
The sweeps that a deadline has put behind the forecasts go last, by their rank.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from rpds import HashTrieMap, Queue

from sweepfleet.base.frozen import replace
from sweepfleet.orchestrator.capacity import LaneShape
from sweepfleet.orchestrator.lanes.messages import BLOCK_SECONDS

MAX_BLOCK_SUBSETS = 500
MAX_BLOCK_BYTES = 256 * 2**20

# Each block costs a few files and a commit, so subsets are not shared out more finely than this.
LEAST_BLOCK_SECONDS = 2

K = TypeVar("K")


class Waiter(NamedTuple):
    """Waiters sort by who goes first. Only a small one has `seconds`: what its training is expected to take."""

    rank: tuple[int, ...]
    minus_size: int
    position: int
    checksum: str
    shape: LaneShape
    seconds: float | None = None


@dataclass(frozen=True)
class WaitingLine:
    by_shape: HashTrieMap[LaneShape, tuple[Waiter, ...]] = field(default_factory=HashTrieMap)
    by_checksum: HashTrieMap[str, tuple[Waiter, ...]] = field(default_factory=HashTrieMap)
    small: HashTrieMap[LaneShape, Queue[Waiter]] = field(default_factory=HashTrieMap)

    def __iter__(self) -> Iterator[Waiter]:
        return itertools.chain(*self.small.values(), sorted(itertools.chain(*self.by_shape.values())))

    def __bool__(self) -> bool:
        return bool(self.by_shape or self.small)

    @property
    def has_first_passes(self) -> bool:
        return bool(self.small) or any(not line[0].rank for line in self.by_shape.values())

    def plus(self, waiter: Waiter) -> WaitingLine:
        if waiter.seconds is not None:
            line = self.small.get(waiter.shape, Queue())
            return replace(self, small=self.small.insert(waiter.shape, line.enqueue(waiter)))
        by_shape = _plus(self.by_shape, waiter.shape, waiter)
        return replace(self, by_shape=by_shape, by_checksum=_plus(self.by_checksum, waiter.checksum, waiter))

    def minus(self, *waiters: Waiter) -> WaitingLine:
        by_shape, by_checksum, small = self.by_shape, self.by_checksum, self.small
        leaving: defaultdict[LaneShape, set[int]] = defaultdict(set)
        for waiter in waiters:
            if waiter.seconds is None:
                by_shape = _minus(by_shape, waiter.shape, waiter)
                by_checksum = _minus(by_checksum, waiter.checksum, waiter)
            else:
                leaving[waiter.shape].add(waiter.position)
        for shape, positions in leaving.items():
            line = _without(small[shape], positions)
            small = small.insert(shape, line) if line else small.remove(shape)
        return WaitingLine(by_shape, by_checksum, small)

    def counts(self) -> dict[LaneShape, int]:
        """Largest first."""
        counts = Counter({shape: len(line) for shape, line in self.by_shape.items()})
        counts.update({shape: len(line) for shape, line in self.small.items()})
        return dict(sorted(counts.items(), key=lambda item: (-item[0].total.memory, repr(item[0]))))

    def block_for(self, lane: LaneShape, *, lanes: int, pace: float | None) -> list[Waiter]:
        """Give small subsets for about BLOCK_SECONDS, but leave each of the batch's `lanes` its share.

        `pace` is the time that a subset took in the last block.
        """
        fitting = sorted((shape for shape in self.small if lane.holds(shape)), key=lambda shape: -shape.total.memory)
        share = math.ceil(sum(len(self.small[shape]) for shape in fitting) / lanes)
        most = min(MAX_BLOCK_SUBSETS, max(share, int(LEAST_BLOCK_SECONDS / pace) if pace else 0))
        block: list[Waiter] = []
        seconds, size = 0.0, 0
        for waiter in itertools.chain(*(self.small[shape] for shape in fitting)):
            seconds, size = seconds + max(waiter.seconds or 0, pace or 0), size - waiter.minus_size
            if block and (len(block) == most or seconds > BLOCK_SECONDS or size > MAX_BLOCK_BYTES):
                break
            block.append(waiter)
        return block

    def next_for(
        self, lane: LaneShape, *, here: Collection[str] = (), elsewhere: Collection[str] = ()
    ) -> Waiter | None:
        """`here` and `elsewhere` are the checksums of snapshots on this lane's node, and promised to other lanes."""
        fitting = [line for shape, line in self.by_shape.items() if lane.holds(shape)]
        heads = [waiter for line in fitting for waiter in line[: len(elsewhere) + 1]]
        at_hand = [line[0] for key in here if (line := self.by_checksum.get(key)) and lane.holds(line[0].shape)]
        first = min((waiter.rank for waiter in heads), default=())
        heads, at_hand = ([waiter for waiter in each if waiter.rank == first] for each in (heads, at_hand))
        return min(at_hand or [waiter for waiter in heads if waiter.checksum not in elsewhere] or heads, default=None)

    def last_for(self, lane: LaneShape) -> Waiter | None:
        return max((line[-1] for shape, line in self.by_shape.items() if lane.holds(shape)), default=None)


def _without(line: Queue[Waiter], positions: set[int]) -> Queue[Waiter]:
    """A block leaves from the front, which takes no longer if a whole fleet waits behind it."""
    if all(each.position in positions for each in itertools.islice(line, len(positions))):
        for _ in positions:
            line = line.dequeue()  # type: ignore[call-arg]
        return line
    return Queue(each for each in line if each.position not in positions)


def _plus(lines: HashTrieMap[K, tuple[Waiter, ...]], key: K, waiter: Waiter) -> HashTrieMap[K, tuple[Waiter, ...]]:
    at = bisect.bisect(line := lines.get(key, ()), waiter)
    return lines.insert(key, (*line[:at], waiter, *line[at:]))


def _minus(lines: HashTrieMap[K, tuple[Waiter, ...]], key: K, waiter: Waiter) -> HashTrieMap[K, tuple[Waiter, ...]]:
    at = bisect.bisect_left(line := lines[key], waiter)
    return lines.insert(key, line[:at] + line[at + 1 :]) if len(line) > 1 else lines.remove(key)
