"""Inside a server, NCCL gives a send few channels until it is large. That dip is no fault."""

import polars as pl
import pytest
import railsim as rs


@pytest.fixture
def path(shared):
    return shared / "data/user_files/send_recv_step_a.log"


def test_the_dip_of_a_send_among_eight_gpus_is_predicted(path):
    [run] = rs.explain(path).runs
    assert run.status == "healthy" and "4 of its 32 channels" in run.verdict
    assert run.table["predicted_time"].to_list() == pytest.approx(run.table["time"], rel=0.08)


def test_a_run_that_ends_in_the_dip_is_not_slow(path):
    assert rs.explain("dgx-h100", rs.read_nccl_tests(path)[:3]).healthy


@pytest.mark.parametrize("row", [1, 4])
def test_a_stall_in_or_beyond_the_dip_is_still_one(path, row):
    factor = pl.when(pl.int_range(pl.len()) == row).then(3).otherwise(1)
    table = rs.read_nccl_tests(path).with_columns(pl.col("time") * factor)
    assert rs.explain("dgx-h100", table).runs[0].status == "stalled"


def test_two_ranks_have_channels_enough_so_the_same_dip_is_a_stall(path):
    table = rs.read_nccl_tests(path).with_columns(ranks=2)
    assert rs.explain("dgx-h100", table).runs[0].status == "stalled"
