"""One execution of a fleet."""
