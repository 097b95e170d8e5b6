"""The output of Slurm's sacct, in the forms that its source prints."""

import re
from pathlib import Path

import pytest
import railsim as rs
from railsim.formats.job_tables import read_job_table, sacct

FIELDS = sacct.COMMAND.partition("--format=")[2].split(",")
FINISHED = {
    "JobID": "1",
    "JobName": "train",
    "Submit": "2026-01-05T08:00:00",
    "Start": "2026-01-05T08:30:00",
    "End": "2026-01-05T09:30:00",
    "Elapsed": "01:00:00",
    "AllocTRES": "billing=8,cpu=8,gres/gpu=8,mem=64G,node=1",
    "ReqTRES": "cpu=8,gres/gpu=8",
    "State": "COMPLETED",
    "Comment": "",
}
RUNNING = {"End": "Unknown", "State": "RUNNING"}
PENDING = {"Start": "Unknown", "End": "Unknown", "Elapsed": "00:00:00", "AllocTRES": ""}
PENDING |= {"State": "PENDING"}


@pytest.fixture
def read(tmp_path):
    def read(*jobs, fields=FIELDS, separator="|", ending=""):
        rows = [fields, *([(FINISHED | job)[field] for field in fields] for job in jobs)]
        path = tmp_path / "jobs.txt"
        path.write_text("".join(separator.join(row) + ending + "\n" for row in rows))
        return read_job_table(path)

    return read


def test_the_documented_command_asks_for_all_users_over_a_period(tmp_path):
    page = (Path(__file__).parents[2] / "docs/tasks/share_a_cluster.md").read_text()
    assert sacct.COMMAND in re.sub(r"\s*\\\n\s*", " ", page)
    (path := tmp_path / "jobs.txt").write_text("JobID    JobName  State\n------ ------ ------\n")
    with pytest.raises(rs.InputError, match=r"--allusers .*--starttime.*State"):
        read_job_table(path)


def test_a_bar_in_a_name_is_text(shared):
    cluster = rs.rail_only("dgx-h100", gpus=32)
    jobs = rs.tenants(cluster, shared / "data" / "user_files" / "sacct_pipe.txt").jobs
    assert jobs.select("arrival", "gpus", "duration").rows() == [(0, 8, 3600), (600, 16, 3600)]


@pytest.mark.parametrize("name", ['"open', 'shut"', '"a|b"', "|", "a||b|", "#1", "sum", "v1.2"])
@pytest.mark.parametrize("ending", ["", "|"], ids=["parsable2", "parsable"])
@pytest.mark.parametrize("place", [0, 1, len(FIELDS)])
def test_a_name_never_changes_the_jobs(read, name, ending, place):
    jobs = [{"JobID": "1", "JobName": name}, {"JobID": "2"}, {"JobID": "3", "JobName": name}]
    fields = [*FIELDS[:place], "JobName", *FIELDS[place:]]
    assert read(*jobs, fields=fields, ending=ending).table.equals(read(*jobs).table)


def test_two_columns_of_free_text_are_told_apart_by_what_lies_between_them(read):
    job, fields = {"JobName": "a|b", "Comment": "c|d|e"}, ["JobName", *FIELDS, "Comment"]
    assert read(job, fields=fields).table.equals(read(job).table)


@pytest.mark.parametrize("separator", ";,")
def test_another_delimiter_is_not_quoted_either(read, separator):
    jobs = [{"JobName": f'"a{separator}b'}, {"JobID": "2"}]
    table = read(*jobs, fields=["JobName", *FIELDS], separator=separator).table
    assert table.equals(read(*jobs).table)


def test_it_may_have_been_saved_again_as_csv(read):
    quoted = {"JobName": '"a,""b"', "AllocTRES": '"cpu=8,gres/gpu=8"'}
    assert read(quoted, fields=["JobName", *FIELDS], separator=",").table.equals(read({}).table)


