"""What spreadsheets do to tables of jobs and of requests: serial dates, clocks and totals."""

import polars as pl
import pytest
import railsim as rs
from railsim.formats.job_tables import read_job_table

DATES = ["2026-01-05 08:00:00", "2026-01-05 14:00:00"]


@pytest.fixture(params=["jobs", "requests"])
def arrivals(request, tmp_path):
    """Reads the arrivals of a table whose first column is a label."""

    def arrivals(cells, header="arrival", below=""):
        others = "gpus,duration" if request.param == "jobs" else "input_tokens,output_tokens"
        rows = "".join(f"x,{cell},8,100\n" for cell in cells)
        (path := tmp_path / "table.csv").write_text(f"user,{header},{others}\n{rows}{below}")
        table = read_job_table(path).table if request.param == "jobs" else rs.read_requests(path)
        return table["arrival"].to_list()

    return arrivals


@pytest.mark.parametrize(
    "cells", [["46027.3333"], ["46027", "46028"], ["46027.25", "46027.5", "92054.75"]]
)
def test_a_serial_date_is_never_taken_for_seconds(arrivals, cells):
    with pytest.raises(rs.InputError, match=r"serial dates.*'arrival \(days\)'.*'arrival \(s\)'"):
        arrivals(cells)


def test_the_header_settles_what_such_numbers_are(arrivals):
    cells = ["46027.25", "46027.5"]
    first, second = arrivals(cells, "arrival (days)")
    assert second - first == 6 * 3600 and first == 0
    assert arrivals(cells, "arrival (s)") == [46027.25, 46027.5]


def test_seconds_that_pass_through_such_numbers_stay_seconds(arrivals):
    assert arrivals(["60", "46027.25", "46028"]) == [60, 46027.25, 46028]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("arrival", ["2026/01/05 08:00", "2026/01/05 14:00"]),
        ("arrival", ["5 Jan 2026 8:00", "05.01.2026 14:00:00"]),
        ("Arrival time (UTC)", ["1767600000", "1767621600"]),
        ("arrival_time_ms", ["1767600000000", "1767621600000"]),
        ("Arrival in hours", ["0:00", "6:00"]),
        ("arrival", ["0-00:00", "0-06:00"]),
    ],
)
def test_other_ways_to_write_a_time_give_the_same(arrivals, header, cells):
    assert arrivals(cells, header) == [0, 6 * 3600]


@pytest.mark.parametrize(
    "below",
    [
        "Total,,16,200",
        "TOTAL:,-,16,200",
        ",Sum,16,200",
        "Total,92054.9,16,200\nAverage,46027,8,100",
    ],
)
def test_rows_of_totals_change_nothing(arrivals, below):
    assert arrivals(DATES, below=below) == [0, 6 * 3600]


def test_a_row_that_is_only_named_like_a_total_is_data(arrivals):
    assert arrivals(["0"], below="sum,5,8,100\nx,9,8,100") == [0, 5, 9]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([DATES[0], "46027.5"], "line 3: the column mixes dates and plain times"),
        (["1:30"], "line 2: arrival='1:30' may be hours and minutes"),
        (["01/05/2026 08:00"], "not an ISO date"),
        (["1767600000000"], r"'arrival \(ms\)'"),
    ],
)
def test_a_time_with_two_meanings_is_refused(arrivals, cells, message):
    with pytest.raises(rs.InputError, match=message):
        arrivals(cells)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"arrival,gpus,duration\n{DATES[0]},8,0.041667", r"'duration \(days\)'"),
        (f"submit,start,end,gpus\n{DATES[0]},46027.4,46027.5,8", r"'start \(days\)'"),
    ],
)
def test_a_duration_in_a_spreadsheets_days_is_refused(tmp_path, text, message):
    (path := tmp_path / "jobs.csv").write_text(text)
    with pytest.raises(rs.InputError, match=message):
        read_job_table(path)


def test_a_table_in_memory_is_in_seconds_with_a_note_if_it_looks_like_serial_dates():
    jobs = pl.DataFrame({"arrival": [46027.25, 46027.5], "gpus": 1, "duration": 60})
    cluster = rs.rail_only("dgx-h100", gpus=8)
    assert "serial dates" in rs.tenants(cluster, jobs).notes[0]
    assert "serial dates" not in str(rs.tenants(cluster, jobs.with_columns(arrival=0)))
    requests = jobs.select("arrival", input_tokens=10, output_tokens=2)
    assert "serial dates" in rs.serve(cluster, "llama3-8b", rs.Deployment(), requests).notes[0]


def test_other_numbers_of_a_table_show_what_a_point_or_a_comma_means(tmp_path):
    def durations(*cells):
        rows = "".join(f"0;8;{cell}\n" for cell in cells)
        (path := tmp_path / "jobs.csv").write_text(f"arrival;gpus;duration\n{rows}")
        return read_job_table(path).table["duration"].to_list()

    assert durations("7.200", "1.5") == durations("7,200", "1,5") == [7.2, 1.5]
    for cells in (["7.200", "900"], ["7.200", "1,5"], ["7,200", "900"], ["7,200", "1.5"]):
        with pytest.raises(rs.InputError, match=r"line 2: .*'7.200'"):
            durations(*cells)


def test_a_count_may_have_an_exponent(tmp_path):
    (path := tmp_path / "requests.csv").write_text("input_tokens,output_tokens\n3.74E+02,1e3\n")
    assert rs.read_requests(path).rows() == [(374, 1000)]


def test_an_empty_file_of_prices_is_not_the_default_list(tmp_path):
    (path := tmp_path / "prices.toml").touch()
    with pytest.raises(rs.InputError, match="is empty"):
        rs.cost(rs.rail_only("dgx-h100", gpus=16), prices=path)
