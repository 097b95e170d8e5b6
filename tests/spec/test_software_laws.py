"""Whatever the ranks and the faults, the software that ships is timed consistently."""

import numpy as np
import pytest
import railsim as rs
from hypothesis import given, settings
from hypothesis import strategies as st
from railsim.workloads import Simulator
from strategies import assert_same, calls, clusters, damage, run


@st.composite
def racks(draw):
    """Rail-only domains of several hosts, in which NCCL alone often has no route."""
    size, host = draw(st.sampled_from([(4, 1), (4, 2), (6, 2), (8, 4)]))
    domain = rs.domain("dgx-h100", size=size, host_size=host)
    radix = draw(st.sampled_from([4, 64]))
    return rs.rail_only(domain, gpus=size * draw(st.integers(2, 5)), radix=radix)


shipped = calls(racks() | racks().flatmap(damage) | clusters(faults=True, relays=["nccl"]))


@given(call=calls(racks()))
def test_auto_has_a_route_wherever_all_domains_have_a_rank_on_one_rail(call):
    size = call["cluster"].domain.size
    ranks = [*dict.fromkeys([*call["ranks"], *(gpu // size * size for gpu in call["ranks"])])]
    result = rs.collective(**call | {"ranks": ranks, "algorithm": "auto"})
    result.schedule.verify()
    senders = call["cluster"].fabric.src[result.links["bytes"].to_numpy() > 0]
    assert np.isin(senders[senders < call["cluster"].n_gpus], ranks).all()
    assert result.time >= result.lower_bound


@settings(max_examples=40)
@given(call=shipped)
def test_forwarded_traffic_folds_exactly(call):
    listed = run(call, algorithm="auto", fold=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("railsim.engine.router_options.MAX_LISTED", 0)
        assert_same(run(call, algorithm="auto", tolerance=0), listed)


@settings(max_examples=40)
@given(call=shipped)
def test_the_tuner_expects_the_time_that_the_engine_gives(call):
    result = run(call, algorithm="auto")
    drained, sizes = result.run.playback.lowered.cluster, np.array([call["size"]])
    expected = min(
        candidate.times(protocols, sizes)[0]
        for candidate in Simulator(drained).candidates(result.request.call())
        if candidate.route()
        for protocols in candidate.protocol_choices
    )
    assert result.time == pytest.approx(expected, rel=1e-6)
