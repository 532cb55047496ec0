"""A batch whose lanes are bare reservations."""

from sweepfleet.orchestrator.capacity import DispatcherClient, HeldLane, Reservation
from tests.capacity.helpers import request
from tests.support.waiting import wait_until


class BareBatch:
    """Wants `count` lanes of one shape. A lane is busy until `finish` is called."""

    def __init__(self, name, shape, count, *, linger=60, **settings):
        self.name, self.shape, self.count, self.settings = name, shape, count, settings
        self.client = DispatcherClient(linger=linger)
        self.lanes = {}
        self.reason = ""

    def ask(self, idle=()):
        held = [HeldLane(name, self.shape, lane.node(), name not in idle) for name, lane in self.lanes.items()]
        waiting = self.count - len(held) + len(idle)
        wanted = [(self.shape, waiting)] if waiting else []
        grant = self.client.restate(request(self.name, *wanted, held=held, **self.settings))
        for name in grant.give_back:
            self.lanes.pop(name).release()
        self.lanes |= {permit.id: Reservation(permit) for permit in grant.open}
        self.reason = grant.reason
        return grant

    def finish(self):
        """End the sweep on every lane."""
        return self.ask(idle=set(self.lanes))

    def nodes(self):
        return [node for lane in self.lanes.values() if (node := lane.node())]

    def get(self, count, beside=()):
        def has_them():
            for batch in (*beside, self):
                batch.ask()
            return len(self.nodes()) == count == len(self.lanes)

        wait_until(has_them)
        return list(self.lanes.values())

    def end(self):
        for lane in self.lanes.values():
            lane.release()
        self.lanes = {}
        self.client.leave()
