"""Works out what failures cost a collective, a training step and a long training run."""

from railsim.reliability.blast import blast_radius
from railsim.reliability.long_runs import goodput
from railsim.reliability.midway import strike
from railsim.reliability.spares import replace_failed

__all__ = ["blast_radius", "goodput", "replace_failed", "strike"]
