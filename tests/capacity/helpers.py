from sweepfleet.orchestrator.capacity import Amount, LaneRequest, LaneShape, NodeType

GB = 1_000_000_000


def shape(cpu=1, gpu=0, memory=GB, parallel=1, **more):
    return LaneShape(Amount(cpu, gpu, memory), parallel, **more)


def kind(cpu, gpu=0, memory=1000 * GB, maximum=1, name="node", **more):
    return NodeType(name, cpu, gpu, memory, maximum, **more)


def request(batch, *wanted, held=(), priority=0, max_lanes=None, max_nodes=None, types=()):
    return LaneRequest(batch, priority, max_lanes, max_nodes, tuple(types), tuple(held), tuple(wanted))
