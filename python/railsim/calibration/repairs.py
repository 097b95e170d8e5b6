"""Works out how long repairs take, from a fleet's trace of faults.

python -m railsim.calibration.repairs server_faults.json data/repair_times.csv
"""

import json
import sys
from pathlib import Path

import numpy as np
import polars as pl

from railsim._base.columns import Floats, floats
from railsim._base.files import write_atomically

_N_BINS = 100


def repairs_in(trace: Path) -> pl.DataFrame:
    """Returns the `Class` and the `hours` of each repair, from events that start and end faults."""
    events = pl.DataFrame(json.loads(trace.read_bytes())).unnest("fault_type")
    # The nth start of a fault on a server belongs with the nth end of that fault on that server.
    fault = ["node_id", "Class", "Desc"]
    numbered = events.with_columns(nth=pl.int_range(pl.len()).over(*fault, "event_type"))
    days = numbered.pivot("event_type", index=[*fault, "nth"], values="event_time")
    return days.select("Class", hours=24 * (pl.col("fault_end") - pl.col("fault_start")))


def percentiles(hours: Floats) -> pl.DataFrame:
    """Returns the mean of each hundredth of the sorted repairs, which keeps the overall mean."""
    means = np.repeat(np.sort(hours), _N_BINS).reshape(_N_BINS, -1).mean(axis=1)
    return pl.DataFrame({"percentile": np.arange(1, _N_BINS + 1), "hours": means.round(3)})


def main(trace: str, path: str) -> None:
    repairs = repairs_in(Path(trace))
    print(repairs.group_by("Class").agg(pl.len(), pl.mean("hours")).sort("len").write_csv())
    write_atomically(path, percentiles(floats(repairs["hours"])).write_csv())


if __name__ == "__main__":
    main(*sys.argv[1:3])
