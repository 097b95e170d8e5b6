"""Tables of jobs from CSV and from Slurm."""

import pytest
import railsim as rs

SACCT = """JobID|JobName|Submit|Start|Elapsed|AllocTRES|State
11|big|2026-03-01T10:00:00|2026-03-01T10:05:00|1-02:00:30|cpu=64,gres/gpu:h100=16,gres/gpu=16|COMPLETED
11.batch|batch|2026-03-01T10:05:00|2026-03-01T10:05:00|1-02:00:30|cpu=32,gres/gpu=8|COMPLETED
12_3|a,b|2026-03-01T10:01:30|2026-03-01T10:02:00|05:10|gres/gpumem=80G,gres/gpu:a100=2,mem=1G|FAILED
13|cpu|2026-03-01T09:00:00|2026-03-01T09:00:00|00:10:00|cpu=4,mem=1G|COMPLETED
14|waits|2026-03-01T11:00:00|Unknown|00:00:00||PENDING
"""


@pytest.fixture
def played(tmp_path):
    def play(text):
        (tmp_path / "jobs.csv").write_text(text)
        return rs.tenants(rs.rail_optimized("dgx-h100", gpus=32), tmp_path / "jobs.csv")

    return play


def test_sacct_gives_the_jobs_that_ran_on_gpus(played):
    tenancy = played(SACCT)
    rows = tenancy.jobs.select("job", "arrival", "gpus", "duration", "kind").rows()
    assert rows == [("11", 0, 16, 93_630, "dense"), ("12_3", 90, 2, 310, "dense")]
    assert tenancy.notes[:3] == (
        "Left out: steps of jobs (1).",
        "Left out: jobs that had no GPU (1).",
        "Left out: jobs that never started (1).",
    )


def test_a_csv_as_a_spreadsheet_saves_it_reads_like_a_clean_one(played):
    clean = played("job,arrival,gpus,duration,kind\na,0,16,5400,moe\nb,60,8,1800,dense\n")
    saved = "\ufeffOur jobs\r\n\r\nJob;Arrival (min);GPUs;Duration [h];Kind\r\n"
    saved += "a;0;16;1,5;MoE\r\n;;;;\r\nb;1;8;30min;Dense\r\nTotal;1;24;2;\r\n"
    assert played(saved).jobs.equals(clean.jobs)


def test_a_row_may_name_its_model_and_plan(played):
    text = (
        "arrival,gpus,duration,model,plan\n0,16,1h,mixtral-8x7b,dp16 ep8 global_batch=32\n0,1,1,,\n"
    )
    tenancy = played(text)
    assert tenancy.jobs["kind"].to_list() == ["moe", "dense"]
    assert not any("assumed" in note for note in tenancy.notes)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0,64,5,dense,", "line 3: gpus=64 is more than"),
        ("0,8,-5,dense,", "line 3: duration='-5'"),
        ("0,1.024,5,dense,", "line 3: gpus='1.024' is not a count"),
        ("0,8,5,sparse,", "line 3: kind='sparse' is unknown"),
        ("2026-13-01,8,5,dense,", "line 3: arrival='2026-13-01' is not an ISO date"),
        ("0,8,5,dense,tp8", "line 3: plan='tp8' has no batch"),
    ],
)
def test_a_wrong_line_is_named(played, row, message):
    with pytest.raises(rs.InputError, match=message):
        played(f"arrival,gpus,duration,kind,plan\n0,8,5,dense,\n{row}\n")


def test_sacct_without_gpus_says_how_to_ask_for_them(played):
    with pytest.raises(rs.InputError, match="AllocTRES"):
        played("JobID|Submit|Elapsed\n1|2026-03-01T10:00:00|00:01:00\n")


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!", "#NAME?"])
def test_a_spreadsheets_error_is_no_comment(tmp_path, error):
    (path := tmp_path / "jobs.csv").write_text(
        f"arrival,gpus,duration\n# fine\n{error},8,9\n0,8,9\n"
    )
    with pytest.raises(rs.InputError, match="line 3"):
        rs.tenants(rs.fat_tree("dgx-h100", gpus=8), path)
