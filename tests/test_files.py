import os
import stat
import subprocess
import sys
from unittest import mock

import polars as pl
import pytest
import railsim as rs
from railsim._base.files import read_text, write_atomically
from railsim._base.sheets import csv_text
from railsim.cli import app
from typer.testing import CliRunner

CLUSTER = 'network = "rail-only"\ndomain = "dgx-h100"\ngpus = 16\n'


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = write_atomically(tmp_path / "a.txt", "old")
    full = OSError(28, "No space left on device")
    with mock.patch("os.fsync", side_effect=full), pytest.raises(rs.InputError, match="No space"):
        write_atomically(path, "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_writing_follows_a_link_and_keeps_the_mode(tmp_path):
    real, link = write_atomically(tmp_path / "real", "old"), tmp_path / "link"
    real.chmod(0o640)
    link.symlink_to(real)
    write_atomically(link, "new")
    assert link.is_symlink() and real.read_text() == "new"
    assert stat.S_IMODE(real.stat().st_mode) == 0o640


def test_a_read_only_file_is_kept(tmp_path):
    path = write_atomically(tmp_path / "a", "old")
    # Root may write to any file, whatever its mode.
    with mock.patch("os.access", return_value=False), pytest.raises(rs.InputError, match="only"):
        write_atomically(path, "new")
    assert path.read_text() == "old"


def test_a_pipe_is_written_to_if_it_has_a_reader_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(rs.InputError, match="Cannot write"):
        write_atomically(pipe, "x")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_atomically(pipe, "text")
        assert reader.read() == "text" and pipe.is_fifo()


def test_standard_output_is_added_to_where_it_leads_to_a_file(tmp_path):
    log = write_atomically(tmp_path / "log", "old\n")
    code = (
        "from railsim._base.files import write_atomically; write_atomically('/dev/stdout', 'new')"
    )
    with log.open("a") as out:
        subprocess.run([sys.executable, "-c", code], stdout=out, check=True)
    assert log.read_text() == "old\nnew"


@pytest.mark.parametrize(
    "line",
    [
        "compare --model llama3-8b --global-batch 16 --report",
        "synthesize all_gather --method greedy --chunks 1 --msccl",
    ],
)
@pytest.mark.parametrize("output", ["c.toml", "link"])
def test_a_command_never_writes_over_its_input(tmp_path, line, output):
    cluster = write_atomically(tmp_path / "c.toml", CLUSTER)
    (tmp_path / "link").symlink_to(cluster)
    words = [*line.split(), str(tmp_path / output), "--cluster", str(cluster)]
    assert "is an input" in str(CliRunner().invoke(app, words).exception)
    assert cluster.read_text() == CLUSTER


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("radix = " + "9" * 5000, "200 digits"),
        ("radix = 0x" + "f" * 5000, "200 digits"),
        ("a." * 20_000 + "a = 1", "16 dotted parts"),
        ("[" + "'a' . " * 20_000 + "a]", "16 dotted parts"),
    ],
    ids=["decimal", "hexadecimal", "key", "table"],
)
def test_toml_past_the_limits_is_refused(tmp_path, line, message):
    with pytest.raises(rs.InputError, match=f"line 4: .*{message}"):
        rs.read_cluster(write_atomically(tmp_path / "c.toml", CLUSTER + line))


def test_an_argument_of_thousands_of_digits_is_named():
    with pytest.raises(rs.InputError, match="gpus=<thousands of digits>"):
        rs.rail_only("dgx-h100", gpus=10**5000)


@pytest.mark.parametrize("figure", ["5\0\0" + "0GB/s\n", "5\0\0"])
def test_a_figure_with_nuls_in_it_is_refused(tmp_path, figure):
    with pytest.raises(rs.InputError, match="NUL"):
        rs.read_cluster(
            write_atomically(tmp_path / "e.csv", f"src,dst,bandwidth\ngpu0,gpu1,{figure}")
        )


def test_a_row_of_a_log_with_nuls_in_a_figure_is_left_out(tmp_path):
    row = "1073741824 268435456 float sum -1 45400 23.65 44.35 0 45400 23.65 44.35 0\n"
    log = write_atomically(tmp_path / "a.log", row + row.replace("45400", "45\0\0\0", 1))
    assert rs.read_nccl_tests(log)["time"].to_list() == pytest.approx([0.0454])


def test_text_in_csv_cannot_pass_for_a_formula():
    assert csv_text(pl.DataFrame({"name": ["=1+1"], "x": [-1]})) == "name,x\n'=1+1,-1\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text", ["é", "Zürich", "a;1µs\n", "“€5” – ×2", "a,b\n" * 9000 + "1 µs", ""]
)
def test_text_reads_the_same_in_any_usual_encoding(tmp_path, encoding, text):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a") == text


def test_colour_codes_and_nuls_inside_a_file_are_left_for_its_reader(tmp_path):
    (tmp_path / "a").write_bytes(b"\x1b[1m5\x000\r\n")
    assert read_text(tmp_path / "a") == "\x1b[1m5\x000\n"
