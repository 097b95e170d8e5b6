import pytest
import railsim as rs
from hypothesis import given
from strategies import clusters

EDGES = (
    "src,dst,bandwidth,latency\ngpu0,sw,12.5GB/s,1.5us\nsw,gpu1,12.5GB/s,1us\ngpu1,gpu0,1GB/s,0\n"
)
VERSION_1 = """
version = 1
name = "ours"
network = "rail-optimized"
gpus = 64
radix = 16
ideal = true

[domain]
base = "dgx-h100"
nic_bandwidth = "200Gb/s"

[[fault]]
nics = [3]
speed = 0.5
"""


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return rs.read_cluster(tmp_path / name)


def test_a_description_of_version_1_opens(tmp_path):
    built = rs.rail_optimized(rs.domain("dgx-h100", nic_bandwidth=25e9), gpus=64, radix=16)
    cluster = read(tmp_path, "c.toml", VERSION_1)
    assert cluster.name == "ours"
    assert cluster.links.equals(built.ideal().degrade(nics={3: 0.5}).links)


@given(cluster=clusters(faults=True))
def test_a_saved_cluster_reads_back_the_same(tmp_path, cluster):
    again = rs.read_cluster(cluster.to_toml(tmp_path / "c.toml"))
    assert again.links.equals(cluster.links)
    assert (again.design, again.faults, again.is_ideal, again.fabric.recover) == (
        cluster.design,
        cluster.faults,
        cluster.is_ideal,
        cluster.fabric.recover,
    )


def test_an_edge_list_is_used_as_written_and_saves_as_toml(tmp_path):
    cluster = read(tmp_path, "e.csv", EDGES)
    again = rs.read_cluster(cluster.to_toml(tmp_path / "e.toml"))
    for one in (cluster, again):
        assert rs.collective(one, "broadcast", "1GB").time == pytest.approx(0.08 + 2.5e-6, rel=1e-9)


@pytest.mark.parametrize(
    "saved",
    [
        EDGES.replace("\n", "\r\n").encode("utf-8-sig"),
        EDGES.replace(",", "\t").encode("utf-16"),
        EDGES.replace(",", ";").replace(".", ","),
        "My cluster\n\n" + EDGES.replace("\n", "\n,,,\n"),
        EDGES.replace("gpu", "GPU").replace("src,dst", "Src, DST"),
    ],
)
def test_an_edge_list_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    assert read(tmp_path, "a.csv", saved).links.equals(read(tmp_path, "b.csv", EDGES).links)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("e.csv", "", "no header"),
        ("e.csv", EDGES.replace("gpu0", "\x1b[1mgpu0\x1b[0m"), "line 2: .* colour code"),
        ("e.csv", EDGES.replace("gpu0", "gpu0\0"), "line 2: .* NUL"),
        ("e.csv", "src,dst,bandwidth\n", "no link"),
        ("e.csv", EDGES + "gpu1,sw,1GB,0", "line 5: bandwidth='1GB' is a size"),
        ("e.csv", EDGES + "gpu1,,1GB/s,0", "line 5: dst is empty"),
        ("e.csv", EDGES + "gpu1,gpu1,1GB/s,0", "to itself"),
        ("e.csv", EDGES + "gpu1,gpu9,1GB/s,0", "no link of gpu2"),
        ("e.csv", EDGES.replace("gpu", "node"), "No node is a GPU"),
        ("c.toml", "gpus = ", "not valid TOML"),
        ("c.toml", VERSION_1.replace("version = 1", "version = 2"), "Upgrade railsim"),
        ("c.toml", VERSION_1.replace("radix", "radixx"), "Did you mean 'radix'"),
        ("c.toml", VERSION_1.replace("gpus = 64", ""), "gpus is missing"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(rs.InputError, match=message):
        read(tmp_path, name, content)


def test_a_graph_with_no_route_says_so(tmp_path):
    one_way = read(tmp_path, "e.csv", "src,dst,bandwidth\ngpu0,gpu1,1GB/s")
    with pytest.raises(rs.InputError, match=r"no route from GPU 1 to GPU 0.*Add links"):
        rs.collective(one_way, "all_reduce", "1GB")
