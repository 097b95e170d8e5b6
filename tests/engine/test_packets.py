"""Each effect of packets, on a case that can be worked by hand."""

import math

import polars as pl
import pytest
import railsim as rs
from railsim.fabric.topologies.graphs import graph_cluster
from railsim.hardware.technology import technology_of

RATE = 50e9
ON_THE_WIRE = 4064 / 4000


def finishes(flows, technology, links=20):
    table = pl.DataFrame(flows, schema=["size", "path", "start"][: len(flows[0])], orient="row")
    rates = pl.DataFrame({"bandwidth": [RATE] * links})
    return rs.simulate_flows(rates, table, technology=technology)["finish"].to_list()


def test_a_flow_pays_a_header_a_packet_and_a_packets_time_at_each_switch():
    full, tiny, empty = finishes([(8001, [0, 1, 2]), (8, [3, 4]), (0, [5, 6])], "roce")
    assert full == pytest.approx((8001 + 3 * 64 + 2 * 4064) / RATE)
    assert tiny == pytest.approx(2 * 72 / RATE)
    assert empty == 0


def test_bad_flows_get_the_same_errors_under_a_technology():
    links, flows = pl.DataFrame({"bandwidth": [0.0]}), pl.DataFrame({"size": [1], "path": [[0]]})
    with pytest.raises(rs.InputError, match="never finish"):
        rs.simulate_flows(links, flows, technology="roce")
    with pytest.raises(rs.InputError, match="technology='tcp' is unknown"):
        rs.simulate_flows(links, flows, technology="tcp")
    assert rs.simulate_flows(links, flows.clear(), technology="roce").is_empty()


