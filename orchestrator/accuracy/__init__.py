"""Scores the forecasts that a fleet issued against what really happened."""
