"""Times the flow engine against SimGrid on the same flows, and measures what a tolerance costs."""

import argparse
import math
import re
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import simgrid
from railsim.workloads.flows import simulate_flows
from simgrid import EngineMeasurement
from timing import in_a_fresh_process
from traffic import LinksAndFlows, all_to_all, arrivals

AGREEMENT = 1e-9
SECONDS_OF_REPEATS = 2.0

TrafficMaker = partial[LinksAndFlows]
ResultCells = dict[str, str]


def equal(gpus: int) -> TrafficMaker:
    return partial(all_to_all, gpus)


def skewed(gpus: int) -> TrafficMaker:
    return partial(all_to_all, gpus, skew=1)


def stream(gpus: int, flows: int) -> TrafficMaker:
    return partial(arrivals, gpus, flows)


def name_of(case: TrafficMaker) -> str:
    arguments = [*map(str, case.args), *(f"{key}={value}" for key, value in case.keywords.items())]
    return f"{case.func.__name__}({', '.join(arguments)})"


def measure(traffic: LinksAndFlows, tolerance: float = 0.0) -> EngineMeasurement:
    return in_a_fresh_process(partial(_best_of_repeats, traffic, tolerance))


def _best_of_repeats(traffic: LinksAndFlows, tolerance: float) -> EngineMeasurement:
    seconds: list[float] = []
    while sum(seconds) < SECONDS_OF_REPEATS:
        began = time.process_time()
        finish = simulate_flows(*traffic, tolerance=tolerance)["finish"].to_numpy()
        seconds.append(time.process_time() - began)
    # `getrusage` would count the parent's peak too, and the parent holds all the flows.
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(?P<kib>\d+)", status.read_text()) if status.exists() else None
    return EngineMeasurement(min(seconds), int(peak["kib"]) * 1024 if peak else math.nan, finish)


def _cells(case: TrafficMaker, ours: EngineMeasurement) -> ResultCells:
    return {
        "workload": name_of(case),
        "flows": f"{len(ours.finish):,}",
        "railsim": f"{ours.cpu_seconds:.3g} s",
        "peak": f"{ours.peak_bytes / 1e6:.0f} MB",
    }


def against_simgrid(
    cases: list[tuple[TrafficMaker, list[float]]], mode: str
) -> Iterator[ResultCells]:
    """Compares each case at each of its tolerances. Above 0, only the last finish has to agree."""
    for case, tolerances in cases:
        traffic = case()
        reference = simgrid.play(*traffic, mode)
        for tolerance in tolerances:
            ours = measure(traffic, tolerance)
            ratios = (
                ours.finish.max() / reference.finish.max()
                if tolerance
                else ours.finish / reference.finish
            )
            if not (gap := np.abs(ratios - 1).max()) <= (tolerance or AGREEMENT):
                sys.exit(f"{name_of(case)}: finish times differ from SimGrid's by {gap:.1e}")
            yield _cells(case, ours) | {
                "tolerance": f"{tolerance:g}",
                "SimGrid": f"{reference.cpu_seconds:.3g} s",
                "its peak": f"{reference.peak_bytes / 1e6:.0f} MB",
                "ratio": f"{reference.cpu_seconds / ours.cpu_seconds:,.0f}×",
                "gap": f"{gap:.0e}",
            }


def errors(cases: list[TrafficMaker], tolerances: list[float]) -> Iterator[ResultCells]:
    for case in cases:
        traffic = case()
        exact = measure(traffic)
        for tolerance in tolerances:
            approximate = measure(traffic, tolerance)
            last = abs(approximate.finish.max() / exact.finish.max() - 1)
            if not last <= tolerance:
                sys.exit(f"{name_of(case)}: the last finish is off by {last:.2%}")
            single = np.abs(approximate.finish / exact.finish - 1)
            yield {
                "workload": name_of(case),
                "tolerance": f"{tolerance:g}",
                "speed-up": f"{exact.cpu_seconds / approximate.cpu_seconds:.1f}×",
                "last finish": f"{last:.3%}",
                "median flow": f"{np.median(single):.3%}",
                "99th percentile": f"{np.quantile(single, 0.99):.2%}",
                "worst flow": f"{single.max():.1%}",
            }


def growth(series: list[tuple[list[TrafficMaker], float]]) -> Iterator[ResultCells]:
    for cases, tolerance in series:
        previous = None
        for case in cases:
            ours = measure(case(), tolerance)
            power = ""
            if previous:
                more_flows = len(ours.finish) / len(previous.finish)
                power = f"{math.log(ours.cpu_seconds / previous.cpu_seconds, more_flows):.1f}"
            yield _cells(case, ours) | {"tolerance": f"{tolerance:g}", "time ∝ flows^": power}
            previous = ours


def show(title: str, rows: Iterator[ResultCells]) -> None:
    print(f"\n{title}\n", flush=True)
    with pl.Config(
        tbl_formatting="MARKDOWN",
        tbl_hide_column_data_types=True,
        tbl_hide_dataframe_shape=True,
        tbl_rows=-1,
        tbl_cols=-1,
        tbl_width_chars=200,
    ):
        print(pl.DataFrame(list(rows)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="full sizes: about ten minutes")
    parser.add_argument("--simgrid", choices=["Full", "Lazy", "off"], default="Full")
    options = parser.parse_args()
    if options.full:
        compared = [(equal(256), [0.0]), (stream(1024, 20_480), [0.0]), (skewed(128), [0.0, 0.01])]
        sizes = [256, 1024]
        streams = [20_480, 327_680]
        exact_sizes = [128, 256]
    else:
        compared = [(equal(96), [0.0]), (stream(256, 5120), [0.0]), (skewed(64), [0.0, 0.01])]
        sizes = [128, 256]
        streams = [5120, 20_480]
        exact_sizes = [64, 128]

    if obstacle := ("--simgrid is off" if options.simgrid == "off" else simgrid.build()):
        print(f"No comparison with SimGrid: {obstacle}.")
    else:
        show("Against SimGrid, in CPU seconds", against_simgrid(compared, options.simgrid))
    series = [
        ([equal(gpus) for gpus in sizes], 0.0),
        ([stream(1024, flows) for flows in streams], 0.0),
        ([skewed(gpus) for gpus in exact_sizes], 0.0),
        ([skewed(gpus) for gpus in sizes], 0.01),
    ]
    show("Growth with the number of flows", growth(series))
    show("Errors under a tolerance", errors([skewed(exact_sizes[-1])], [0.001, 0.01, 0.1]))


if __name__ == "__main__":
    main()
