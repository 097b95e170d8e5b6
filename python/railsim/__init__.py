"""What a GPU cluster's network costs, draws and delivers.

Build a cluster, and then ask a question of it:

    >>> import railsim as rs
    >>> cluster = rs.rail_only("dgx-h100", gpus=1024)
    >>> rs.cost(cluster).n_switches
    48
    >>> rs.collective(cluster, "all_reduce", "1GiB").time < 0.01
    True

Where to start:

- Clusters: `rail_only`, `rail_optimized`, `fat_tree`, `read_cluster` and `from_links`.
- Cost and power: `cost`. To choose among networks: `compare` and `advise`.
- Collectives: `collective` and `synthesize`. Your own traffic: `Workload` and `simulate`.
- Training: `train_step`, `best_plans` and `read_job`. Serving: `serve` and `best_deployments`.
- Failures and shared clusters: `goodput`, `blast_radius` and `tenants`.
- A running cluster: `explain`, `check_wiring`, `read_trace` and `calibrate`.

Plain numbers are bytes, seconds, bytes per second, watts and dollars. A string may carry a unit,
as in "1GiB", "400Gb/s" or "2us". Tables are Polars data frames, and charts are Altair's. Every
result has `notes`, which say what it rests on. Bad input raises an `InputError`.

Only `__version__` and the names in `__all__` are public.
"""

from railsim._base.errors import InputError, RailsimError, ScheduleError
from railsim._base.version import VERSION
from railsim.calibration.calls import calibrate
from railsim.charts.notebook import setup_charts
from railsim.diagnosis.explanation import Explanation, explain
from railsim.diagnosis.wiring import check_wiring
from railsim.explore.advise import Designs, advise
from railsim.explore.compare import compare
from railsim.explore.rail_only_map import rail_only_map
from railsim.explore.sweep import sweep
from railsim.fabric import (
    Cluster,
    dragonfly,
    fat_tree,
    from_links,
    mixed,
    rail_only,
    rail_optimized,
    torus,
    zcube,
)
from railsim.formats.clusters import read_cluster
from railsim.formats.jobs.hugging_face import read_model
from railsim.formats.jobs.job import TrainingJob, read_job
from railsim.formats.jobs.megatron.flags import megatron_flags
from railsim.formats.msccl import read_msccl
from railsim.formats.nccl_tests import read_nccl_tests
from railsim.hardware import Domain, domain
from railsim.papers.ledger import claims
from railsim.papers.published import published
from railsim.pricing import Cost, cost
from railsim.reliability import blast_radius, goodput, replace_failed, strike
from railsim.reliability.midway import Struck
from railsim.schedules import Schedule
from railsim.serving import (
    Deployment,
    Deployments,
    Served,
    best_deployments,
    read_requests,
    request_mix,
    serve,
)
from railsim.synthesis import Synthesis, synthesize
from railsim.tenancy import Tenancy, job_mix, tenants
from railsim.traces.reading import read_trace
from railsim.traces.trace import Trace
from railsim.training import (
    Model,
    Plan,
    Step,
    best_changes,
    best_plans,
    expert_exchange,
    model,
    train_step,
)
from railsim.workloads import (
    Result,
    Run,
    Workload,
    all_to_all_v,
    collective,
    concurrent,
    play,
    simulate,
)
from railsim.workloads.flows import simulate_flows

__version__ = VERSION

__all__ = [
    "Cluster",
    "Cost",
    "Deployment",
    "Deployments",
    "Designs",
    "Domain",
    "Explanation",
    "InputError",
    "Model",
    "Plan",
    "RailsimError",
    "Result",
    "Run",
    "Schedule",
    "ScheduleError",
    "Served",
    "Step",
    "Struck",
    "Synthesis",
    "Tenancy",
    "Trace",
    "TrainingJob",
    "Workload",
    "advise",
    "all_to_all_v",
    "best_changes",
    "best_deployments",
    "best_plans",
    "blast_radius",
    "calibrate",
    "check_wiring",
    "claims",
    "collective",
    "compare",
    "concurrent",
    "cost",
    "domain",
    "dragonfly",
    "expert_exchange",
    "explain",
    "fat_tree",
    "from_links",
    "goodput",
    "job_mix",
    "megatron_flags",
    "mixed",
    "model",
    "play",
    "published",
    "rail_only",
    "rail_only_map",
    "rail_optimized",
    "read_cluster",
    "read_job",
    "read_model",
    "read_msccl",
    "read_nccl_tests",
    "read_requests",
    "read_trace",
    "replace_failed",
    "request_mix",
    "serve",
    "setup_charts",
    "simulate",
    "simulate_flows",
    "strike",
    "sweep",
    "synthesize",
    "tenants",
    "torus",
    "train_step",
    "zcube",
]


def __dir__() -> list[str]:
    """Keeps railsim's own packages out of tab completion."""
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
