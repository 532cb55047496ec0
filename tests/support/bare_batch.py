"""A batch as a program, without the seconds that Prefect takes to start."""

import sys

from sweepfleet.orchestrator.batch.spec import Request
from sweepfleet.orchestrator.fleet.project import load_project
from sweepfleet.orchestrator.launch import launched

if __name__ == "__main__":
    with launched(load_project(sys.argv[1]), Request()) as batch:
        batch.wait(3600)
        batch.raise_if_broken()
        print(batch.state().model_dump_json())
