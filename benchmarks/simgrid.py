"""Builds and runs the SimGrid driver."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import polars as pl
from railsim._base.columns import Floats, floats

SOURCE = Path(__file__).with_name("simgrid_driver.cpp")
PROGRAM = Path(__file__).parents[1] / "target" / "benchmarks" / "simgrid_driver"
PLAIN_MAX_MIN = [
    "--cfg=network/model:CM02",
    "--cfg=network/crosstraffic:0",
    "--cfg=network/TCP-gamma:0",
    # The default of a nanosecond merges events that lie closer.
    "--cfg=surf/precision:1e-15",
    "--log=root.thres:error",
]


@dataclass(frozen=True)
class EngineMeasurement:
    cpu_seconds: float
    peak_bytes: float
    finish: Floats


def build() -> str | None:
    """Compiles the driver if it is out of date. Returns the reason if that fails, or else None."""
    if PROGRAM.exists() and PROGRAM.stat().st_mtime >= SOURCE.stat().st_mtime:
        return None
    if not (compiler := shutil.which("c++")):
        return "there is no C++ compiler"
    PROGRAM.parent.mkdir(parents=True, exist_ok=True)
    command = [compiler, "-O2", "-std=c++17", str(SOURCE), "-o", str(PROGRAM), "-lsimgrid"]
    compiled = subprocess.run(command, capture_output=True, text=True)
    errors = [line for line in compiled.stderr.splitlines() if "error" in line]
    return f"the driver needs libsimgrid-dev 3.32 ({errors[:1]})" if compiled.returncode else None


def play(links: pl.DataFrame, flows: pl.DataFrame, mode: str) -> EngineMeasurement:
    words = [links.height, *links["bandwidth"], flows.height]
    for *ends_and_figures, path in flows.select("src", "dst", "size", "start", "path").rows():
        words += [*ends_and_figures, len(path), *path]
    answer = subprocess.run(
        [str(PROGRAM), *PLAIN_MAX_MIN, f"--cfg=network/optim:{mode}"],
        input=" ".join(map(str, words)),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    seconds, peak, *finish = map(float, answer.stdout.split())
    return EngineMeasurement(seconds, peak, floats(finish))
