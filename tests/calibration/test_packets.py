import polars as pl
import pytest
from railsim._base.resources import data_table
from railsim.calibration import packets
from railsim.calibration.packet_runs import read_packet_runs


@pytest.fixture(scope="module")
def played(shared):
    runs = read_packet_runs(shared / "data" / "packets")
    jobs = packets.score_jobs(runs)
    return jobs, packets.unevenness_trials(runs, jobs)


def test_the_shipped_unevenness_is_what_the_fit_gives(played):
    assert packets.fitted_technologies(played[1]).equals(data_table("technologies.csv"))


def test_errors_on_runs_left_out_of_the_fit_are_those_of_the_docs(played):
    groups = packets.summarize_errors(packets.left_out_jobs(*played), "group").rows_by_key(
        "group", named=True
    )
    [healthy], [victim], [slow] = (
        groups[one] for one in (packets.HEALTHY, packets.VICTIM, packets.SLOW)
    )
    assert healthy["jobs"] == 200 and healthy["median"] < 0.02 and healthy["p90"] < 0.085
    assert victim["median"] < 0.2 < 0.7 < victim["fluid_median"]
    assert slow["median"] < 0.12 < slow["fluid_median"]


def test_pure_fluid_is_too_fast_in_every_run(played):
    assert played[0].select(pl.max("fluid")).item() < 0
