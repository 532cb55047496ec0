"""What a lane costs for an hour."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sweepfleet.base.errors import SweepfleetError, did_you_mean
from sweepfleet.orchestrator.capacity.cluster_file import read_cluster_file
from sweepfleet.orchestrator.capacity.shapes import THIS_MACHINE, LaneShape, NodeType
from sweepfleet.orchestrator.fleet.settings import ClusterSettings
from sweepfleet.orchestrator.journal.cost import CostUnit


@dataclass(frozen=True)
class Prices:
    """Each node type's price for an hour. With none, every node costs 1, so that costs are in node-hours."""

    by_type: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: ClusterSettings, types: Sequence[NodeType]) -> "Prices":
        """Refuse prices that name a type which the cluster's config lacks, or that leave out one of `types`."""
        given, names = settings.prices, list(dict.fromkeys(kind.name for kind in types if kind.known))
        if not given or (settings.config and names == [THIS_MACHINE] and THIS_MACHINE not in given):
            # The prices are those of a cluster that this batch does not use.
            return cls()
        declared = [kind.name for kind in read_cluster_file(settings.config).types] if settings.config else []
        unknown = [name for name in given if name not in (*names, *declared, THIS_MACHINE)]
        missing = [name for name in names if name not in given]
        # Without a config, a price may be for a type that has no node at the moment.
        if unknown and (settings.config or missing):
            cause = f'names "{unknown[0]}", which is no node type here.{did_you_mean(unknown[0], names)}'
        elif missing:
            cause = f'has no price for the node type "{missing[0]}".'
        else:
            return cls(given)
        example = "\n".join(["[cluster.prices]", *(f'"{name}" = {given.get(name, 1.25)}' for name in names)])
        raise SweepfleetError(f"[cluster.prices] {cause} Give each type's price for an hour, like this:\n{example}")

    @property
    def unit(self) -> CostUnit:
        return "currency" if self.by_type else "node-hours"

    @property
    def highest(self) -> float:
        return max(self.by_type.values(), default=1)

    def lacks(self, kind: NodeType) -> bool:
        return bool(self.by_type) and kind.name not in self.by_type

    def rate(self, lane: LaneShape, kind: NodeType) -> float:
        """A type that has joined since the prices were checked gets the highest, since the night must go on."""
        return lane.share_of(kind) * self.by_type.get(kind.name, self.highest)
