"""Snapshots of rows: when they are used again, and how many subsets are pulled by one query."""
