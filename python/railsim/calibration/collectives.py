"""Fits a collective library's constants to measured times."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from railsim._base.columns import Floats, floats
from railsim._base.errors import InputError
from railsim.calibration.measurements import RunDefaults, measured_runs
from railsim.calibration.replay import LibraryConstants, ReplayedRun, with_library
from railsim.fabric import Cluster
from railsim.hardware.library import CONSTANT_RANGES, UNMEASURED_PREFIX, Library

# Moving a constant by 10% costs as much as missing one row by 1%. So a constant that the runs say
# nothing about stays where it was.
_PULL_TO_START = 0.1
# A constant goes back to its start unless moving it gains more than this share of the loss.
_MIN_GAIN = 0.02
# The user is warned if the median error of the fit is larger than this.
_POOR_FIT = 0.2
# Runs across domains that reach no more than this share of the predicted rate have a slow network.
_SLOW_NETWORK_SHARE = 0.8
# A run may beat a perfect network by this share before the links inside are taken to be faster.
_PERFECT_NETWORK_TOLERANCE = 0.02

NETWORK_CONSTANTS = (
    "step_across",
    "efficiency_across",
    "message_across",
    "ll_share_across",
    "ll128_share_tree",
)
TREE_SHARE = "tree_share"
DOMAIN_CONSTANTS = tuple(
    name for name in CONSTANT_RANGES if name not in (*NETWORK_CONSTANTS, TREE_SHARE)
)
_PERFECT_NETWORK = {
    "efficiency_across": 1.0,
    TREE_SHARE: 1.0,
    "step_across": 0.0,
    "message_across": 0.0,
}


def calibrate_collectives(cluster: Cluster, measurements: object, defaults: RunDefaults) -> Cluster:
    """Returns the cluster with its library's overheads fitted to a log or a table of runs."""
    if cluster.as_written:
        raise InputError(
            f"{cluster.name} is a list of links, whose figures are used as written. Change them "
            "in its file, or calibrate a cluster from rs.rail_optimized or another builder."
        )
    replays = [ReplayedRun(cluster, run) for run in measured_runs(measurements, defaults)]
    start = cluster.domain.library
    constants = _fit_to_user_runs(start, replays)
    median_error = float(np.median(np.abs(np.expm1(_residuals(replays, constants)))))
    caveat = _describe_changes(start, constants, len(replays))
    if median_error > _POOR_FIT:
        caveat += (
            f" The fit misses its measurements by a median of {median_error:.0%}. Check the "
            "cluster's bandwidths, and check the runs with rs.explain."
        )
    if start.caveat.startswith(UNMEASURED_PREFIX) and not any(
        replay.is_in_one_domain for replay in replays
    ):
        caveat = f"{UNMEASURED_PREFIX} {cluster.domain.name} inside a domain. {caveat}"
    return with_library(cluster, replace(start, **constants, caveat=caveat))


def _describe_changes(start: Library, constants: LibraryConstants, n_runs: int) -> str:
    changes = [
        f"{name} from {getattr(start, name):.3g} to {value:.3g}"
        for name, value in constants.items()
        if value != getattr(start, name)
    ]
    runs = "1 run" if n_runs == 1 else f"{n_runs:,} runs"
    if not changes:
        return f"Calibrated on {runs}, which moved no constant."
    return (
        f"Calibrated on {runs}, which moved {', '.join(changes)}. The other constants stay as they "
        "were."
    )


def _fit_to_user_runs(start: Library, replays: Sequence[ReplayedRun]) -> LibraryConstants:
    """Fits a domain's constants to the runs inside one, and the network's to the runs across."""
    inside = [replay for replay in replays if replay.is_in_one_domain]
    across = [replay for replay in replays if not replay.is_in_one_domain]
    constants = fit_constants(inside, start, DOMAIN_CONSTANTS) if inside else {}
    if not across:
        return constants
    with_perfect_network = _residuals_at_largest_size(across, constants | _PERFECT_NETWORK)
    if with_perfect_network.max() > _PERFECT_NETWORK_TOLERANCE:
        # No network could give such a rate, so the links inside must be faster than was assumed.
        free = [*NETWORK_CONSTANTS, "efficiency_inside"]
        return constants | fit_constants(replays, replace(start, **constants), free, constants)
    # Runs across domains cannot tell slow links inside from a slow network. Networks vary more, so
    # the difference is put down to the network.
    share_of_predicted_rate = np.exp(np.median(_residuals_at_largest_size(across, constants)))
    if share_of_predicted_rate > _SLOW_NETWORK_SHARE:
        return constants | fit_constants(across, start, [*NETWORK_CONSTANTS, TREE_SHARE], constants)
    # The search must start where the NICs are the bottleneck, or it would find no slope to follow.
    lowest_efficiency, _ = CONSTANT_RANGES["efficiency_across"]
    efficiency = max(start.efficiency_across * share_of_predicted_rate / 2, lowest_efficiency)
    slow_start = replace(start, efficiency_across=efficiency)
    return constants | fit_constants(across, slow_start, NETWORK_CONSTANTS, constants)


