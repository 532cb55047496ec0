"""Lanes: slices of one node that run sweeps one after another."""
