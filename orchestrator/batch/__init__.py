"""One execution of a fleet, as one loop. Start with batch.py, then step.py."""
