"""Which lanes a batch may hold: one pure function.

Running sweeps stay where they are. All the other room is dealt out one lane at a time, each to the batch that ranks
first. Only the asking batch's part of that deal is acted on; the others' parts keep their room free until they ask.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sweepfleet.cache.units import counted
from sweepfleet.orchestrator.capacity.claims import Grant, HeldLane, Node, Opening, Standing
from sweepfleet.orchestrator.capacity.floor import Coming, Floor, Site
from sweepfleet.orchestrator.capacity.planner import describe
from sweepfleet.orchestrator.capacity.ranking import Load, Rank, rank_of, size_of_cluster
from sweepfleet.orchestrator.capacity.shapes import LaneShape


def decide(batch: str, standings: Sequence[Standing], nodes: Sequence[Node], ids: Iterator[str]) -> Grant:
    """Say which lanes `batch` opens and gives back, and why it gets no more. New lanes are named from `ids`."""
    claim = next(standing.claim for standing in standings if standing.claim.batch == batch)
    if not claim.wanted and all(lane.busy and lane.node for lane in claim.held):
        return Grant()
    return _Deal(batch, standings, nodes, ids).grant()


@dataclass(eq=False)
class _Player:
    """One batch during a deal."""

    standing: Standing
    wants: dict[LaneShape, int]
    load: Load
    """Its busy lanes, and those dealt to it so far."""
    idle: list[HeldLane] = field(default_factory=list)
    """Lanes between sweeps that have been neither kept nor taken."""
    awaited: int = 0
    """Lanes dealt to it on nodes that are still to come."""
    reason: str = ""

    @property
    def name(self) -> str:
        return self.standing.claim.batch

    def load_with_idle(self) -> Load:
        load = self.load
        for lane in self.idle:
            load = load.plus(lane.shape)
        return load

    def idle_lane_for(self, shape: LaneShape) -> HeldLane | None:
        fitting = (lane for lane in self.idle if lane.shape.holds(shape))
        return min(fitting, key=lambda lane: lane.shape.footprint.memory, default=None)


class _Deal:
    """One decision, from the claims to the asker's grant."""

    def __init__(self, batch: str, standings: Sequence[Standing], nodes: Sequence[Node], ids: Iterator[str]) -> None:
        self.floor = Floor([standing.claim for standing in standings], nodes)
        self.ids = ids
        self.players = {standing.claim.batch: self._seat(standing, batch) for standing in standings}
        self.asker = self.players[batch]
        self.opened: list[Opening] = []
        self.new_coming: set[Coming] = set()
        self.emptying_for: _Player | None = None
        self.cluster = size_of_cluster(standings, nodes)

        usable = (held for site in self.floor.sites.values() if not site.closed for held in site.lanes)
        self.asker.idle = [lane for owner, lane in usable if owner == batch and not lane.busy]
        idle = {lane.id for lane in self.asker.standing.claim.held if lane.node and not lane.busy}
        self.given_back = idle - {lane.id for lane in self.asker.idle}

    def grant(self) -> Grant:
        queue = [self._next_turn(player, None) for player in self.players.values() if player.wants]
        heapq.heapify(queue)
        while queue:
            rank, _, name = heapq.heappop(queue)
            player = self.players[name]
            self._play(player)
            if player.wants:
                heapq.heappush(queue, self._next_turn(player, rank))
        self._trim()
        others = (player.standing.claim for player in self.players.values() if player is not self.asker)
        in_line = bool(self.asker.reason) and any(lane.node for claim in others for lane in claim.held)
        return Grant(tuple(self.opened), frozenset(self.given_back), self.asker.reason, in_line)

    def _seat(self, standing: Standing, asker: str) -> _Player:
        claim = standing.claim
        wants = {shape: count for shape, count in claim.wanted if count > 0}
        # A lane that awaits a node has begun no sweep, and takes room on a live node if there is any.
        for lane in claim.held:
            if lane.node is None:
                wants[lane.shape] = wants.get(lane.shape, 0) + 1
        largest_first = dict(sorted(wants.items(), key=lambda want: -want[0].footprint.memory))
        busy = (lane.shape for lane in claim.held if lane.node and (lane.busy or claim.batch != asker))
        return _Player(standing, largest_first, Load.of(busy))

    def _rank(self, player: _Player, load: Load) -> Rank:
        return rank_of(player.standing, load, self.cluster)

    def _next_turn(self, player: _Player, last: Rank | None) -> tuple[Rank, bool, str]:
        shape = next(iter(player.wants))
        warm = player.idle_lane_for(shape)
        rank = self._rank(player, player.load.plus(warm.shape if warm else shape))
        # A warm lane wins a tie, so that equals do not trade lanes back and forth.
        return max(rank, last or rank), warm is None, player.name

    def _play(self, player: _Player) -> None:
        shape = next(iter(player.wants))
        limit = player.standing.claim.max_lanes
        if limit is not None and player.load.lanes >= limit:
            player.reason = player.reason or f"limits.sweeps allows {counted(limit, 'sweep')} at once"
            player.wants.clear()
            return
        dealt = (
            self._keep_lane(player, shape)
            or self._use_free_room(player, shape)
            or self._take_idle_lanes(player, shape)
            or self._await_node(player, shape)
        )
        if dealt:
            player.load = player.load.plus(dealt)
            player.wants[shape] -= 1
        else:
            if self.emptying_for is None:
                self._empty_a_node(player, shape)
            if player is self.asker and not player.reason:
                player.reason = self._why_not(shape)
        if not dealt or not player.wants[shape]:
            del player.wants[shape]

    def _keep_lane(self, player: _Player, shape: LaneShape) -> LaneShape | None:
        if lane := player.idle_lane_for(shape):
            player.idle.remove(lane)
            return lane.shape
        return None

    def _use_free_room(self, player: _Player, shape: LaneShape) -> LaneShape | None:
        # A live node is better than a promised one, so a batch may trade one that it awaits for it.
        trade = None
        if self.floor.spare_nodes() == 0:
            trade = next((c for c in self.floor.coming if c.batch == player.name and not c.needed), None)
        site = self.floor.free_site(shape, may_add=self.floor.spare_nodes() > 0 or trade is not None)
        if site is None:
            return None
        if trade and site not in self.floor.held:
            self.floor.coming.remove(trade)
            if player is self.asker:
                self.given_back.add(trade.lane)
        return self._open(player, shape, site)

    def _take_idle_lanes(self, player: _Player, shape: LaneShape) -> LaneShape | None:
        """Make room from the asker's idle lanes. It has not kept them yet, so its title to them is the weaker."""
        by_site: dict[Site, list[HeldLane]] = {}
        for lane in self.asker.idle:
            by_site.setdefault(self._site_of(lane), []).append(lane)
        options = [(site, site.to_clear(shape, lanes)) for site, lanes in by_site.items()]
        possible = [(site, gone) for site, gone in options if gone is not None]
        if not possible:
            return None
        site, gone = min(possible, key=lambda option: len(option[1]))
        for lane in gone:
            self._give_back(lane)
        self.floor.freed.append(site)
        return self._open(player, shape, site)

    def _await_node(self, player: _Player, shape: LaneShape) -> LaneShape | None:
        coming = self.floor.coming_with_room(shape, player.name) or self._start_node(player, shape)
        if coming is None:
            return None
        self.floor.expect(coming, shape)
        player.awaited += 1
        player.reason = player.reason or "waiting for the autoscaler to start a node"
        return shape

    def _start_node(self, player: _Player, shape: LaneShape) -> Coming | None:
        if self.floor.spare_nodes() <= 0:
            return None
        claim = player.standing.claim
        count = player.wants[shape]
        if claim.max_lanes is not None:
            count = min(count, claim.max_lanes - player.load.lanes)
        kind = self.floor.type_to_start(shape, count, claim.types)
        if kind is None:
            return None
        coming = Coming(kind, self.floor.empty_room(kind), player.name, next(self.ids) if player is self.asker else "")
        self.floor.coming.append(coming)
        self.new_coming.add(coming)
        if player is self.asker:
            devices = coming.room.find(shape.footprint) or ()
            self.opened.append(Opening(coming.lane, shape, None, devices, kind, frozenset(self.floor.sites)))
        return coming

    def _open(self, player: _Player, shape: LaneShape, site: Site) -> LaneShape:
        devices = site.room.find(shape.footprint) or ()
        site.room.take(shape.footprint, devices)
        self.floor.held.add(site)
        site.promised = True
        if player is self.asker:
            self.opened.append(Opening(next(self.ids), shape, site.node.id, devices))
        return shape

    def _empty_a_node(self, player: _Player, shape: LaneShape) -> None:
        """Close the node where the fewest sweeps must end before `shape` fits, lest small lanes refill it for ever."""
        rank = self._rank(player, player.load_with_idle().plus(shape))
        rivals = {other.name for other in self.players.values() if self._rank(other, other.load_with_idle()) > rank}
        rivals.discard(player.name)
        if not any(lane.shape.holds(shape) for lane in player.standing.claim.held):
            rivals.add(player.name)
        if not rivals:
            return
        # Under the cap, a node that the lane could never use still stands in its way.
        elsewhere = self.floor.spare_nodes() == 0 and self.floor.has_other_node_for(shape, player.standing.claim.types)
        options = []
        for site in self.floor.held:
            if site.closed or not any(owner in rivals for owner, _ in site.lanes):
                continue
            weaker = list(self._weaker_lanes(site, player, rivals, rank))
            gone = site.to_clear(shape, weaker)
            if gone is None and elsewhere and not site.promised and len(weaker) == len(site.lanes):
                gone = weaker
            if gone is not None:
                options.append((sum(lane.busy for lane in gone), site.node.id, gone))
        if options:
            _, node, gone = min(options, key=lambda option: option[:2])
            self.floor.sites[node].closed = True
            self.emptying_for = player
            for lane in gone:
                if lane in self.asker.idle:
                    self._give_back(lane)

    def _weaker_lanes(self, site: Site, waiter: _Player, rivals: set[str], rank: Rank) -> Iterator[HeldLane]:
        """Give the lanes on `site` whose batches would not win their room back from `waiter`, idle ones first."""
        left: dict[str, Load] = {}
        for owner, lane in sorted(site.lanes, key=lambda held: held[1].busy):
            kept = owner == self.asker.name and not lane.busy and lane not in self.asker.idle
            if owner not in rivals or kept:
                continue
            load = left.get(owner) or self.players[owner].load_with_idle()
            # A batch yields small lanes to a larger one of its own, but not its last.
            if load.lanes > 1 if owner == waiter.name else self._rank(self.players[owner], load) > rank:
                left[owner] = load.plus(lane.shape, -1)
                yield lane

    def _give_back(self, lane: HeldLane) -> None:
        site = self._site_of(lane)
        site.room.give(lane.shape.footprint, lane.devices)
        site.lanes.remove((self.asker.name, lane))
        self.asker.idle.remove(lane)
        self.given_back.add(lane.id)

    def _site_of(self, lane: HeldLane) -> Site:
        return self.floor.sites[lane.node or ""]

    def _trim(self) -> None:
        """Give back the asker's lanes that await a node to no purpose, or that exceed its limit."""
        asker, claim = self.asker, self.asker.standing.claim
        own = [coming for coming in self.floor.coming if coming.batch == asker.name]
        own.sort(key=lambda coming: (coming not in self.new_coming, not coming.needed))
        surplus = own[min(asker.awaited, sum(coming.needed for coming in own)) :]
        self.given_back.update(coming.lane for coming in surplus)
        if claim.max_lanes is not None:
            spare = max(0, claim.max_lanes - asker.load.lanes)
            self.given_back.update(lane.id for lane in asker.idle[spare:])

    def _why_not(self, shape: LaneShape) -> str:
        floor, claim = self.floor, self.asker.standing.claim
        if floor.spare_nodes() <= 0 and floor.has_other_node_for(shape, claim.types):
            causes = [f"limits.nodes allows {counted(floor.cap or 0, 'node')} for all batches together"]
        else:
            article = "another" if self.asker.load.lanes else "a"
            causes = [f"the cluster has no room for {article} lane of {describe(shape.total)}"]
        others = [player for player in self.players.values() if player is not self.asker and player.load.lanes]
        if any(player.standing.claim.priority > claim.priority for player in others):
            causes.append("a batch of higher priority goes first")
        elif others:
            causes.append(f"{len(others) + 1} batches share the room")
        if any(node.outside.cpu or node.outside.gpu for node in floor.nodes):
            causes.append("other Ray jobs use part of the cluster")
        if any(node.draining for node in floor.nodes):
            causes.append("a node is being drained")
        if self.emptying_for:
            whose = "this" if self.emptying_for is self.asker else "another"
            causes.append(f"room is kept for {whose} batch as running sweeps end")
        return "; ".join(causes)
