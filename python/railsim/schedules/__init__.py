"""Describes what a collective does in terms of ranks and shares of its size, not links or bytes."""

from railsim.schedules.schedule import Schedule

__all__ = ["Schedule"]
