"""Rows on their way from a source, through the store, to a node."""
