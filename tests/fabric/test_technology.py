"""A technology is a row of data that every way of making or comparing a cluster takes."""

import json

import polars as pl
import pytest
import railsim as rs
from answers import railsim

H = "dgx-h100"
CABLES = pl.DataFrame({"src": range(16), "dst": "leaf", "bandwidth": "400Gb/s"})
MAKERS = {
    "rail_only": lambda **options: rs.rail_only(H, gpus=64, **options),
    "rail_optimized": lambda **options: rs.rail_optimized(H, gpus=64, **options),
    "fat_tree": lambda **options: rs.fat_tree(H, gpus=64, **options),
    "torus": lambda **options: rs.torus((3, 3), bandwidth="50GB/s", **options),
    "dragonfly": lambda **options: rs.dragonfly(3, 2, 4, **options),
    "zcube": lambda **options: rs.zcube(4, **options),
    "from_links": lambda **options: rs.from_links(CABLES, both_ways=True, **options),
    "read_cluster": lambda **options: rs.read_cluster("deepseek", **options),
}
each_maker = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@pytest.fixture
def edges(tmp_path):
    path = tmp_path / "edges.csv"
    rows = [f"{a},{b},50GB/s,1us" for g in ("gpu0", "gpu1") for a, b in ((g, "s"), ("s", g))]
    path.write_text("\n".join(["src,dst,bandwidth,latency", *rows]))
    return path


@each_maker
def test_the_default_is_infiniband_and_a_choice_is_saved(make, tmp_path):
    assert (make().technology, make().queue_pairs) == ("infiniband", None)
    chosen = make(technology="Ultra-Ethernet", queue_pairs=4)
    for cluster in (chosen, chosen.ideal(), chosen.fail(links=[0])):
        again = rs.read_cluster(cluster.to_toml(tmp_path / "cluster.toml"))
        assert (again.technology, again.queue_pairs) == ("ultra_ethernet", 4)
        assert (again.fabric.packets is None) == cluster.is_ideal


@each_maker
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"technology": "ethernet"}, "infiniband, roce, ultra_ethernet"),
        ({"technology": 3}, "technology"),
        ({"queue_pairs": 0}, "queue_pairs"),
        ({"queue_pairs": 1.5}, "queue_pairs"),
        ({"queue_pairs": 10**6}, "queue_pairs"),
    ],
)
def test_a_bad_choice_is_refused(make, options, words):
    with pytest.raises(rs.InputError, match=words):
        make(**options)


def test_a_files_links_are_fluid_until_they_get_a_technology(edges, tmp_path):
    def send(cluster):
        return rs.all_to_all_v(cluster, [[0, 4e6], [0, 0]], algorithm="direct").time

    plain, roce = rs.read_cluster(edges), rs.read_cluster(edges, technology="roce")
    assert plain.technology is None
    assert send(plain) == pytest.approx(4e6 / 50e9 + 2e-6)
    # A thousand packets of 4,064 bytes, and one packet's time in the switch.
    assert send(roce) == pytest.approx(1001 * 4064 / 50e9 + 2e-6)
    assert send(roce.ideal()) == pytest.approx(4e6 / 50e9)
    for cluster in (plain, roce):
        assert send(rs.read_cluster(cluster.to_toml(tmp_path / "graph.toml"))) == send(cluster)


def test_a_mix_has_one_technology_and_saves_it(tmp_path):
    parts = [rs.rail_only(domain, gpus=16, technology="roce") for domain in (H, "mi300x")]
    assert rs.read_cluster(rs.mixed(parts).to_toml(tmp_path / "mix.toml")).technology == "roce"
    with pytest.raises(rs.InputError, match="differ in technology"):
        rs.mixed([parts[0], parts[1].with_technology("infiniband")])


def test_metas_cluster_hashes_sixteen_queue_pairs():
    meta = rs.read_cluster("meta")
    assert (meta.technology, meta.queue_pairs) == ("roce", 16)


def ring(cluster, **options):
    return rs.collective(cluster, "all_reduce", "8GiB", algorithm="ring", **options)


def test_routing_follows_the_technology_unless_a_call_names_it():
    infiniband = rs.fat_tree(H, gpus=512)
    roce = infiniband.with_technology("roce")
    assert ring(roce).time == ring(infiniband, routing="ecmp").time > 1.3 * ring(infiniband).time
    assert ring(roce, routing="spray").time == ring(infiniband).time
    assert ring(roce.ideal()).time == ring(infiniband.ideal()).time


