"""The lines of a check, in the order in which they are shown. Their names are public, through `--json`."""

from collections.abc import Iterable

from sweepfleet.orchestrator.checks.checklist import Finding, Line

SETTINGS = Line("fleet", "settings")
LOADS = Line("fleet", "loads")
SHIPS = Line("fleet", "ships")

WRITE = Line("store", "write")
EXCLUSIVE = Line("store", "exclusive create")
SHARED = Line("store", "seen from nodes")

SIGN_IN = Line("source", "sign-in")
TIME_ZONE = Line("source", "time zone")
QUERIES = Line("source", "queries")
DECIMALS = Line("source", "decimals")
SOURCE = (SIGN_IN, TIME_ZONE, QUERIES, DECIMALS)

ADDRESS = Line("cluster", "address")
TOKEN = Line("cluster", "token")
JOB = Line("cluster", "job")
VERSIONS = Line("cluster", "versions")
TUNE = Line("cluster", "Tune")
LANE = Line("cluster", "lane fits")

NODES = Line("nodes", "start")

SERVER = Line("prefect", "server")
POOL = Line("prefect", "pool")
WORKER = Line("prefect", "worker")

_ORDER = (
    *(SETTINGS, LOADS, SHIPS, WRITE, EXCLUSIVE, SHARED),
    *SOURCE,
    *(ADDRESS, TOKEN, JOB, VERSIONS, TUNE, LANE, NODES, SERVER, POOL, WORKER),
)


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """The lines of each node type take the place of NODES."""
    return sorted(findings, key=lambda each: _ORDER.index(each.line if each.line in _ORDER else NODES))
