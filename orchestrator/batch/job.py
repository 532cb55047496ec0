"""Release 0.1 submits its Ray job by this name. It leads that caller to the check of versions."""

import runpy

if __name__ == "__main__":
    runpy.run_module("sweepfleet.orchestrator.remote.job", run_name="__main__")
