"""Groups failures by cause, so that one fault in 300 subsets is read once."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sweepfleet.base.values import Scalar
from sweepfleet.orchestrator.journal.models import Failure

FailedSubset = tuple[Mapping[str, Scalar], Failure]


@dataclass(frozen=True)
class Cause:
    subsets: list[FailedSubset]

    @property
    def example(self) -> Failure:
        return self.subsets[0][1]

    @property
    def headline(self) -> str:
        return self.example.summary.partition("\n")[0]


def by_cause(failures: Iterable[FailedSubset]) -> list[Cause]:
    """The commonest first. Messages that differ only in numbers, or in naming their own subset, have one cause."""
    readings = [((subset, failure), (failure.cause, _cause_without(subset, failure))) for subset, failure in failures]
    counts = Counter(cause for _, causes in readings for cause in set(causes))
    groups = defaultdict(list)
    for failed, causes in readings:
        # A key may be an ordinary word of the message, so it is left out only where that finds more company.
        groups[max(causes, key=counts.__getitem__)].append(failed)
    return [Cause(group) for group in sorted(groups.values(), key=len, reverse=True)]


def _cause_without(subset: Mapping[str, Scalar], failure: Failure) -> str:
    message = failure.message
    for value in subset.values():
        if isinstance(value, str) and value and value in message:
            message = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "KEY", message)
    return Failure(kind=failure.kind, message=message).cause
