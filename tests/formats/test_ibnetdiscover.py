"""The output of ibnetdiscover, with what real fabrics have in it."""

import pickle
import re

import pytest
import railsim as rs
from fabric_dumps import Cable, Dump

DGX_H100 = [f"mlx5_{number}" for number in (0, 3, 4, 5, 6, 9, 10, 11)]
FACTORY = "MT4129 ConnectX7   Mellanox Technologies"
BUILT = rs.rail_optimized("dgx-h100", gpus=128, radix=16)
HOSTS = [f"node{number:03}" for number in range(16)]


@pytest.fixture
def dump():
    """Two stripes of eight hosts: leaf0 to leaf7, and leaf8 to leaf15, under eight spines."""
    return Dump.of(BUILT, DGX_H100)


def is_as_built(cluster):
    def cables(one):
        return sorted(one.links.filter(one.fabric.is_outside).drop("link").rows())

    return cables(cluster) == cables(BUILT) and cluster.findings.is_empty()


def read_text(tmp_path, text, **options):
    (path := tmp_path / "dump.txt").write_text(text, newline="")
    return rs.read_cluster(path, **options)


def test_two_hosts_of_two_nics_and_no_spine_are_a_cluster(shared):
    cluster = rs.read_cluster(shared / "data/user_files/fabric_a.ibnetdiscover")
    assert cluster.hosts["host"].to_list() == ["host0", "host1"]
    assert cluster.switches["name"].to_list() == ["leaf0", "leaf1"]
    assert cluster.nics.select("gpu", "switch").rows()[2:] == [(8, "leaf0"), (12, "leaf1")]
    assert cluster.findings.is_empty() and cluster.technology == "infiniband"
    assert "2 × 400 Gb/s" in cluster.notes[0] and "assumed to have 8 GPUs" in cluster.notes[0]
    twin = rs.rail_only(rs.domain("dgx-h100", nics=2), gpus=16)
    times = [rs.collective(one, "all_reduce", "1GiB").time for one in (cluster, twin)]
    assert times[0] == pytest.approx(times[1])


def test_one_hosts_matrix_is_refused_with_what_to_give(shared, tmp_path):
    path = shared / "data/user_files/fabric_c.topo"
    underlined = "$ nvidia-smi topo -m\n" + path.read_text().replace("\tGPU0", "\t\x1b[4mGPU0", 1)
    for read in (lambda: rs.read_cluster(path), lambda: read_text(tmp_path, underlined)):
        with pytest.raises(rs.InputError, match=r"one host's .*nvidia-smi topo -m.* ibnetdiscover"):
            read()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Switch: 0x0002c90200 leaf0:\n  1  1[  ] ==( 4X  25.7 Gbps Active/ LinkUp)==>", "iblink"),
        ("CA     3  1 0x0002c9030001e3f2 4x QDR - SW  2  5 0x0008f10400411b18", "-p"),
        ('Switch\t : 0x0008f10400411b18 ports 36 "leaf0" base port 0 lid 2', "no cables"),
        ("---\n- topology: tree\n  tree:\n    switches:", "scontrol show topology"),
    ],
)
def test_the_output_of_related_tools_is_named(tmp_path, text, words):
    with pytest.raises(rs.InputError, match=words):
        read_text(tmp_path, text)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: "$ sudo ibnetdiscover\nibwarn: [31] mad_rpc: failed\n" + text.expandtabs(),
        lambda text: "Chassis 1 (guid 0x8f1)\n# Spine Nodes" + re.sub(r"\]\t", "][ext 4]\t", text),
        lambda text: text.replace("\nvendid", "\nNon-Chassis Nodes\n\nvendid", 1),
        lambda text: text.replace("4xNDR", "4xNDR s=1 w=2 v=4"),
        lambda text: text.replace("4xNDR", "4Xndr").replace("Switch\t", "SWITCH\t"),
        lambda text: text + text,
        lambda text: text.replace(" mlx5", ":mlx5").replace("Switch", "\x1b[1mSwitch\x1b[0m"),
        lambda text: re.sub(r"(node\d+) ", r"\1.hall2.example.org ", text),
        lambda text: re.sub(r'(Ca\t1 "[^"]+"\t\t# )"[^"]+"', rf'\1"{FACTORY}"', text),
    ],
    ids=[
        "bom",
        "title",
        "chassis",
        "grouped",
        "full",
        "case",
        "twice",
        "joined",
        "fqdn",
        "name-map",
    ],
)
def test_other_forms_of_the_output_read_alike(tmp_path, dump, change):
    assert is_as_built(read_text(tmp_path, change(dump.text())))