@pytest.mark.parametrize(
    ("job", "columns", "reason"),
    [
        (RUNNING, "Elapsed AllocTRES State", "still running"),
        (RUNNING, "Elapsed AllocTRES End", "still running"),
        (RUNNING, "Start End AllocTRES", "still running"),
        # With --truncate, a running job ends where the period does.
        ({"State": "RUNNING"}, "Start End AllocTRES State", "still running"),
        ({"State": "SUSPENDED"}, "Elapsed AllocTRES State", "still running"),
        ({"State": "REQUEUED"}, "Elapsed AllocTRES State", "still running"),
        (PENDING, "Elapsed AllocTRES", "never started"),
        (PENDING, "Elapsed ReqTRES", "never started"),
        (PENDING | {"JobID": "2_[4-9%2]"}, "Start End ReqTRES", "never started"),
        ({"Start": "None", "State": "CANCELLED by 7"}, "Start End ReqTRES State", "never started"),
        ({"Elapsed": "00:00:00", "State": "CANCELLED by 7"}, "Elapsed ReqTRES State", "never"),
        ({"Elapsed": "INVALID"}, "Elapsed AllocTRES State", "does not know"),
        ({"Submit": "Unknown"}, "Elapsed AllocTRES State", "does not know"),
        ({"JobID": "1.batch"}, "Elapsed AllocTRES State", "steps"),
        ({"JobID": "1+0.0"}, "Elapsed AllocTRES State", "steps"),
        ({"AllocTRES": "cpu=4,gres/gpumem=0"}, "Elapsed AllocTRES State", "no GPU"),
    ],
)
def test_only_a_job_that_ran_to_its_end_counts(read, job, columns, reason):
    table, _, notes = read({}, {"JobID": "2"} | job, fields=["JobID", "Submit", *columns.split()])
    assert table.select("job", "gpus", "duration").rows() == [("1", 8, 3600)]
    assert re.fullmatch(rf"Left out: .*{reason}.* \(1\)\.", notes[0])


@pytest.mark.parametrize("state", ["FAILED", "TIMEOUT", "CANCELLED by 7", "PREEMPTED", "REQUEUED"])
def test_a_run_that_ended_badly_still_held_its_gpus(read, state):
    table, _, notes = read({"State": state})
    assert table["duration"].to_list() == [3600] and not notes


def test_a_table_that_cannot_show_running_jobs_says_so(read):
    assert "still running" in read({}, fields=["JobID", "Submit", "Elapsed", "AllocTRES"]).notes[0]


def test_the_parts_of_a_heterogeneous_job_are_one_job_for_each_run(read):
    again = {"Submit": "2026-01-05T10:00:00"}
    table, _, notes = read(
        {"JobID": "103+0", "AllocTRES": "cpu=1"},
        {"JobID": "103+1"},
        {"JobID": "103+2", "AllocTRES": "gres/gpu=16"},
        *({"JobID": f"103+{part}"} | again for part in range(3)),
        {"JobID": "104_1"},
        {"JobID": "104_2"},
    )
    expected = [("103", 0, 24), ("103", 7200, 24), ("104_1", 0, 8), ("104_2", 0, 8)]
    assert table.select("job", "arrival", "gpus").rows() == expected and not notes


@pytest.mark.parametrize(
    ("tres", "gpus"),
    [
        ("gres/gpu:h100=8,gres/gpu=8,gres/gpuutil=93", 8),
        ("gres/gpu:a100=2,gres/gpu:h100=4", 6),
        ("gres/gpu:3g.40gb=1,gres/gpumem=40G", 1),
        ("gpu:v100:4(IDX:0,1,2,3)", 4),
    ],
)
def test_typed_gpus_count_once(read, tres, gpus):
    assert read({"AllocTRES": tres}).table["gpus"].to_list() == [gpus]


@pytest.mark.parametrize(("elapsed", "seconds"), [("05:10", 310), ("2-03:04:05", 183_845)])
def test_elapsed_is_read_as_slurm_writes_it(read, elapsed, seconds):
    assert read({"Elapsed": elapsed}).table["duration"].to_list() == [seconds]


@pytest.mark.parametrize(
    ("job", "fields", "message"),
    [
        ({"AllocTRES": "cpu=8,gres/g"}, FIELDS, "line 2: AllocTRES.*is whole"),
        ({"JobName": "two\nlines"}, ["JobName", *FIELDS], "line 2: .* has 1.*line break"),
        ({"State": "A|B"}, FIELDS, "line 2: .* has 8. It is not clear"),
        ({"JobName": "batch"}, ["JobName", *FIELDS[1:]], "line 2: 'batch' is a step"),
        ({"Submit": "08:00:00"}, FIELDS, "SLURM_TIME_FORMAT"),
        ({"AllocTRES": "cpu=8"}, FIELDS, "AccountingStorageTRES"),
    ],
)
def test_what_cannot_be_read_says_how_to_get_it(read, job, fields, message):
    with pytest.raises(rs.InputError, match=message):
        read(job, fields=fields)
