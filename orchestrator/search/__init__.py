"""Search spaces, searchers, schedulers and warm starts. SciPy and Optuna are imported only when a sweep uses them."""

from sweepfleet.orchestrator.search.checks import check, never_stops
from sweepfleet.orchestrator.search.labels import label, plain
from sweepfleet.orchestrator.search.points import Observation, PastSweep, Point, Proposal
from sweepfleet.orchestrator.search.schedulers import make_scheduler
from sweepfleet.orchestrator.search.searcher import SweepSearcher, preload
from sweepfleet.orchestrator.search.space import Space
from sweepfleet.orchestrator.search.warm_start import warm_starts
