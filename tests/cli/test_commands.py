import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import railsim as rs
from answers import railsim
from browser import assert_works_offline
from railsim._base.units import format_time
from railsim.cli import app

SMALL = "--gpus 128 --radix 16"
MODEL = "--model llama3-8b --global-batch 128"
ONE_DESIGN = "--domain dgx-h100 --nic-bandwidth 400Gb/s --oversubscription 1"


@pytest.mark.parametrize(
    "name", ["", *(one.name or one.callback.__name__ for one in app.registered_commands)]
)
def test_every_command_has_help(name):
    assert "Usage" in railsim(f"{name} --help").stdout


@pytest.mark.parametrize(
    "line",
    [
        f"compare {SMALL} {MODEL}",
        f"cost {SMALL}",
        f"collective all_gather 1GB --ranks 0-7,16 {SMALL}",
        f"failures {SMALL} {MODEL} --trials 3 --network rail-only",
        f"advise {SMALL} {MODEL} {ONE_DESIGN} --planes 1",
        f"tenants {SMALL} --days 0.03",
        f"tenants {SMALL} --days 0.03 --by-kind --faults 0.02 --pod 32",
        "cost --cluster deepseek --prices shop",
    ],
)
def test_json_and_csv_hold_the_same_rows_as_each_other(line):
    rows = json.loads(railsim(line, "--json").stdout)
    cells = list(csv.DictReader(io.StringIO(railsim(line, "--csv").stdout)))
    assert len(rows) == len(cells) > 0
    for name, cell in cells[0].items():
        assert cell == ("" if rows[0][name] is None else str(rows[0][name]))
    assert str(next(iter(rows[0].values()))) in railsim(line).stdout


def test_compare_prints_what_the_package_computes():
    only, full, tree = json.loads(railsim(f"compare {SMALL} {MODEL} --json").stdout)
    cluster = rs.rail_only("dgx-h100", gpus=128, radix=16)
    best = rs.best_plans(cluster, "llama3-8b", global_batch=128, top=1)
    assert (only["name"], full["name"], tree["name"]) == ("rail-only", "rail-optimized", "fat-tree")
    assert only["dollars"] == rs.cost(cluster).dollars < full["dollars"]
    assert only["all_to_all"] == rs.collective(cluster, "all_to_all", "1GiB").time
    assert (only["step_time"], only["mfu"]) == (best["time"][0], best["mfu"][0])
    assert 0.9 < only["goodput"] < 1


def test_compare_leaves_a_time_null_where_there_is_no_route():
    table = rs.compare([rs.rail_only("dgx-h100", gpus=16, relay="none")])
    assert table["all_to_all"][0] is None and table["all_reduce"][0] > 0


def test_compare_keeps_its_table_when_one_question_is_too_large():
    table = rs.compare([rs.fat_tree("dgx-h100", gpus=4096)], routing="ecmp", tolerance=0)
    [row] = table.to_dicts()
    assert row["all_to_all"] is None and "No all_to_all" in row["notes"] and row["dollars"] > 0


def test_an_entry_that_no_measurement_backs_says_so():
    assert "No measurement backs gaudi3" in railsim("compare --domain gaudi3 --gpus 16").stdout


def test_a_report_on_your_own_clusters_works_offline_and_keeps_names_as_text(tmp_path):
    name = "</script><b>[red]ours"
    file = rs.rail_only("dgx-h100", gpus=32, name=name).fail(nics=[1]).to_toml(tmp_path / "c.toml")
    shown = railsim("compare --cluster", file, "--cluster", file, "--report", tmp_path / "r.html")
    assert name in shown.stdout
    assert name not in (tmp_path / "r.html").read_text()
    assert_works_offline(tmp_path / "r.html")


def test_advise_takes_a_whole_workload_and_writes_its_report_and_its_cables(tmp_path):
    report, cables = tmp_path / "r.html", tmp_path / "cables.csv"
    workload = f"{MODEL} --serve llama3-8b --share training=3 --share serving=1"
    line = f"advise {SMALL} {workload} {ONE_DESIGN} --network fat-tree --technology roce --planes 1"
    assert "does the most work" in railsim(f"{line} --radix 64", "--report", report).stdout
    assert "Serving, 25% of the time" in assert_works_offline(report).text
    railsim(f"advise --gpus 16 {MODEL} {ONE_DESIGN} --network fat-tree --cables", cables)
    assert len(list(csv.DictReader(cables.open()))) == 16


def test_notebooks_are_copied_out_and_overwrite_nothing(tmp_path):
    (tmp_path / "01_tour.ipynb").write_text("mine")
    railsim("notebooks", tmp_path)
    assert (tmp_path / "01_tour.ipynb").read_text() == "mine"
    assert json.loads((tmp_path / "03_all_to_all.ipynb").read_text())["cells"]


@pytest.mark.parametrize(
    ("line", "message"),
    [("compare --gpus 1001", "Use 1000 or 1008"), ("cost", "Give --gpus")],
)
def test_bad_input_ends_with_one_line_and_no_traceback(line, message):
    command = [Path(sys.executable).with_name("railsim"), *line.split()]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (2, "", 1)
    assert message in ended.stderr


def test_a_file_of_jobs_is_played_and_advised_on(tmp_path):
    jobs, fates, report = (tmp_path / name for name in ("jobs.csv", "fates.csv", "report.html"))
    jobs.write_text("job,arrival,gpus,duration,kind\n=a,0,128,1h,moe\nb,0,128,1h,dense\n")
    assert (
        "100.0%" in railsim(f"tenants {SMALL} --network fat-tree", jobs, "--output", fates).stdout
    )
    rows = list(csv.DictReader(fates.open()))
    assert [(row["job"], float(row["start"])) for row in rows] == [
        ("'=a", 0),
        ("b", pytest.approx(3600, rel=1e-3)),
    ]
    advice = railsim(f"advise {SMALL} {ONE_DESIGN} --planes 1 --jobs", jobs, "--report", report)
    assert "does the most work" in advice.stdout and "H100 hours" in report.read_text()


@pytest.mark.parametrize(
    ("line", "column", "written"),
    [
        (f"tenants {SMALL} --days 0.03", "efficiency", "{:.1%}".format),
        (f"compare {SMALL} --faults 0.1", "all_to_all", format_time),
    ],
)
def test_a_printed_figure_that_depends_on_a_draw_spans_three_seeds(line, column, written):
    line += " --network rail-only"
    each = [json.loads(railsim(f"{line} --seed {n} --json").stdout)[0][column] for n in range(3)]
    printed = railsim(line).stdout
    assert f"{written(min(each)).split()[0]} to {written(max(each))}" in printed
    assert "seeds 0 to 2" in printed
    assert f"  {written(each[0])} " in railsim(f"{line} --draws 1").stdout


def test_a_table_of_jobs_from_a_pipe_serves_every_seed():
    reading, writing = os.pipe()
    os.write(writing, b"arrival,duration,gpus\n0,60,16\n1,60,32\n")
    os.close(writing)
    printed = railsim(f"tenants /dev/fd/{reading} {SMALL} --placement random").stdout
    os.close(reading)
    assert "2 jobs" in printed and "seeds 0 to 2" in printed
