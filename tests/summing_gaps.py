"""Hunts for the cases in which a summed exchange is furthest from one played flow by flow.

python tests/summing_gaps.py
"""

from unittest import mock

import numpy as np
import railsim as rs
from hypothesis import HealthCheck, Phase, given, settings, target
from hypothesis import strategies as st
from railsim.engine import router_options
from strategies import BUILDERS

GPUS = 96
MATRICES = {
    "log-normal": lambda draw, n: draw.lognormal(0, 1, (n, n)),
    "heavy-tailed": lambda draw, n: draw.lognormal(0, 2, (n, n)),
    "hot receivers": lambda draw, n: draw.lognormal(0, 0.7, n) * draw.lognormal(0, 0.2, (n, n)),
    "hot at both ends": lambda draw, n: np.outer(*draw.lognormal(0, 1, (2, n))),
    "sparse": lambda draw, n: draw.lognormal(0, 1, (n, n)) * (draw.random((n, n)) < 0.2),
    "mostly local": lambda draw, n: 1 + np.kron(np.eye(n // 8), draw.lognormal(5, 0.5, (8, 8))),
}
randoms = st.integers(0, 999).map(np.random.default_rng)


def summing():
    return mock.patch.object(router_options, "EXACT_WORK", 0)


@st.composite
def fabrics(draw):
    """The arguments of `rs.simulate`, less the workload."""
    cluster = draw(st.sampled_from(BUILDERS))(
        "dgx-h100",
        gpus=GPUS,
        radix=draw(st.sampled_from([64, 16, 8])),
        oversubscription=draw(st.sampled_from([1, 3])),
        relay="domain",
    )
    cluster = cluster.fail(nics=draw(st.lists(st.integers(0, GPUS - 1), max_size=3)))
    return {"cluster": cluster, "routing": draw(st.sampled_from(["spray", "ecmp"]))}


def with_exchange(case, size, ranks=range(GPUS)):
    workload = rs.Workload()
    workload.collective("all_to_all", size, ranks=ranks, algorithm="direct")
    return case | {"workload": workload}


@st.composite
def skewed_exchanges(draw):
    matrix = MATRICES[draw(st.sampled_from(list(MATRICES)))](draw(randoms), GPUS)
    return with_exchange(draw(fabrics()), 1e7 * matrix)


@st.composite
def small_exchanges(draw):
    return with_exchange(draw(fabrics()), 10 ** draw(st.floats(2, 8)))


@st.composite
def shared_exchanges(draw):
    """A second collective on other GPUs, or on some of the same."""
    order, cut = draw(randoms).permutation(GPUS), draw(st.integers(32, 64))
    order = np.sort(order) if draw(st.booleans()) else order
    case = with_exchange(draw(fabrics()), 1e9, order[: draw(st.sampled_from([cut, GPUS]))])
    case["workload"].collective(
        draw(st.sampled_from(["all_to_all", "all_reduce"])),
        draw(st.floats(1e8, 2e9)),
        ranks=order[cut:],
        start=draw(st.floats(0, 0.01)),
    )
    return case


def gap(case):
    """The summed run's time over the exact one's, less one."""
    with summing():
        summed = rs.simulate(**case)
    return summed.time / rs.simulate(**case, tolerance=0).time - 1


def hunt(cases):
    """The gaps of cases drawn at random, and of those that Hypothesis steers toward the worst."""
    found = {Phase.generate: [], Phase.target: []}
    for last, gaps in found.items():

        @settings(
            max_examples=400,
            phases={Phase.generate, last},
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(cases)
        def attempt(case):
            gaps.append(gap(case))  # noqa: B023
            target(gaps[-1], label="too slow")  # noqa: B023
            target(-gaps[-1], label="too fast")  # noqa: B023

        attempt()
    return np.array(found[Phase.generate]), np.hstack([*found.values()])


if __name__ == "__main__":
    print(f"{'':20}within 1%   too fast   too slow")
    for cases in (small_exchanges, skewed_exchanges, shared_exchanges):
        drawn, every = hunt(cases())
        close = np.mean(np.abs(drawn) <= 0.01)
        print(f"{cases.__name__:20}{close:9.0%}{every.min():+11.1%}{every.max():+11.1%}")
