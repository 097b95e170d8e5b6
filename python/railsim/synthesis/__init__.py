"""Searches for a collective's schedule, send by send, for one cluster and one size."""

from railsim.synthesis.calls import synthesize
from railsim.synthesis.result import Synthesis

__all__ = ["Synthesis", "synthesize"]