@pytest.mark.parametrize(
    ("rate", "gigabits"),
    [
        ("4xSDR", 8),
        ("4xDDR", 16),
        ("12xQDR", 96),
        ("4xFDR10", 40),
        ("4xFDR", 54.545),
        ("1xEDR", 25),
        ("2xHDR", 100),
        ("2xNDR", 200),
        ("4xXDR", 800),
    ],
)
def test_a_rate_is_the_data_rate_of_its_lanes(tmp_path, dump, rate, gigabits):
    cluster = read_text(tmp_path, dump.text().replace("4xNDR", rate))
    assert cluster.domain.nic_bandwidth * 8e-9 == pytest.approx(gigabits, rel=1e-4)
    assert cluster.findings.is_empty()


@pytest.mark.parametrize(
    "names",
    [
        [f"HCA-{n}" for n in range(1, 9)],
        [f"ibp{n}s0" for n in (24, 64, 79, 94, 154, 192, 206, 220)],
    ],
)
@pytest.mark.parametrize("every", [1, 3])
def test_devices_may_be_named_in_other_ways_on_some_hosts(tmp_path, dump, names, every):
    for cable in (one for one in dump.cables if one.guid):
        host, device = cable.near.split()
        if HOSTS.index(host) % every == 0:
            cable.near = f"{host} {names[DGX_H100.index(device)]}"
    assert is_as_built(dump.read(tmp_path, seed=1))


def test_what_is_no_gpu_host_is_left_out_and_named(tmp_path, dump):
    for number in range(16):
        dump.plug("Mellanox Technologies Aggregation Node", f"leaf{number}")
    for port in (0, 1):
        dump.plug(f"ufm01 mlx5_{port}", f"spine{16 + port}")
    for number in range(40):
        dump.plug(f"cpu{number} mlx5_0", "services")
    dump.cables += [Cable("services", f"spine{number}") for number in range(16, 24)]
    dump.cables.append(Cable("leaf0", "leaf1"))
    router = dump.plug("gateway", "spine17")
    text = dump.text().replace(f'Ca\t1 "H-{router.guid:016x}', f'Rt\t1 "H-{router.guid:016x}')
    cluster = read_text(tmp_path, text)
    assert is_as_built(cluster) and "37 more" in repr(cluster)
    assert "needs services" in repr(cluster) and "leaf0 to leaf1" in repr(cluster)


@pytest.mark.parametrize(
    ("devices", "rate", "leaves"),
    [
        (["mlx5_1", "mlx5_7"], "4xHDR", ["leaf0", "leaf1"]),
        (["mlx5_2", "mlx5_12"], "4xNDR", ["storage", "storage"]),
        (["mlx5_1", "mlx5_7"], "4xNDR", ["storage0", "storage1"]),
    ],
    ids=["slower", "on one leaf", "as in a DGX"],
)
def test_a_hosts_storage_nics_are_left_out(tmp_path, dump, devices, rate, leaves):
    for host in HOSTS:
        for device, leaf in zip(devices, leaves, strict=True):
            dump.plug(f"{host} {device}", leaf, rate)
    cluster = dump.read(tmp_path)
    assert is_as_built(cluster) and f"{', '.join(devices)} are left out" in repr(cluster)
    dump.swap("node002 mlx5_0", "node002 mlx5_3")
    assert dump.read(tmp_path).findings["nic"].to_list() == ["mlx5_0", "mlx5_3"]


