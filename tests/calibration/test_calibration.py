from dataclasses import replace

import polars as pl
import pytest
import railsim as rs

SIZES = [4**power for power in range(5, 17)]
CLUSTER = rs.rail_only("dgx-h100", gpus=32)


def times(cluster, op, ranks):
    return [rs.collective(cluster, op, size, ranks=range(ranks)).time for size in SIZES]


def measured(cluster, *runs, slowdown=1.0):
    columns = (
        {"op": op, "ranks": n, "size": SIZES, "time": times(cluster, op, n)} for op, n in runs
    )
    return pl.concat(map(pl.DataFrame, columns)).with_columns(pl.col("time") * slowdown)


def test_a_fit_predicts_runs_that_it_never_saw():
    changes = {"efficiency_inside": 0.6, "efficiency_across": 0.55, "launch_ll": 9e-6}
    truth = rs.rail_only(rs.domain("dgx-h100", library=changes), gpus=32)
    fitted = rs.calibrate(CLUSTER, measured(truth, ("all_gather", 8), ("all_to_all", 16)))
    for unseen in [("reduce_scatter", 4), ("all_reduce", 32)]:
        assert times(fitted, *unseen) == pytest.approx(times(truth, *unseen), rel=0.05)
    assert fitted.links.equals(CLUSTER.links)


@pytest.mark.parametrize("slowdown", [0.9, 4])
def test_a_fit_follows_its_runs_and_survives_toml(slowdown, tmp_path):
    runs = measured(CLUSTER, ("all_reduce", 16), slowdown=slowdown)
    fitted = rs.calibrate(CLUSTER, runs)
    errors = (pl.Series(times(fitted, "all_reduce", 16)) / runs["time"] - 1).abs()
    assert errors.median() < 0.03 and errors.max() < 0.2
    again = rs.read_cluster(fitted.to_toml(tmp_path / "mine.toml"))
    assert times(again, "all_reduce", 16) == times(fitted, "all_reduce", 16)


def test_one_stall_and_runs_inside_a_domain_leave_the_rest_alone():
    runs = measured(CLUSTER, ("all_gather", 8))
    runs[9, "time"] *= 30
    fitted = rs.calibrate(CLUSTER, runs)
    assert times(fitted, "all_gather", 8) == pytest.approx(
        times(CLUSTER, "all_gather", 8), rel=0.05
    )
    before, after = (one.domain.library.efficiency_across for one in (CLUSTER, fitted))
    assert after == pytest.approx(before)


def test_slow_runs_across_domains_are_put_down_to_the_network():
    fitted = rs.calibrate(CLUSTER, measured(CLUSTER, ("all_reduce", 16), slowdown=5).tail(4))
    before, after = (times(one, "all_reduce", 8)[-1] for one in (CLUSTER, fitted))
    assert after == pytest.approx(before, rel=0.05)
    assert fitted.domain.library.efficiency_across < 0.2


def test_impossible_runs_give_a_caveat_and_no_time_below_the_bound():
    fitted = rs.calibrate(CLUSTER, measured(CLUSTER, ("all_to_all", 16), slowdown=0.05))
    result = rs.collective(fitted, "all_to_all", "1GiB")
    assert result.time >= result.lower_bound
    assert "misses its measurements" in fitted.domain.library.caveat


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ranks": None}, "how many ranks"),
        ({"op": None}, "which operation"),
        ({"op": "gather"}, "op='gather'"),
        ({"ranks": 64}, "cluster of 64 GPUs"),
        ({"time": float("nan")}, "row 0: time"),
        ({"time": 0.0}, "row 0: time"),
        ({"size": 0}, "no row"),
    ],
)
def test_bad_measurements_are_named(changes, message):
    row = {"op": "all_reduce", "ranks": 8, "size": 1e6, "time": 1e-4} | changes
    with pytest.raises(rs.InputError, match=message):
        rs.calibrate(CLUSTER, pl.DataFrame([row]))


def test_a_run_avoids_a_domain_that_has_lost_a_gpu():
    runs = measured(CLUSTER, ("all_reduce", 16)).tail(2)
    table = rs.explain(CLUSTER.fail(gpus=[1]), runs).table
    assert table["predicted_time"].to_list() == pytest.approx(runs["time"].to_list())


def test_a_run_cannot_span_the_parts_of_a_mixed_cluster():
    both = rs.mixed([rs.rail_only("dgx-h100", gpus=8), rs.rail_only("mi300x", gpus=8)])
    with pytest.raises(rs.InputError, match="beyond the first part"):
        rs.calibrate(both, measured(CLUSTER, ("all_reduce", 16)))


def test_an_ideal_cluster_and_a_wrong_table_are_refused():
    with pytest.raises(rs.InputError, match="ideal"):
        rs.calibrate(CLUSTER.ideal(), pl.DataFrame())
    with pytest.raises(rs.InputError, match="columns op, ranks, size and time"):
        rs.calibrate(CLUSTER, pl.DataFrame({"bytes": [1]}))


def test_runs_across_domains_leave_every_time_inside_one_as_it_was(shared):
    cluster = rs.rail_optimized("dgx-h100", gpus=80)
    fitted = rs.calibrate(cluster, shared / "data/logs/verdicts/five_runs.log")
    assert times(fitted, "all_reduce", 8) == times(cluster, "all_reduce", 8)
    [note] = fitted.notes
    assert "efficiency_across from" in note and "efficiency_inside" not in note


def test_runs_that_the_model_already_predicts_move_nothing():
    fitted = rs.calibrate(CLUSTER, measured(CLUSTER, ("all_gather", 8), ("all_reduce", 16)))
    assert fitted.notes == ("Calibrated on 2 runs, which moved no constant.",)
    assert replace(fitted.domain.library, caveat="") == CLUSTER.domain.library
