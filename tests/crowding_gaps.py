"""Hunts for the op whose finish, in crowded traffic, is furthest from its exact one.

python tests/crowding_gaps.py
"""

import argparse
from contextlib import contextmanager
from unittest import mock

import numpy as np
import railsim as rs
from hypothesis import HealthCheck, given, settings, target
from hypothesis import strategies as st
from railsim.engine import router_options, transfers
from strategies import BUILDERS

MATRICES = {
    "log-normal": lambda draw, n: draw.lognormal(0, 1, (n, n)),
    "heavy-tailed": lambda draw, n: draw.lognormal(0, 2, (n, n)),
    "hot receivers": lambda draw, n: draw.lognormal(0, 0.7, n) * draw.lognormal(0, 0.2, (n, n)),
    "hot at both ends": lambda draw, n: np.outer(*draw.lognormal(0, 1, (2, n))),
    "sparse": lambda draw, n: draw.lognormal(0, 1, (n, n)) * (draw.random((n, n)) < 0.2),
    "mostly local": lambda draw, n: 1 + 99 * (np.arange(n)[:, None] // 8 == np.arange(n) // 8),
    "a few elephants": lambda draw, n: 1 + n * draw.random((n, n)) * (draw.random((n, n)) < 0.002),
    "equal": None,
}
randoms = st.integers(0, 999).map(np.random.default_rng)


@contextmanager
def shortcuts(min_crowd=50):
    """Even small exchanges are summed or played in steps."""
    with mock.patch.object(router_options, "EXACT_WORK", 0):  # noqa: SIM117
        with mock.patch.object(transfers, "MIN_CROWD", min_crowd):
            yield


@st.composite
def fabrics(draw):
    """The arguments of `rs.simulate`, less the workload."""
    gpus = draw(st.sampled_from([48, 64, 96]))
    cluster = draw(st.sampled_from(BUILDERS))(
        "dgx-h100",
        gpus=gpus,
        radix=draw(st.sampled_from([64, 16, 8])),
        oversubscription=draw(st.sampled_from([1, 3])),
        relay="domain",
        technology=draw(st.sampled_from(["infiniband", "infiniband", "roce"])),
    )
    cluster = cluster.ideal() if draw(st.booleans()) else cluster
    cluster = cluster.fail(nics=draw(st.lists(st.integers(0, gpus - 1), max_size=3)))
    return {"cluster": cluster, "routing": draw(st.sampled_from(["spray", "ecmp"]))}


def add_exchange(draw, workload, ranks, size, **options):
    """An all-to-all in which a rank sends about `size` bytes."""
    if matrix := MATRICES[draw(st.sampled_from(list(MATRICES)))]:
        shares = matrix(draw(randoms), len(ranks))
        size = size * shares / (shares.sum(axis=1).mean() or 1)
    return workload.collective("all_to_all", size, ranks=ranks, algorithm="direct", **options)


def add_send(draw, workload, ranks, size, **options):
    src, dst = draw(randoms).choice(ranks, 2, replace=False).tolist()
    return workload.send(src, dst, size, **options)


def add_all_reduce(draw, workload, ranks, size, **options):
    return workload.collective("all_reduce", size, ranks=ranks, **options)


@st.composite
def exchanges_beside(draw, *others, most=1):
    """An exchange, and up to `most` other ops on other GPUs or on some of the same."""
    case, workload, size = draw(fabrics()), rs.Workload(), 10 ** draw(st.floats(4, 9))
    gpus = case["cluster"].n_gpus
    order, cut = draw(randoms).permutation(gpus), draw(st.integers(gpus // 3, 2 * gpus // 3))
    order = np.sort(order) if draw(st.booleans()) else order
    add_exchange(draw, workload, order[: draw(st.sampled_from([gpus, cut]))], size)
    last = None
    for _ in range(draw(st.integers(1, most)) if others else 0):
        add, own = draw(st.sampled_from(others)), size * 10 ** draw(st.floats(-3.5, 0.3))
        start = size / 50e9 * draw(st.just(0) | st.floats(0, 1.5))
        ranks, after = (
            draw(st.sampled_from([order[cut:], order])),
            draw(st.sampled_from([None, last])),
        )
        last = add(draw, workload, ranks, own, start=start, after=after)
    return case | {"workload": workload}


SORTS = {
    "alone": exchanges_beside(),
    "beside a send": exchanges_beside(add_send),
    "beside an all-reduce": exchanges_beside(add_all_reduce),
    "beside an exchange": exchanges_beside(add_exchange),
    "beside chains of all": exchanges_beside(add_send, add_all_reduce, add_exchange, most=6),
}


def worst_gap(case, tolerance=None):
    """The finish of the op that is furthest off, over its exact one, less one."""
    with shortcuts():
        quick = rs.simulate(**case, tolerance=tolerance)
    gaps = quick.finish / rs.simulate(**case, tolerance=0).finish - 1
    target(float(gaps.max()), label="too late")
    target(float(-gaps.min()), label="too early")
    return gaps[np.abs(gaps).argmax()]


def hunt(cases, examples, tolerance):
    gaps = []

    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases)
    def attempt(case):
        gaps.append(worst_gap(case, tolerance))

    attempt()
    return np.array(gaps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=100, help="of each sort")
    parser.add_argument("--tolerance", type=float)
    options = parser.parse_args()
    print(f"{'an exchange':22}within 0.3%  too early   too late")
    for name, cases in SORTS.items():
        gaps = hunt(cases, options.examples, options.tolerance)
        close = np.mean(np.abs(gaps) <= 0.003)
        print(f"{name:22}{close:11.0%}{gaps.min():+11.2%}{gaps.max():+11.2%}", flush=True)
