"""Fits DeepEP's constants to its published exchanges, and writes them to a file if one is named.

python -m railsim.calibration.exchanges [data/deepep_constants.csv]
"""

import sys
from dataclasses import asdict, replace
from functools import cache
from typing import NamedTuple, get_args

import numpy as np
import polars as pl

from railsim._base.choices import ExchangeMode, ExchangeOperation
from railsim._base.columns import Floats, floats
from railsim._base.files import write_atomically
from railsim._base.resources import data_table
from railsim.collectives.candidates import Candidate
from railsim.collectives.deepep import ALGORITHM_OF_MODE, DeepEp, deepep_algorithm
from railsim.fabric import rail_optimized
from railsim.training import expert_exchange
from railsim.workloads import Simulator

_COMMON_STARTS = {
    "launch": 2e-5,
    "step_across": 1e-5,
    "peer_latency": 2e-6,
    "efficiency_inside": 0.7,
    "efficiency_across": 0.9,
}
_STARTS_OF_MODE = {
    "throughput": _COMMON_STARTS | {"combine_launch": 2e-5, "forwarding": 0.07},
    "latency": _COMMON_STARTS | {"peer_cost": 0.02},
}
# A constant that is e times its start costs as much as one row with a residual of this size.
_PULL_TO_START = 0.05
# DeepEP's tests send a token to at most this many servers, whatever groups the model has.
_SERVERS_PER_TOKEN = 4


class _RoutedExchange(NamedTuple):
    candidate: Candidate
    bytes_per_token: float
    """The exchange's size when each rank has one token."""


@cache
def _routed_exchange(
    mode: ExchangeMode, domain: str, ep: int, op: ExchangeOperation
) -> _RoutedExchange:
    cluster = rail_optimized(domain, gpus=ep)
    result = expert_exchange(
        cluster, "deepseek-v3", op, tokens=1, mode=mode, domains_per_token=_SERVERS_PER_TOKEN
    )
    call = result.run.workloads[0].calls[0]
    return _RoutedExchange(Simulator(cluster).candidates(call)[0], result.size)


def _exchange_residuals(rows: pl.DataFrame, constants: DeepEp) -> Floats:
    """Returns log(predicted / measured) for the rows, grouped by their domain, ep and op."""
    residuals = []
    for (domain_name, ep, op), group in rows.group_by("domain", "ep", "op", maintain_order=True):
        candidate, bytes_per_token = _routed_exchange(constants.mode, domain_name, ep, op)
        domain = candidate.cluster.domain
        algorithm = deepep_algorithm(op, ALGORITHM_OF_MODE[constants.mode])
        protocol = constants.protocol(algorithm, domain, ep // domain.size)
        times = candidate.times([protocol], bytes_per_token * floats(group["tokens"]))
        residuals.append(np.log(times * 1e6 / floats(group["time_us"])))
    return np.hstack(residuals)


def _fit_mode(rows: pl.DataFrame, mode: ExchangeMode) -> DeepEp:
    """Fits the constants of one mode to the rows. No constant may exceed 1."""
    from scipy.optimize import least_squares

    starts = _STARTS_OF_MODE[mode]
    start_logs = np.log(list(starts.values()))

    def constants_at(logs: Floats) -> DeepEp:
        return DeepEp(mode, **dict(zip(starts, np.exp(logs).tolist(), strict=True)))

    def residuals(logs: Floats) -> Floats:
        pull = _PULL_TO_START * (logs - start_logs)
        return np.append(_exchange_residuals(rows, constants_at(logs)), pull)

    return constants_at(least_squares(residuals, start_logs, bounds=(-np.inf, 0), diff_step=1e-4).x)


def _errors_leaving_out_each_ep(rows: pl.DataFrame, mode: ExchangeMode) -> Floats:
    """Returns each row's relative error under constants fitted without any row of the same ep."""
    residuals = [
        _exchange_residuals(rows.filter(ep=ep), _fit_mode(rows.filter(pl.col("ep") != ep), mode))
        for ep in rows["ep"].unique().sort()
    ]
    return np.expm1(np.hstack(residuals))


def fitted_deepep_table() -> pl.DataFrame:
    """Returns the contents of `data/deepep_constants.csv`, with one row for each mode."""
    fitted = []
    for mode in get_args(ExchangeMode):
        rows = data_table("measured_exchanges.csv").filter(pl.col("fault").is_null(), mode=mode)
        error = float(np.median(np.abs(_errors_leaving_out_each_ep(rows, mode))))
        fitted.append(asdict(replace(_fit_mode(rows, mode), left_out_error=error)))
    return pl.DataFrame(fitted).with_columns(pl.col(pl.Float64).round_sig_figs(3))


def main(path: str | None = None) -> None:
    text = fitted_deepep_table().write_csv()
    print(text)
    if path:
        write_atomically(path, text)


if __name__ == "__main__":
    main(*sys.argv[1:2])
