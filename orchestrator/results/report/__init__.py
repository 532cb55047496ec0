"""The report: one HTML file, made from the store alone, that loads nothing else."""

from sweepfleet.orchestrator.results.report.page import write_report

__all__ = ["write_report"]
