"""Comparisons that run side by side. docs/benchmarks.md has their method and their figures."""

# Importing this keeps every process on loopback and out of the user's own Prefect folder.
import tests.support.isolation  # noqa: F401
