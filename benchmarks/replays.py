"""Replays real profiler traces, and writes how far each step is from its recorded one.

python benchmarks/replays.py FOLDER data/replayed_traces.csv

FOLDER has a sources.csv that names each trace's file, repository, path, commit and format.
"""

import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl
import railsim as rs
from railsim._base.divisors import ceil_div

# No trace says what its network was, so this one is assumed for all.
DOMAIN = rs.domain("dgx-a100")


def replayed(path: Path) -> dict[str, Any]:
    """Replays a trace, and returns its times in seconds per step.

    Communication is that of one GPU, summed over the kinds of collective.
    """
    trace = rs.read_trace(path)
    cluster = rs.rail_optimized(DOMAIN, gpus=ceil_div(trace.n_gpus, DOMAIN.size) * DOMAIN.size)
    run = rs.simulate(cluster, trace)
    kinds = trace.communication(run)
    return {
        "gpus": trace.n_gpus,
        "steps": trace.steps,
        "recorded": trace.step_time,
        "put_back": rs.simulate(cluster, trace.as_recorded()).time / trace.steps,
        "simulated": run.time / trace.steps,
        "recorded_communication": kinds["recorded"].sum(),
        "simulated_communication": kinds["time"].sum(),
    }


def rows_of(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the row of a trace. An archive of all ranks also has a row for its first rank."""
    name = path.name.partition(".")[0]
    if not tarfile.is_tarfile(path):
        yield {"trace": name, "ranks_traced": 1} | replayed(path)
        return
    with tarfile.open(path) as archive, tempfile.TemporaryDirectory() as folder:
        ranks = sorted(member.name for member in archive if member.isfile())
        first = archive.extractfile(ranks[0])
        assert first is not None
        alone = Path(folder) / Path(ranks[0]).name
        alone.write_bytes(first.read())
        yield {"trace": name, "ranks_traced": len(ranks)} | replayed(path)
        yield {"trace": f"{name}_rank0", "ranks_traced": 1} | replayed(alone)


def table_of(folder: Path) -> pl.DataFrame:
    listed = pl.read_csv(folder / "sources.csv").filter(format="Kineto JSON")
    source = "{repository}:{path}@{commit:.12} ({licence})"
    return pl.DataFrame(
        row | {"assumed": f"rail-optimized {DOMAIN.name}", "source": source.format(**file)}
        for file in listed.iter_rows(named=True)
        for row in rows_of(folder / file["file"])
    )


if __name__ == "__main__":
    table_of(Path(sys.argv[1])).write_csv(sys.argv[2], float_precision=6)
