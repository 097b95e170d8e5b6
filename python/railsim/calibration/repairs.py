"""Reads how long repairs take from a fleet's trace of faults.

python -m railsim.calibration.repairs server_faults.json data/repair_times.csv
"""

import json
import sys
from pathlib import Path

import numpy as np
import polars as pl

from railsim._base.columns import Floats, floats
from railsim._base.files import write_atomically

_PARTS = 100


def repairs_in(trace: Path) -> pl.DataFrame:
    """The `Class` and the `hours` of each repair in a trace of faults that start and end."""
    events = pl.DataFrame(json.loads(trace.read_bytes())).unnest("fault_type")
    same = ["node_id", "Class", "Desc"]
    nth = events.with_columns(nth=pl.int_range(pl.len()).over(*same, "event_type"))
    times = nth.pivot("event_type", index=[*same, "nth"], values="event_time")
    return times.select("Class", hours=24 * (pl.col("fault_end") - pl.col("fault_start")))


def percentiles(hours: Floats) -> pl.DataFrame:
    """The mean of each hundredth of the repairs, which keeps the mean of them all."""
    means = np.repeat(np.sort(hours), _PARTS).reshape(_PARTS, -1).mean(axis=1)
    return pl.DataFrame({"percentile": np.arange(1, _PARTS + 1), "hours": means.round(3)})


if __name__ == "__main__":
    repairs = repairs_in(Path(sys.argv[1]))
    print(repairs.group_by("Class").agg(pl.len(), pl.mean("hours")).sort("len").write_csv())
    write_atomically(sys.argv[2], percentiles(floats(repairs["hours"])).write_csv())
