"""Many jobs on one cluster: how they queue, where they run, and how they slow each other."""

from railsim.tenancy.calls import tenants
from railsim.tenancy.mix import job_mix
from railsim.tenancy.result import Tenancy

__all__ = ["Tenancy", "job_mix", "tenants"]
