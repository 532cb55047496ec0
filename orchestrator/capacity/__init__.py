"""How large a lane is, how many fit, and which batch gets the next."""

from sweepfleet.orchestrator.capacity.discovery import has_resource, node_types, this_machine, type_of
from sweepfleet.orchestrator.capacity.dispatcher import DispatcherClient, DispatcherLine, LocalDispatcher
from sweepfleet.orchestrator.capacity.planner import Plan, plan
from sweepfleet.orchestrator.capacity.prices import Prices
from sweepfleet.orchestrator.capacity.ray_internals import draining_nodes
from sweepfleet.orchestrator.capacity.requests import Grant, HeldLane, LanePermit, LaneRequest
from sweepfleet.orchestrator.capacity.reservation import Reservation, train_placement
from sweepfleet.orchestrator.capacity.shapes import Amount, LaneShape, NodeType
from sweepfleet.orchestrator.capacity.sizing import NeverFitsError, lane_for