def test_the_headers_are_not_counted_on_top_of_nccls_efficiency():
    names = ("infiniband", "roce", "ultra_ethernet")
    under_one_leaf = [rs.rail_only(H, gpus=64, technology=name) for name in names]
    fluid = under_one_leaf[0].domain.library.efficiency_across * 50e9
    for cluster in under_one_leaf:
        small, large = (rs.collective(cluster, "all_to_all", size).time for size in (8e9, 16e9))
        assert large - small == pytest.approx(8e9 * 7 / 8 / fluid, rel=1e-9)


def test_more_queue_pairs_even_a_rings_load_out():
    def busiest(**options):
        return (
            ring(rs.fat_tree(H, gpus=4096, **options))
            .links.filter(pl.col("kind") != "domain")["bytes"]
            .max()
        )

    loads = [busiest(technology="roce", queue_pairs=n) / busiest() for n in (1, 2, 4, 16)]
    assert loads[0] > loads[1] > loads[2] > loads[3] == pytest.approx(1)
    assert loads[0] >= 3 and loads[1] == busiest(technology="roce") / busiest()


def test_deepep_opens_its_own_queue_pairs():
    def time(**options):
        cluster = rs.rail_only(H, gpus=64, radix=4, technology="roce", **options)
        return rs.expert_exchange(cluster, "deepseek-v3", tokens=4096).time

    assert time() == time(queue_pairs=24) < time(queue_pairs=2)


@pytest.mark.parametrize("build", [rs.rail_only, rs.rail_optimized, rs.fat_tree])
def test_a_hashed_nic_uses_all_its_planes(build):
    sprayed, hashed = (
        rs.collective(build(H, gpus=128, planes=4), "all_reduce", "8GiB", routing=routing).time
        for routing in ("spray", "ecmp")
    )
    assert hashed == pytest.approx(sprayed, rel=1e-3)


@pytest.mark.parametrize(
    ("technology", "radix", "model"),
    [("infiniband", 64, "QM9700"), ("roce", 64, "SN5400"), ("ultra_ethernet", 128, "SN5600")],
)
def test_the_shops_bill_has_the_technologys_switches(technology, radix, model):
    bill = rs.cost(rs.fat_tree(H, gpus=512, radix=radix, technology=technology), prices="shop")
    assert all(item.startswith(model) for item in bill.table.filter(part="switch")["item"])


def test_a_users_switch_with_no_family_suits_any_technology():
    prices = {"switch": [{"name": "mine", "ports": 64, "speed": "400Gb/s"}]}
    for technology in ("infiniband", "roce"):
        bill = rs.cost(rs.fat_tree(H, gpus=64, technology=technology), prices=prices)
        assert bill.table["item"][0].startswith("mine")


def test_compare_takes_a_technology_for_all_its_clusters():
    tree = rs.fat_tree(H, gpus=256)
    table = rs.compare([tree], technology="roce", queue_pairs=1)
    own = rs.collective(tree.with_technology("roce", queue_pairs=1), "all_to_all", "1GiB")
    assert table.select("technology", "all_to_all").row(0) == ("roce", own.time)
    assert own.time > rs.compare([tree])["all_to_all"][0]


def test_compare_routes_a_flat_network_off_its_shortest_paths():
    flat = rs.dragonfly(17, 4, 4)
    fair, shortest = rs.compare([flat]), rs.compare([flat], routing="spray")
    assert fair["all_to_all"][0] < shortest["all_to_all"][0]
    assert "nonminimal" in fair["notes"][0] and "nonminimal" not in shortest["notes"][0]


def test_advise_tries_each_technology():
    one = {"domains": [H], "radixes": [16], "nic_bandwidths": ["400Gb/s"], "planes": [1]}
    designs = rs.advise(
        "llama3-8b",
        gpus=128,
        global_batch=128,
        networks=["fat-tree"],
        oversubscriptions=[1],
        pods=[None],
        technology=["roce", "infiniband"],
        queue_pairs=1,
        **one,
    )
    assert designs["technology"].to_list() == ["infiniband", "roce"]
    assert designs["routing"].to_list() == ["spray", "ecmp"]
    assert designs["time_to_train"][0] < designs["time_to_train"][1]


def test_the_commands_take_a_technology(edges):
    [built] = json.loads(
        railsim("compare --json --gpus 64 --network fat-tree --technology roce").stdout
    )
    [read] = json.loads(
        railsim("compare --json --technology ultra-ethernet --cluster", edges).stdout
    )
    assert (built["technology"], read["technology"]) == ("roce", "ultra_ethernet")
    assert "hashed routing; seeds 0 to 2" in railsim("compare --gpus 64 --technology roce").stdout