def test_an_extra_adapter_in_one_of_two_hosts_is_left_out(tmp_path):
    dump = Dump.of(rs.fat_tree("dgx-h100", gpus=16))
    dump.plug("node001 mlx5_8", "leaf0")
    cluster = dump.read(tmp_path)
    assert cluster.nics.height == 16 and cluster.findings.is_empty()


def test_names_tell_gpu_hosts_from_others_where_all_have_one_adapter(tmp_path):
    dump = Dump()
    for host in ("gpu1", "gpu2", "node1", "node2", "node3", "login1"):
        dump.plug(f"{host} HCA-1", "leaf")
    assert dump.read(tmp_path).hosts["host"].to_list() == ["gpu1", "gpu2"]
    del dump.cables[:2]
    assert dump.read(tmp_path).hosts["host"].to_list() == ["node1", "node2", "node3"]


def test_nics_that_nothing_sets_apart_must_be_named(tmp_path):
    dump = Dump.of(BUILT)
    for host in HOSTS:
        dump.plug(f"{host} mlx5_8", "ninth")
    with pytest.raises(rs.InputError, match=r"9 ports .* nics="):
        dump.read(tmp_path)
    assert is_as_built(dump.read(tmp_path, nics="mlx5_[0-7]"))
    with pytest.raises(rs.InputError, match="'mlx5_9', which no GPU host has"):
        dump.read(tmp_path, nics=["mlx5_9"])


def test_hosts_picks_and_orders_the_gpu_hosts(tmp_path, dump):
    cluster = dump.read(tmp_path, hosts="node[008-009],NODE000,node099")
    assert cluster.hosts["host"].to_list() == ["node008", "node009", "node000"]
    assert "lacks these hosts: node099" in repr(cluster) and cluster.findings.is_empty()
    with pytest.raises(rs.InputError, match="none of the hosts dgx1"):
        dump.read(tmp_path, hosts=["dgx1"])
    with pytest.raises(rs.InputError, match="is neither"):
        rs.read_cluster("meta", hosts="node1")


def test_adapters_that_name_no_host_are_placed_by_their_ports(tmp_path, dump):
    for cable in dump.cables:
        if cable.near.startswith(("node003", "node012 mlx5_4")):
            cable.near = FACTORY
        cable.near = cable.near.replace("node005", "localhost").replace("node009", "localhost")
    cluster = dump.read(tmp_path, seed=2)
    assert is_as_built(cluster) and "adds 3 unnamed hosts" in repr(cluster)
    assert cluster.hosts["host"][3].startswith("unnamed-")


@pytest.mark.parametrize("named", [0, 2])
def test_a_fabric_of_mostly_unnamed_adapters_is_refused(tmp_path, named):
    dump = Dump.of(rs.fat_tree("dgx-h100", gpus=64, radix=32))
    for cable in [one for one in dump.cables if one.guid][8 * named :]:
        cable.near = FACTORY
    with pytest.raises(rs.InputError, match="rdma-ndd"):
        dump.read(tmp_path)


def test_a_lost_nic_that_renumbers_the_others_is_one_finding(tmp_path):
    dump = Dump.of(BUILT)
    dump.unplug("node004 mlx5_2")
    for number in range(3, 8):
        dump.cable(f"node004 mlx5_{number}").near = f"node004 mlx5_{number - 1}"
    found = dump.read(tmp_path).findings
    assert found.select("kind", "host", "switch").rows() == [("missing NIC", "node004", "leaf2")]


def test_switches_with_one_description_keep_apart(tmp_path, dump):
    text = re.sub(r"MF0;spine\d+:MQM9700/U1", "Quantum-2 Mellanox Technologies", dump.text())
    text = re.sub(r"MF0;leaf([01]):MQM9700/U1", r"MF0;director:MCS8500/L0\1/U1", text)
    names = read_text(tmp_path, text).switches["name"]
    assert names.n_unique() == 24 and names[1] == "director/L01/U1"


