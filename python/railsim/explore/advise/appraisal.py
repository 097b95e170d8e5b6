"""The path from which the advisor's report imports a design's evaluation."""

from railsim.explore.advise.evaluation import Appraisal

__all__ = ["Appraisal"]
