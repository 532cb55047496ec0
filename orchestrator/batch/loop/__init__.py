"""Every decision of a running batch, as pure functions of its state and an event. `step.py` is the way in."""
