import railsim as rs
from hypothesis import given
from hypothesis import strategies as st
from railsim.hardware.library import CONSTANT_RANGES
from railsim.schedules.goals import OPERATIONS

libraries = st.fixed_dictionaries(
    {}, optional={name: st.floats(*limits) for name, limits in CONSTANT_RANGES.items()}
)
cases = st.tuples(st.sampled_from(OPERATIONS), st.floats(1, 1e10), st.integers(2, 24))
names = st.sampled_from(["dgx-a100", "dgx-h100", "mi300x"])


def cluster_with(name, library):
    return rs.rail_optimized(rs.domain(name, library=library), gpus=24)


@given(name=names, library=libraries, case=cases)
def test_no_library_beats_the_ideal_cluster_or_the_bound(name, library, case):
    (op, size, ranks), cluster = case, cluster_with(name, library)
    real, ideal = (
        rs.collective(c, op, size, ranks=range(ranks)) for c in (cluster, cluster.ideal())
    )
    assert real.time >= max(ideal.time, real.lower_bound) * (1 - 1e-9)


@given(name=names, library=libraries, case=cases)
def test_an_ideal_cluster_knows_nothing_of_its_library(name, library, case):
    op, size, ranks = case
    clusters = (cluster_with(name, constants).ideal() for constants in (library, {}))
    assert len({rs.collective(c, op, size, ranks=range(ranks)).time for c in clusters}) == 1


@given(name=names, case=cases, factor=st.floats(1, 4))
def test_switching_protocols_never_makes_a_larger_message_faster(name, case, factor):
    (op, size, ranks), cluster = case, cluster_with(name, {})
    small, large = (
        rs.collective(cluster, op, s, ranks=range(ranks)) for s in (size, size * factor)
    )
    assert large.time >= small.time * (1 - 1e-9)
