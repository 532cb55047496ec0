"""Everything between a fleet's definition and its winners."""
