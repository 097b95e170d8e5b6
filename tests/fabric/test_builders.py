import pickle

import pytest
import railsim as rs
from hypothesis import assume, given
from hypothesis import strategies as st
from strategies import BUILDERS


@given(
    build=st.sampled_from(BUILDERS),
    size=st.sampled_from([1, 3, 8, 72]),
    domains=st.integers(2, 150),
    radix=st.sampled_from([4, 6, 14, 32, 64]),
)
def test_any_size_fits_its_switches_and_has_full_bisection(build, size, domains, radix):
    domain = rs.domain("dgx-h100", size=size, hb_bandwidth="1PB/s")
    cluster = build(domain, gpus=size * domains, radix=radix).ideal()
    assert cluster.switches["ports_used"].max() <= radix
    along_rails = rs.collective(cluster, "send_recv", 50e9, ranks=range(0, size * domains, size))
    assert along_rails.time == pytest.approx(1)
    everyone = rs.collective(cluster, "all_to_all", 50e9, algorithm="direct")
    assert everyone.time == pytest.approx((domains - 1) / domains)


@pytest.mark.parametrize(("gpus", "tiers"), [(64, 1), (72, 2), (2048, 2), (2056, 3), (65544, 4)])
def test_a_tier_is_added_when_the_last_is_full(gpus, tiers):
    assert rs.fat_tree("dgx-h100", gpus=gpus).switches["tier"].max() == tiers


def test_rails_that_share_a_switch_stay_isolated():
    cluster = rs.rail_only("dgx-h100", gpus=16, relay="none")
    assert len(cluster.switches) == 1
    with pytest.raises(rs.InputError, match="no route"):
        rs.collective(cluster, "send_recv", 1, ranks=[0, 9])


def test_leaves_hold_a_rail_or_a_domain():
    def first_leaf(build):
        return build("dgx-h100", gpus=512).links.filter(dst="leaf0", kind="nic")["src"].to_list()

    assert first_leaf(rs.rail_optimized) == [f"gpu{8 * domain}" for domain in range(32)]
    assert first_leaf(rs.fat_tree) == [f"gpu{gpu}" for gpu in range(32)]


def test_planes_split_each_nic_over_separate_networks():
    one, two = (rs.rail_only("dgx-h100", gpus=1024, planes=n).ideal() for n in (1, 2))
    assert len(two.switches) == 2 * len(one.switches)
    times = [rs.collective(cluster, "all_to_all", "1GiB").time for cluster in (one, two)]
    assert times[1] == pytest.approx(times[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": 1000}, "does not fill whole gb200-nvl72 domains of 72 GPUs. Use 936 or 1008"),
        ({"gpus": 0}, "too small"),
        ({"gpus": 72 * 10**9}, "too large"),
        ({"gpus": float("nan")}, "not a whole number"),
        ({"radix": 63}, "62 or 64"),
        ({"oversubscription": 0.5}, "from 1"),
        ({"relay": "ncl"}, "Did you mean 'nccl'"),
        ({"gpus": 72 * 20_000, "radix": 4, "planes": 8}, "the limit is"),
    ],
)
def test_bad_input_says_what_would_work(options, message):
    with pytest.raises(rs.InputError, match=message):
        rs.rail_only("gb200-nvl72", **{"gpus": 144} | options)


def test_a_cluster_is_immutable_picklable_and_shows_names_as_text():
    cluster = rs.rail_only("dgx-h100", gpus=16, name="<b>mine</b>")
    time = rs.collective(cluster, "all_reduce", "1MB").time
    assert rs.collective(pickle.loads(pickle.dumps(cluster)), "all_reduce", "1MB").time == time
    assert "&lt;b&gt;mine" in cluster._repr_html_()
    with pytest.raises(AttributeError):
        cluster.name = "other"
    with pytest.raises(ValueError, match="read-only"):
        cluster.fabric.bandwidth[0] = 1


@pytest.mark.parametrize(
    ("gpus", "full", "shape"),
    [
        (456, 504, {"oversubscription": 7}),
        (512, 560, {"oversubscription": 7}),
        (264, 384, {"radix": 16, "pod": 64, "oversubscription": (1, 7)}),
    ],
)
def test_a_part_filled_leaf_or_pod_does_not_throttle_a_ring(gpus, full, shape):
    def busbw(count):
        cluster = rs.fat_tree("dgx-h100", gpus=count, **shape).ideal()
        return rs.collective(cluster, "all_reduce", "1GiB", algorithm="ring").busbw

    assert busbw(gpus) == pytest.approx(busbw(full), rel=0.01)


@given(
    build=st.sampled_from(BUILDERS),
    domains=st.integers(2, 200),
    radix=st.sampled_from([8, 12, 14, 32]),
    ratio=st.sampled_from([2, 3, (1, 3), (3, 1), (2, 2)]),
)
def test_an_oversubscribed_network_fits_its_switches_and_buys_no_idle_uplink(
    build, domains, radix, ratio
):
    try:
        cluster = build("dgx-h100", gpus=8 * domains, radix=radix, oversubscription=ratio)
    except rs.InputError:
        assume(False)
    assert cluster.switches["ports_used"].max() <= radix
    cables = dict(cluster.links.group_by("kind").len().rows())
    unthinned = build("dgx-h100", gpus=8 * domains, radix=radix).links.filter(kind="spine")
    assert cables.get("spine", 0) <= max(unthinned.height, cables["nic"])


def test_extra_uplinks_leave_every_other_link_in_its_row():
    thin = rs.fat_tree("dgx-h100", gpus=64, oversubscription=7, radix=56)
    kinds = thin.links["kind"].rle().struct.unnest()
    assert kinds.rows() == [(128, "nic"), (20, "spine"), (128, "domain"), (8, "spine")]
    parts = [thin.fail(links=[280]), rs.fat_tree("mi300x", gpus=8).fail(links=[2])]
    mix = rs.mixed(parts).links
    assert mix["src"][276] == "gpu64" and mix["kind"].tail(8).to_list() == ["spine"] * 8
    failed = mix.filter(bandwidth=0)
    assert failed["link"].to_list() == [278, 279, mix.height - 4, mix.height - 3]


def test_the_clos_builders_describe_their_options_alike():
    def options(builder):
        default_name = builder("dgx-h100", gpus=8).name
        text = builder.__doc__.split("Args:")[1].split("Example:")[0]
        return text.replace(f'"{default_name}"', "NAME")

    assert options(rs.rail_only) == options(rs.rail_optimized) == options(rs.fat_tree)


@pytest.mark.parametrize("builder", [rs.rail_only, rs.rail_optimized, rs.fat_tree])
def test_a_single_switch_needs_no_room_for_uplinks(builder):
    cluster = builder("dgx-h100", gpus=16, radix=16, pod=(128,))
    assert "1 of radix 16" in repr(cluster)
    assert cluster.links.equals(builder("dgx-h100", gpus=16, radix=16).links)
