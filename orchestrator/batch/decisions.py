from sweepfleet.orchestrator.policy.stored import ChosenRows

__all__ = ["ChosenRows"]