def test_racks_are_found_from_names_and_filled_up(tmp_path):
    dump = Dump.of(rs.rail_optimized("gb200-nvl72", gpus=216, rails=4, radix=36))
    for cable in [one for one in dump.cables if one.guid]:
        rack, tray = divmod(int(cable.near[4:7]), 18)
        cable.near = f"r{rack}-tray{tray} {cable.near[8:]}"
        if (rack, tray) == (0, 5):
            dump.cables.remove(cable)
    cluster = dump.read(tmp_path, like="gb200-nvl72")
    assert cluster.hosts.row(17) == ("r1-tray0", "r1-tray", [72, 73, 74, 75])
    assert cluster.findings.is_empty() and "which leaves 212" in repr(cluster)
    assert len(rs.collective(cluster, "all_reduce", "1GiB").links) == len(cluster.links)


def test_a_dangling_port_names_its_line(tmp_path, dump):
    lines = dump.text().split("\n")
    line = next(n for n, text in enumerate(lines, start=1) if '"node003 mlx5_0" lid' in text)
    for old, new in [('"H-', '"H-9'), ('"[1]', '"[2]')]:
        edited = [*lines[: line - 1], lines[line - 1].replace(old, new), *lines[line:]]
        with pytest.raises(rs.InputError, match=rf"line {line}: Port 4 of .* is dangling"):
            read_text(tmp_path, "\n".join(edited))


def test_a_dump_cut_anywhere_names_a_line(tmp_path):
    text = Dump.of(rs.rail_optimized("hgx-h100-4", gpus=8)).text().rstrip()
    for end in [*range(text.index("vendid"), len(text), 23), *range(len(text) - 9, len(text))]:
        with pytest.raises(rs.InputError, match=r"line \d+: .*cut short"):
            read_text(tmp_path, text[:end])


def test_a_speed_that_the_tool_did_not_know_is_not_guessed(tmp_path, dump):
    with pytest.raises(rs.InputError, match=r"line 9: .*newer"):
        read_text(tmp_path, dump.text().replace("4xNDR", "4x???"))


def test_a_saved_cluster_keeps_its_names_findings_and_faults(tmp_path, dump):
    dump.cable("node001 mlx5_3").rate = "2xNDR"
    dump.unplug("node002 mlx5_0")
    dump.unplug("leaf3")
    cluster = dump.read(tmp_path, technology="roce").fail(switches=["spine17"], links=[40])
    path = cluster.to_toml(tmp_path / "saved.toml")
    for copy in (rs.read_cluster(path), pickle.loads(pickle.dumps(cluster))):
        for table in ("links", "switches", "hosts", "nics", "findings"):
            assert getattr(copy, table).equals(getattr(cluster, table))
        assert repr(copy) == repr(cluster) and copy.technology == "roce"
    saved = path.read_text()
    for old, new, words in [
        ("[survey]\nversion = 1", "[survey]\nversion = 2", "Upgrade railsim"),
        ('name = "leaf3"', 'name = "leaf99"', "leaf3 must be in switches"),
        ("slot = 7", "slot = 8", "slot 8 must be below"),
        ("slot = 7", 'slot = "x"', "survey.nics, row 7"),
    ]:
        path.write_text(saved.replace(old, new, 1))
        with pytest.raises(rs.InputError, match=words):
            rs.read_cluster(path)


def test_a_dump_has_the_bill_and_the_step_of_its_builder(tmp_path, dump):
    plan = rs.Plan(tp=8, dp=16, global_batch=64)

    def figures(cluster):
        return rs.cost(cluster).dollars, rs.train_step(cluster, "llama3-8b", plan).time

    assert figures(dump.read(tmp_path, seed=3)) == pytest.approx(figures(BUILT))
