"""Finds the best design that can be bought for a workload, and tests how firm that answer is."""

from railsim.explore.advise.calls import advise
from railsim.explore.advise.result import Designs

__all__ = ["Designs", "advise"]