def fit_constants(
    replays: Sequence[ReplayedRun],
    start: Library,
    free: Iterable[str],
    fixed: LibraryConstants | None = None,
    scatter: float = 0.05,
    min_gain: float = _MIN_GAIN,
) -> LibraryConstants:
    """Returns the values of the `free` constants that minimize the residuals of the runs.

    Args:
        replays: The measured runs.
        start: The library whose values the search starts from.
        free: The names of the constants to fit.
        fixed: Other constants that should differ from those of the replays' clusters.
        scatter: The relative error that even the right constants would leave.
        min_gain: A constant keeps its start unless moving it gains this share of the loss.
    """
    from scipy.optimize import least_squares

    names = list(free)
    low, high = floats([CONSTANT_RANGES[name] for name in names]).T
    start_values = floats([getattr(start, name) for name in names])
    # The search could not leave a start that lies exactly on a bound.
    start_logs = np.log(np.clip(start_values, low * 1.001, high / 1.001))
    # Every run counts the same, however many sizes it has.
    rows_by_run = np.array([len(replay.run.sizes) for replay in replays])
    row_weights = np.repeat(rows_by_run.mean() / rows_by_run, rows_by_run)
    weights = np.append(row_weights, np.ones(len(names)))

    def constants_at(logs: Floats) -> LibraryConstants:
        values = np.exp(logs).clip(low, high)
        return dict(zip(names, values.tolist(), strict=True))

    # The unknowns are how far each constant's logarithm moves, so that one step size suits all.
    def residuals(moves: Floats) -> Floats:
        logs = start_logs + moves
        pull = _PULL_TO_START * (logs - start_logs)
        return np.append(_residuals(replays, (fixed or {}) | constants_at(logs)), pull)

    def soft_l1(squares: Floats) -> Floats:
        """Returns the weighted soft L1 loss and its first two derivatives, as SciPy wants them.

        A residual well above `scatter` counts only linearly, so one stall cannot steer the fit.
        """
        root = np.sqrt(1 + squares)
        return floats(weights * np.array([2 * (root - 1), 1 / root, -0.5 / root**3]))

    def total_loss(moves: Floats) -> float:
        losses, _, _ = soft_l1((residuals(moves) / scatter) ** 2)
        return float(losses.sum())

    moves = least_squares(
        residuals,
        np.zeros(len(names)),
        bounds=(np.log(low) - start_logs, np.log(high) - start_logs),
        loss=soft_l1,
        f_scale=scatter,
        ftol=1e-5,
    ).x

    # Moves that gain little are undone, with the smallest first. Even a perfect fit is taken to
    # have some loss from scatter, so that no constant moves for a negligible gain.
    best_loss = total_loss(moves)
    allowed_loss = best_loss + min_gain * (best_loss + rows_by_run.sum() / 2)
    for constant in np.argsort(np.abs(moves)):
        undone = moves.copy()
        undone[constant] = 0.0
        if total_loss(undone) <= allowed_loss:
            moves = undone
    fitted = constants_at(start_logs + moves)
    return {
        name: fitted[name] if move else getattr(start, name)
        for name, move in zip(names, moves, strict=True)
    }


def _residuals(replays: Sequence[ReplayedRun], constants: LibraryConstants) -> Floats:
    """Returns log(predicted / measured) for every size of every run."""
    return np.concatenate(
        [np.log(replay.times(constants) / replay.run.times) for replay in replays]
    )


def _residuals_at_largest_size(
    replays: Sequence[ReplayedRun], constants: LibraryConstants
) -> Floats:
    return floats([_residuals([replay], constants)[-1] for replay in replays])
