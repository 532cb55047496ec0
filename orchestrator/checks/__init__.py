"""`sweepfleet check`: tries each real part that a batch needs. `fleet.py` is the place to start reading."""
