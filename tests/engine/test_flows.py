import runpy
from datetime import timedelta
from pathlib import Path

import polars as pl
import pytest
from railsim._base.errors import InputError
from railsim.workloads.flows import simulate_flows

LINKS = pl.DataFrame({"bandwidth": [10.0, 5.0]})


def finish(links=LINKS, **flows):
    return simulate_flows(links, pl.DataFrame(flows))["finish"].to_list()


@pytest.fixture(scope="module")
def oracle(shared):
    return runpy.run_path(str(shared / "oracle" / "flows.py"))


def test_flows_keep_their_order_and_their_other_columns():
    flows = pl.DataFrame({"name": ["b", "a"], "size": [30, 10], "path": [[0], [0]]})
    assert simulate_flows(LINKS, flows).equals(flows.with_columns(finish=pl.Series([4.0, 2.0])))


def test_a_flow_finishes_the_latency_of_its_path_after_its_last_byte_is_sent():
    links = LINKS.with_columns(latency=pl.Series([0.5, 0.25]))
    assert finish(links, size=[10, 0], path=[[0, 1], [1]], start=[1, 7]) == [3.75, 7.25]


def test_figures_may_have_units():
    links = pl.DataFrame({"bandwidth": ["8Gb/s"], "latency": ["2ms"]})
    assert finish(links, size=["1 GB"], path=[[0]], start=[timedelta(seconds=1)]) == [2.002]


@pytest.mark.parametrize(
    "dtype", [pl.List(pl.UInt8), pl.List(pl.Int32), pl.List(pl.Float64), pl.Array(pl.UInt64, 1)]
)
def test_paths_may_be_of_any_numeric_type(dtype):
    flows = pl.DataFrame({"size": [1, 10, 10], "path": pl.Series([[0], [1], [0]]).cast(dtype)})
    assert simulate_flows(LINKS.lazy(), flows[1:])["finish"].to_list() == [2, 1]


def test_no_flows_give_no_rows():
    assert finish(size=[], path=[]) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": [1, None]}, "size of flow 1 is null"),
        ({"size": [1, -1]}, "size of flow 1 is -1"),
        ({"size": [1.0, float("nan")]}, "size of flow 1 is nan"),
        ({"size": ["1GB", "1GB/s"]}, "Flow 1: size='1GB/s' is a bandwidth"),
        ({"size": [True, False]}, "size column holds Boolean"),
        ({"start": [0.0, float("inf")]}, "start of flow 1 is inf"),
        ({"path": [[0], []]}, "flow 1 names no link"),
        ({"path": [[0], None]}, "flow 1 names no link"),
        ({"path": [[0, 1], [0, None]]}, "flow 1 holds None"),
        ({"path": [[0, 1], [2]]}, "flow 1 holds 2, which is not a link"),
        ({"path": [[-1], [0]]}, "flow 0 holds -1"),
        ({"path": [[0.0], [0.5]]}, "flow 1 holds 0.5"),
        ({"path": [0, 1]}, "path column holds Int64"),
        ({"path": [["a"], ["b"]]}, "path column holds List"),
        ({"links": pl.DataFrame({"bandwidth": [1, 0]})}, "Flow 1 crosses link 1"),
        ({"links": pl.DataFrame({"bandwidth": ["1GB/s", "0Gb/s"]})}, "Link 1: .* carries nothing"),
        ({"links": pl.DataFrame({"speed": [1, 1]})}, "links has no column 'bandwidth'"),
        ({"links": [1, 1]}, "must be a DataFrame"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        finish(**{"size": [1, 1], "path": [[0], [1]]} | change)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("all_to_all", (12,)), ("all_to_all", (12, 1.0)), ("arrivals", (64, 120, 1.5))],
)
def test_finish_times_are_the_oracles(oracle, name, arguments):
    capacities, flows = oracle[name](*arguments)
    ours = finish(
        pl.DataFrame({"bandwidth": capacities}),
        size=[flow.size for flow in flows],
        start=[flow.start for flow in flows],
        path=[list(flow.path) for flow in flows],
    )
    assert ours == pytest.approx(oracle["exact_finish_times"](capacities, flows), rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("name", "arguments"), [("all_to_all", (64, 1.0)), ("arrivals", (96, 500))]
)
def test_the_benchmarks_play_the_oracles_workloads(oracle, name, arguments):
    traffic = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "traffic.py"))
    (links, flows), (capacities, expected) = traffic[name](*arguments), oracle[name](*arguments)
    assert links["bandwidth"].to_list() == capacities
    assert flows.rows() == [(f.src, f.dst, f.size, f.start, list(f.path)) for f in expected]
