"""Drawing requests, and reading them."""

import json
import pickle

import numpy as np
import polars as pl
import pytest
import railsim as rs

SERVER = rs.rail_only("dgx-h200", gpus=8)


def test_a_mix_has_its_means_and_its_rate():
    mix = rs.request_mix(count=50_000, input_tokens=1000, output_tokens=200, rate=20.0, spread=0.5)
    assert mix.drop("arrival").mean().row(0) == pytest.approx((1000, 200), rel=0.01)
    assert (mix["input_tokens"].min(), mix["input_tokens"].max()) == (500, 1500)
    gaps = np.diff(mix["arrival"])
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.05, 0.05), rel=0.02)
    at_once = rs.request_mix(count=50_000, input_tokens=1000, output_tokens=200, spread=0.5)
    assert at_once.equals(mix.with_columns(arrival=0.0))
    assert not rs.request_mix(seed=1).equals(rs.request_mix())


@pytest.mark.parametrize(
    "options", [{"count": 0}, {"count": 10**12}, {"rate": 0}, {"spread": 2}, {"input_tokens": 1.5}]
)
def test_a_bad_mix_is_refused(options):
    with pytest.raises(rs.InputError, match=next(iter(options))):
        rs.request_mix(**options)


def test_the_published_traces_read_as_they_are(shared):
    folder = shared / "data" / "serving"
    azure = rs.read_requests(folder / "azure_2023_conv.csv")
    assert azure.height == 6706
    assert azure.row(1) == pytest.approx((50.995169 - 46.68059, 396, 109), abs=1e-5)
    lines = (folder / "mooncake_conversation.jsonl").read_text().splitlines()
    mooncake, last = rs.read_requests(folder / "mooncake_conversation.jsonl"), json.loads(lines[-1])
    assert mooncake.height == 990
    assert mooncake.row(-1) == pytest.approx(
        (last["timestamp"] / 1000, last["input_length"], last["output_length"])
    )
    burst = rs.read_requests(folder / "burstgpt_first_rows.csv")
    assert burst.head(2).rows() == [(5, 472, 18), (45, 1087, 230)]
    served = rs.serve(SERVER, "llama3-70b", rs.Deployment(tp=8), folder / "azure_2023_conv.csv")
    assert served.requests.select(azure.columns).equals(azure)


def written(folder, text, name="requests.csv"):
    (folder / name).write_bytes(text.encode())
    return folder / name


def test_failed_requests_of_a_log_are_left_out_and_counted(tmp_path):
    path = written(tmp_path, "Timestamp,Request tokens,Response tokens\n5,472,18\n9,0,0\n")
    served = rs.serve(SERVER, "llama3-8b", rs.Deployment(), path)
    assert served.requests.height == 1
    assert "requests that failed, with no output (1)" in served.notes[0]


def test_what_was_served_from_a_file_can_be_pickled(tmp_path):
    path = written(tmp_path, "arrival,input_tokens,output_tokens\n0,10,20\n")
    served = rs.serve(SERVER, "llama3-8b", rs.Deployment(), path)
    assert pickle.loads(pickle.dumps(served)).requests.equals(served.requests)


def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path):
    text = "\ufeffOur load\r\n\r\nArrival (ms);Input Tokens;OUTPUT_TOKENS\r\n0;10;20\r\n;;\r\n"
    path = written(tmp_path, text + "1500,5;30;40\r\n")
    assert rs.read_requests(path).rows() == [(0, 10, 20), (1.5005, 30, 40)]


def test_a_closed_loop_needs_no_arrivals(tmp_path):
    path = written(tmp_path, "input_tokens,output_tokens\n10,20\n30,40\n")
    done = rs.serve(SERVER, "llama3-8b", rs.Deployment(), path, concurrency=1).requests
    assert done["arrival"].to_list() == [0, done["finish"][0]]


def test_arrivals_may_be_dates_durations_or_times_with_a_unit():
    lengths = pl.DataFrame({"input_tokens": [5, 6], "output_tokens": [7, 8]})
    dates = pl.Series(["2026-01-01 12:00:00", "2026-01-01 12:01:00"]).str.to_datetime()
    for column in (dates, dates - dates[0], pl.Series(["0s", "1min"])):
        served = rs.serve(
            SERVER, "llama3-8b", rs.Deployment(), lengths.with_columns(arrival=column)
        )
        assert served.requests["arrival"].to_list() == [0, 60]


HEADER = "arrival,input_tokens,output_tokens\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "0,10,20\n1,many,20\n", "line 3: input_tokens='many' is not a count"),
        (HEADER + "0,10,20\n\n1,10,0\n", "line 4: output_tokens=0"),
        (HEADER + "soon,10,20\n", "line 2: arrival='soon'"),
        (HEADER + "0,10,20\n2026-01-01,10,20\n", "line 3: the column mixes dates"),
        (HEADER, "no request"),
        ("timestamp," + HEADER + "0,0,1,1\n", "both 'timestamp' and 'arrival'"),
        ("a,b\n1,2\n", "no header with the columns input_tokens, output_tokens"),
        ('{"timestamp": 0, "input_length": 5}\n', "no output_tokens"),
        ('{"timestamp": 0, "input_length": 5, "output_length": 5}\n{"time', "line 2 is not a JSON"),
    ],
)
def test_a_bad_file_is_an_error_that_names_its_line(tmp_path, text, message):
    with pytest.raises(rs.InputError, match=message):
        rs.serve(SERVER, "llama3-8b", rs.Deployment(), written(tmp_path, text))
