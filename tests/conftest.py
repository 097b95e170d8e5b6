import gc
import os
import signal
from pathlib import Path

import pytest
import railsim as rs
from hypothesis import HealthCheck, settings
from railsim.explore.advise import scenarios

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# The tests make millions of small objects and few cycles, so frequent collections only cost time.
gc.set_threshold(50_000)


def _in_a_line(cluster, printer, _):
    """Hypothesis would print every column of a failing cluster's fabric."""
    unit, made = cluster.domain, [one.design or one.graph for one in cluster.partitions]
    options = [{**vars(one), "domain": ..., "clos": ...} for one in made if one]
    state = cluster.is_ideal, cluster.fabric.recover, cluster.faults
    printer.text(f"{unit.name} {unit.size, unit.nics, unit.host_size} {options} {state}")


rs.Cluster._repr_pretty_ = _in_a_line


@pytest.fixture(scope="session")
def shared():
    """The reference files that lie beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        # A skipped check looks like a passed one to whoever sees only the verdict of CI.
        stop = pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip
        stop("the reference files in ../shared are absent")
    return folder


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_raises():
    """A shell starts a background job with Ctrl-C ignored, and the tests of it need it back."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def no_timed_scenarios(monkeypatch):
    """Spares `advise` the scenarios that time the finalists again, which take half of its time.

    They change only `why` and `scenarios`. Use this only in a test that reads neither.
    """
    for changes in ("_workload_changes", "_fault_changes"):
        monkeypatch.setattr(scenarios, changes, lambda *_: ())
