"""What every other part stands on: errors, units, values and processes."""
