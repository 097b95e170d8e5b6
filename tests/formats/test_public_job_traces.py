"""Tables of jobs under the headers of the public traces. The rows are our own."""

import pytest
import railsim as rs
from railsim.cli import app
from railsim.formats.job_tables import read_job_table
from typer.testing import CliRunner

ONE_DESIGN = ["--domain", "dgx-h100", "--planes", "1", "--draws", "1"]
TRACES = {
    "acme": """job_id,node_num,gpu_num,state,submit_time,start_time,end_time,duration
a,2,16,FAILED,2023-03-01 08:00:00+08:00,2023-03-01 08:01:00+08:00,2023-03-01 08:03:00+08:00,120
b,1,8,RUNNING,2023-03-01 08:00:10+08:00,2023-03-01 08:01:00+08:00,,50
c,1,4,COMPLETED,2023-03-01 00:00:30+00:00,2023-03-01 00:01:00+00:00,2023-03-01 00:02:00+00:00,60
""",
    "philly": """jobid,status,submitted_time,num_gpus,run_time (min)
a,Pass,2017-10-07 01:00:00,16,2
c,Killed,2017-10-07 01:00:30,4,1
""",
    "pai_tasks": """job_name,task_name,inst_num,status,start_time,end_time,plan_cpu,plan_gpu
a,ps,2.0,Terminated,0.0,125.0,600.0,
a,worker,7.0,Terminated,0.0,120.0,600.0,200.0
a,evaluator,2.0,Terminated,0.0,100.0,600.0,100.0
b,worker,1.0,Running,10.0,,600.0,100.0
c,worker,4.0,Failed,30.0,90.0,600.0,25.0
""",
    "pai_simulator": """job_id,num_inst,submit_time,num_cpu,num_gpu,duration
a,8.0,0,6.0,2.0,120
c,4.0,30,6.0,0.5,60
""",
    "alibaba_pods": """name,num_gpu,pod_phase,creation_time,deletion_time,scheduled_time
a,16,Succeeded,0,125,5
b,1,Pending,10,500,
c,4,Failed,30,100,40
""",
    "by_node": """job,nodes,gpus_per_node,Submit time (min),duration
a,2,8,0,120
c,1,4,0.5,60
""",
}


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "jobs.csv").write_text(text)
        return read_job_table(tmp_path / "jobs.csv")

    return read


@pytest.mark.parametrize(
    ("name", "jobs"),
    [
        ("cpu_jobs_a.csv", [(0, 32, 7200), (3600, 8, 900)]),
        ("job_headers_a.csv", [(0, 1, 160), (30, 8, 900)]),
        ("job_headers_c.csv", [(0, 16, 41_000), (60, 32, 7200)]),
    ],
)
def test_a_users_table_gives_its_jobs(shared, name, jobs):
    table = read_job_table(shared / "data" / "user_files" / name).table
    assert table.select("arrival", "gpus", "duration").rows() == jobs


def test_the_note_on_jobs_with_no_gpu_reaches_the_user(shared):
    path, note = shared / "data" / "user_files" / "cpu_jobs_a.csv", "jobs that had no GPU (1)"
    assert note in str(rs.tenants(rs.rail_only("dgx-h100", gpus=32), path))
    options = ["--gpus", "32", "--network", "rail-only"]
    assert note in CliRunner().invoke(app, ["tenants", str(path), *options]).output
    assert (
        note
        in CliRunner().invoke(app, ["advise", "--jobs", str(path), *options, *ONE_DESIGN]).output
    )


@pytest.mark.parametrize("trace", TRACES)
def test_each_trace_gives_the_same_two_jobs(read, trace):
    rows = read(TRACES[trace]).table.select("job", "arrival", "gpus", "duration").rows()
    assert rows == [("a", 0, 16, 120), ("c", 30, 4, 60)]


def test_a_part_of_a_gpu_is_rounded_up_with_a_note(read):
    assert any("a fraction of a GPU (1)" in note for note in read(TRACES["pai_simulator"]).notes)


def test_a_column_named_gpus_is_the_whole_job(read):
    assert read("arrival,gpus,workers,duration\n0,8,4,60\n").table["gpus"].to_list() == [8]


def test_a_plan_can_give_the_gpus(tmp_path):
    text = "arrival,gpus,duration,model,plan\n0,,60,llama3-8b,dp8 zero1 global_batch=8\n"
    (path := tmp_path / "jobs.csv").write_text(text)
    assert rs.tenants(rs.rail_only("dgx-h100", gpus=8), path).jobs["gpus"].to_list() == [8]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("arrival,num_gpus,workers,duration\n0,8,4,60", "line 2: workers=4.*'gpus_per_worker'"),
        ("arrival,gpus_per_node,duration\n0,8,60", "Add a column of nodes"),
        ("Our jobs\narrival,cards,duration\n0,8,60", "Line 2 lacks gpus"),
        ("arrival,gpus,gpus,duration\n0,8,4,60", "two columns are named 'gpus'"),
        ("arrival,gpus,end\n0,8,60", "an end and no start"),
        ("start,gpus,end\n90,8,60", "line 2: the job ends before it starts"),
        ("arrival,gpus,duration\n0,0.5,60", "line 2: gpus='0.5' is not a count"),
        ('arrival,gpus,duration,job\n0,8,60,"a\n0,8,60,b\n', "line 2: a quote is left open"),
    ],
)
def test_what_is_not_clear_is_refused(read, text, message):
    with pytest.raises(rs.InputError, match=message):
        read(text)
