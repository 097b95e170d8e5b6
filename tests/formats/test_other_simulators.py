import pytest
import railsim as rs

# Two servers of two GPUs. Nodes 4 and 5 are NVSwitches, 6 and 7 leaves, and 8 the spine.
SIMAI = "\n".join(
    [
        "9 2 2 3 10 A100",
        "4 5 6 7 8 ",
        *(f"{gpu} {4 + gpu // 2} 2880Gbps 0.000025ms 0" for gpu in range(4)),
        *(f"{gpu} {6 + gpu % 2} 400Gbps 0.0005ms 0" for gpu in range(4)),
        *(f"{leaf} 8 100Gbps 0.0005ms 0" for leaf in (6, 7)),
    ]
)
ASTRA = """# three dimensions
topology: [ Ring, FullyConnected, Switch ]
npus_count: [ 2, 8, 4 ]  # 64 NPUs
bandwidth: [ 200.0, 100.0, 50.0 ]
latency: [ 50.0, 500.0, 2000.0 ]
"""


@pytest.fixture
def saved(tmp_path):
    def save(text, name="topology"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def time_to_send(cluster, src, dst):
    return rs.collective(cluster, "send_recv", 1e9, ranks=[src, dst]).time


def test_a_simai_file_gives_servers_under_a_clos(saved):
    cluster = rs.read_cluster(saved(SIMAI))
    assert (cluster.n_gpus, cluster.domain.size, cluster.domain.gpu.name) == (4, 2, "a100")
    assert cluster.switches["tier"].to_list() == [1, 1, 2]
    assert time_to_send(cluster, 0, 1) == pytest.approx(1 / 360 + 50e-9)
    assert time_to_send(cluster, 0, 2) == pytest.approx(1 / 50 + 1e-6)
    assert time_to_send(cluster, 0, 3) == pytest.approx(1 / 12.5 + 2e-6)


def test_a_simai_graph_that_is_no_clos_keeps_its_servers(saved):
    cluster = rs.read_cluster(saved(SIMAI.replace("7 8 100", "7 6 100")))
    assert cluster.domain.size == 2 and cluster.links.height == 20 and not cluster.is_clos
    assert time_to_send(cluster, 0, 2) == pytest.approx(1 / 50 + 1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("9 2 2 3 10", "999999999 2 2 3 10", "line 1"),
        ("3 10 A100", "3 11 A100", "11 links are announced"),
        ("4 5 6 7 8 ", "4 5 6 7 7", "line 2: expected the ids"),
        ("3 7 400Gbps", "3 9 400Gbps", "line 10: there is no node 9"),
        ("0 6 400Gbps", "0 6 fast", "line 7: bandwidth"),
    ],
)
def test_a_bad_simai_file_is_refused_at_its_line(saved, old, new, message):
    with pytest.raises(rs.InputError, match=message):
        rs.read_cluster(saved(SIMAI.replace(old, new)))


def test_an_astra_sim_file_gives_one_kind_of_link_a_dimension(saved):
    cluster = rs.read_cluster(saved(ASTRA))
    assert (cluster.n_gpus, cluster.domain.size) == (64, 16)
    assert cluster.links.height == 64 * (1 + 7 + 2)
    assert time_to_send(cluster, 0, 1) == pytest.approx(1 / 200 + 50e-9)
    assert time_to_send(cluster, 0, 2) == pytest.approx(1 / 100 + 500e-9)
    assert time_to_send(cluster, 0, 16) == pytest.approx(1 / 50 + 4e-6)


def test_an_astra_sim_ring_runs_both_ways(saved):
    cluster = rs.read_cluster(saved("topology: Ring\nnpus_count: 5\nbandwidth: 10\nlatency: 1e3"))
    assert time_to_send(cluster, 0, 4) == pytest.approx(0.1 + 1e-6)
    assert time_to_send(cluster, 0, 2) == pytest.approx(0.1 + 2e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Ring", "Torus", "topology='Torus'"),
        ("2, 8, 4", "2, 8", "npus_count has 2"),
        ("2, 8, 4", "2, 80000, 4", "up to 4,000,000 links"),
        ("2, 8, 4", "2, [8], 4", "npus_count is not a flat list"),
        ("latency", "delay", "no latency"),
        ("200.0", "0", "bandwidth="),
        ("Switch ]", "Switch", "line 3"),
    ],
)
def test_a_bad_astra_sim_file_says_what_is_wrong(saved, old, new, message):
    with pytest.raises(rs.InputError, match=message):
        rs.read_cluster(saved(ASTRA.replace(old, new)))


@pytest.mark.parametrize("text", [SIMAI, ASTRA], ids=["simai", "astra-sim"])
def test_read_cluster_knows_both_formats_and_toml_keeps_their_servers(saved, tmp_path, text):
    cluster = rs.read_cluster(saved(text))
    again = rs.read_cluster(cluster.to_toml(tmp_path / "copy.toml"))
    assert again.domain == cluster.domain and again.links.equals(cluster.links)


def test_a_bandwidth_that_is_no_number_is_answered_in_astra_sims_units(tmp_path):
    path = tmp_path / "network.yml"
    path.write_text("topology: [Ring]\nnpus_count: [4]\nbandwidth: [.nan]\nlatency: [1]")
    with pytest.raises(rs.InputError, match=r"bandwidth='\.nan'.*in GB/s"):
        rs.read_cluster(path)