def incast(size, start=0.0):
    """Seven senders reach link 0 over links 1 to 4, and one of them has link 1 to itself."""
    return [(size, [10 + n, 1 + (n + 1) // 2, 0], start) for n in range(7)]


def test_a_pause_holds_a_flow_that_only_shares_a_link_with_an_incast():
    flows = [(16e6, [17, 1, 5], 0.0), *incast(16e6)]
    paused, lossy = finishes(flows, "roce"), finishes(flows, "ultra_ethernet")
    # The incast's lone sender gets a quarter of link 0, until its last megabyte fits the buffer.
    assert paused[0] == pytest.approx((16e6 * ON_THE_WIRE - 1e6) / (RATE / 4), rel=1e-3)
    assert lossy[0] == pytest.approx(16e6 * ON_THE_WIRE / (RATE * 6 / 7), rel=1e-2)
    assert max(paused) == pytest.approx(7 * 16e6 * ON_THE_WIRE / RATE, rel=1e-3)


@pytest.mark.parametrize(
    "flows",
    [
        pytest.param([(16e6, [17, 6, 5], 0.0), *incast(16e6)], id="on other links"),
        pytest.param([(16e6, [17, 1, 5], 0.01), *incast(16e6)], id="after the incast"),
    ],
)
def test_a_flow_that_no_pause_reaches_has_its_fluid_time(flows):
    fluid = finishes([(size * ON_THE_WIRE, *rest) for size, *rest in flows], None)
    assert finishes(flows, "roce")[0] == pytest.approx(fluid[0] + 2 * 4064 / RATE, rel=1e-9)


def test_an_incast_that_fits_the_buffers_pauses_nothing():
    beside = finishes([(5e5, [17, 1, 5], 0.0), *incast(5e5)], "roce")[0]
    assert beside < 2 * 5e5 * ON_THE_WIRE / RATE


def test_a_long_flow_loses_only_the_time_for_which_it_is_paused():
    [alone] = finishes([(1e9, [17, 1, 5], 0.0)], "roce")
    held = finishes([(1e9, [17, 1, 5], 0.0), *incast(16e6, start=1e-3)], "roce")[0]
    # For 1.2 ms it sends at about a quarter of its rate.
    assert held - alone == pytest.approx(0.9e-3, rel=0.05)


def test_a_large_incast_into_one_switch_ends_when_its_link_has_carried_it():
    count = 100_000
    times = finishes([(4e6, [1 + n, 0]) for n in range(count)], "roce", links=count + 1)
    assert max(times) == pytest.approx(count * 4e6 * ON_THE_WIRE / RATE, rel=1e-6)


def two_tiers(technology, spines=8, slow=1.0):
    """Eight GPUs under each of three leaves. The link from spine 0 to leaf 1 may be slow."""
    cables = [(f"gpu{gpu}", f"leaf{gpu // 8}") for gpu in range(24)]
    cables += [(f"leaf{leaf}", f"spine{spine}") for leaf in range(3) for spine in range(spines)]
    edges = [
        (a, b, RATE * (slow if (a, b) == ("spine0", "leaf1") else 1), 0.0)
        for cable in cables
        for a, b in (cable, cable[::-1])
    ]
    return graph_cluster("two tiers", edges, "dgx-h100").with_technology(technology)


def leaf_to_leaf(cluster, size, senders=range(8), to=8, **options):
    workload = rs.Workload()
    for gpu in senders:
        workload.send(gpu, to + gpu % 8, size)
    return rs.simulate(cluster, workload, **options).time


@pytest.mark.parametrize("name", ["infiniband", "ultra_ethernet"])
@pytest.mark.parametrize("packets", [64, 4096])
def test_full_sprayed_links_end_late_by_the_root_of_their_packets(name, packets):
    technology, cluster = technology_of(name), two_tiers(name)
    size, packet_time = packets * technology.payload, technology.packet / RATE
    late = technology.unevenness * math.sqrt(packets)
    assert leaf_to_leaf(cluster, size) == pytest.approx((packets + late + 3) * packet_time)
    assert leaf_to_leaf(cluster, size, senders=[0]) == pytest.approx((packets + 3) * packet_time)


def test_adaptive_routing_avoids_a_slow_link_only_at_its_own_switch():
    local, end_to_end = (two_tiers(name, slow=0.25) for name in ("infiniband", "ultra_ethernet"))
    healthy = leaf_to_leaf(two_tiers("infiniband"), 1e9)
    assert leaf_to_leaf(local, 1e9) == pytest.approx(4 * healthy, rel=0.01)
    assert leaf_to_leaf(end_to_end, 1e9) == pytest.approx(8 / 7.25 * healthy, rel=0.02)
    built = rs.fat_tree(rs.domain("dgx-h100", size=1), gpus=128, radix=16)
    uplink = built.links.filter(src="leaf0", kind="spine")["link"][0]
    slow = built.degrade(links={uplink: 0.25})
    sent = rs.all_to_all_v(slow, [[0, 1e9], [0, 0]], ranks=[0, 8]).links.filter(link=uplink)
    assert sent["bytes"].item() == pytest.approx(1e9 * 0.25 / 7.25)


def test_a_dead_link_further_on_is_avoided_by_all():
    for name in ("infiniband", "ultra_ethernet"):
        cluster = two_tiers(name)
        dead = cluster.fail(links=cluster.links.filter(src="spine0", dst="leaf1")["link"])
        assert leaf_to_leaf(dead, 1e9) == pytest.approx(
            leaf_to_leaf(cluster, 1e9) * 8 / 7, rel=1e-2
        )


def slowdown_beside_an_incast(cluster):
    victim, noise = rs.Workload(), rs.Workload()
    victim.send(15, 1, "1GB")
    for sender in (8, 16, 17, 18):
        noise.send(sender, 0, "1GB")
    return (
        rs.simulate(cluster, [victim, noise]).ops["finish"][0] / rs.simulate(cluster, victim).time
    )


def test_nccls_limit_on_bytes_in_flight_causes_fewer_pauses_than_raw_streams_do():
    one_gpu = rs.domain("dgx-h100", size=1)
    raw = two_tiers("roce")
    library = rs.from_links(raw.links.drop("link", "kind"), domain=one_gpu, technology="roce")
    of_raw, of_nccl, lossy = (
        slowdown_beside_an_incast(cluster.with_technology(name, queue_pairs=64))
        for cluster, name in ((raw, "roce"), (library, "roce"), (raw, "ultra_ethernet"))
    )
    assert lossy < 1.01 < of_nccl < 0.5 * of_raw


def test_a_balanced_all_to_all_pauses_nobody():
    cluster = rs.rail_optimized("dgx-h100", gpus=512, technology="roce")
    servers = [range(0, 64, 4), [n for n in range(64) if n % 4]]
    jobs = [
        {"op": "all_to_all", "size": "1GiB", "ranks": [8 * n + g for n in own for g in range(8)]}
        for own in servers
    ]
    assert rs.concurrent(cluster, jobs, tolerance=0)["slowdown"].max() < 1.01
