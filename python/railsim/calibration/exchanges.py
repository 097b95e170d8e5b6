"""Fits DeepEP's constants to its published exchanges.

python -m railsim.calibration.exchanges [data/deepep_constants.csv]
"""

import sys
from dataclasses import asdict, replace
from functools import cache

import numpy as np
import polars as pl

from railsim._base.columns import Floats, floats
from railsim._base.files import write_atomically
from railsim._base.resources import data_table
from railsim.collectives.candidates import Candidate
from railsim.collectives.deepep import MODES, DeepEp, algorithm_of
from railsim.fabric import rail_optimized
from railsim.training import expert_exchange
from railsim.workloads import Simulator

_SHARED = {"launch": 2e-5, "step_across": 1e-5, "peer_latency": 2e-6}
_SHARED |= {"efficiency_inside": 0.7, "efficiency_across": 0.9}
_STARTS = {
    "throughput": _SHARED | {"combine_launch": 2e-5, "forwarding": 0.07},
    "latency": _SHARED | {"peer_cost": 0.02},
}
# A constant e times its start costs as much as missing one row by this much.
_PULL = 0.05
# DeepEP's tests send a token to at most so many servers, whatever groups the model has.
_SERVERS_A_TOKEN = 4


@cache
def _routed(mode: str, domain: str, ep: int, op: str) -> tuple[Candidate, float]:
    """An exchange, and its size for each token of a rank."""
    cluster = rail_optimized(domain, gpus=ep)
    result = expert_exchange(
        cluster, "deepseek-v3", op, tokens=1, mode=mode, domains_per_token=_SERVERS_A_TOKEN
    )
    return Simulator(cluster).candidates(result.run.workloads[0].calls[0])[0], result.size


def misses(rows: pl.DataFrame, constants: DeepEp) -> Floats:
    """The logarithm of each predicted time over the measured one, in the order of their groups."""
    found = []
    for (domain, ep, op), same in rows.group_by("domain", "ep", "op", maintain_order=True):
        candidate, size = _routed(constants.mode, domain, ep, op)
        unit, algorithm = candidate.cluster.domain, algorithm_of(op, MODES[constants.mode])
        protocol = constants.protocol(algorithm, unit, ep // unit.size)
        times = candidate.times([protocol], size * floats(same["tokens"]))
        found.append(np.log(times * 1e6 / floats(same["time_us"])))
    return np.hstack(found)


def fit(rows: pl.DataFrame, mode: str) -> DeepEp:
    from scipy.optimize import least_squares

    def constants(logs: Floats) -> DeepEp:
        return DeepEp(mode, **dict(zip(_STARTS[mode], np.exp(logs).tolist(), strict=True)))

    def residuals(logs: Floats) -> Floats:
        return np.append(misses(rows, constants(logs)), _PULL * (logs - start))

    start = np.log([*_STARTS[mode].values()])
    return constants(least_squares(residuals, start, bounds=(-np.inf, 0), diff_step=1e-4).x)


def left_out_errors(rows: pl.DataFrame, mode: str) -> Floats:
    """Each row's error under constants that were fitted without any row of its ep."""
    each = (
        misses(rows.filter(ep=ep), fit(rows.filter(pl.col("ep") != ep), mode))
        for ep in rows["ep"].unique().sort()
    )
    return np.expm1(np.hstack([*each]))


def fitted_table() -> pl.DataFrame:
    found = []
    for mode in MODES:
        rows = data_table("measured_exchanges.csv").filter(pl.col("fault").is_null(), mode=mode)
        error = float(np.median(np.abs(left_out_errors(rows, mode))))
        found.append(asdict(replace(fit(rows, mode), left_out_error=error)))
    return pl.DataFrame(found).with_columns(pl.col(pl.Float64).round_sig_figs(3))


if __name__ == "__main__":
    print(table := fitted_table().write_csv())
    for path in sys.argv[1:2]:
        write_atomically(path, table)
