import pytest
import railsim as rs
from railsim.hardware import hosts
from railsim.papers import mixed as study


@pytest.mark.parametrize("tcp", hosts.tcp_range())
def test_a_lone_send_gains_the_nics_payload_rate_over_gloos(tcp):
    cluster = study.mixed_cluster({"dgx-h100": 8, "mi300x": 8}, tcp)
    payload = 50e9 * cluster.domain.library.efficiency_across
    # Its thread sends and receives, between a copy to the host and one from it.
    gloo = 1 / (2 / tcp + 2 / hosts.transport_constant("pcie_5"))
    ends = {"op": "send_recv", "size": "1GiB", "ranks": [0, 8]}
    slow, fast = (rs.collective(cluster, **ends, algorithm=name) for name in ("gloo", "hetccl"))
    assert slow.time / fast.time == pytest.approx(payload / gloo, rel=0.01)


def test_hetccl_saves_more_of_a_step_the_more_gloo_carries():
    cluster = study.mixed_cluster(study.LIKE_THE_TESTBED)
    pipeline, replicas, everything = (
        study.step_saving(cluster, "llama3-8b", plan, baseline)
        for plan, baseline in [
            (study.PIPELINE_ACROSS_VENDORS, "gloo"),
            (study.REPLICAS_ACROSS_VENDORS, "gloo"),
            (study.REPLICAS_ACROSS_VENDORS, "torch_gloo"),
        ]
    )
    assert 0 < pipeline < replicas < everything < 1
