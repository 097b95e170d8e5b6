"""Slurm's topology.conf, in its tree and block forms."""

import pytest
import railsim as rs
from railsim.formats.clusters.host_lists import expand_host_list

TREE = (
    "SwitchName=s0 Nodes=n[08-11]\nSwitchName=s1 Nodes=n[12-15]\nSwitchName=top Switches=s[0-1]\n"
)
BLOCKS = "BlockName=b1 Nodes=n[01-18]\nBlockName=b2 Nodes=n[19-34]\nBlockSizes=16,32\n"


@pytest.fixture
def read(tmp_path):
    def from_text(text, **options):
        (path := tmp_path / "topology.conf").write_text(text, newline="")
        return rs.read_cluster(path, **options)

    return from_text


def test_a_tree_is_a_cluster_with_a_note_on_its_speeds(shared):
    cluster = rs.read_cluster(shared / "data/user_files/fabric_b.conf", technology="infiniband")
    assert cluster.hosts["host"].to_list() == [f"host0{number}" for number in range(8)]
    assert cluster.switches.select("name", "tier").rows() == [
        ("leaf0", 1),
        ("leaf1", 1),
        ("top", 2),
    ]
    assert "no speeds" in cluster.notes[0] and "8 NICs of 400 Gb/s" in cluster.notes[0]
    twin = rs.fat_tree("dgx-h100", gpus=64)
    times = [rs.collective(one, "all_to_all", "1GiB").time for one in (cluster, twin)]
    assert times[0] == pytest.approx(times[1], rel=1e-3) and cluster.findings.is_empty()


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("tux[0-2,12]", "tux0 tux1 tux2 tux12"),
        ("n[008-010],login", "n008 n009 n010 login"),
        ("n[9-10],n[09-10]", "n9 n10 n09"),
        ("r[1-2]n[01-02]-ib", "r1n01-ib r1n02-ib r2n01-ib r2n02-ib"),
    ],
)
def test_host_lists_expand_as_in_slurm(text, names):
    assert expand_host_list(text) == names.split()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffHall 2\n\n" + TREE.replace("\n", "  # a comment\r\n\r\n"),
        TREE.replace("SwitchName=", "switchname = ").replace("Nodes", "NODES"),
        TREE.replace("n[08-11]", "n[08-09],\\\nn10,n11 \\\n  LinkSpeed=900"),
        TREE.replace("n[08-11]", '"n[08-09], n[10-11]"'),
        "".join(reversed(TREE.splitlines(keepends=True))),
        TREE.replace(" Nodes", " Level=0 LinkSpeed=1 Nodes").replace(
            " Switches", " Level=1 LinkSpeed=1 Nodes=n[08-15] Switches"
        ),
        "Include parts/tree.conf\n",
        "SwitchName=empty\n" + TREE.replace("s[0-1]", "s[0-1],empty"),
    ],
    ids=["title", "case", "continued", "quoted", "top-first", "scontrol", "include", "empty"],
)
def test_other_ways_to_write_a_tree_read_alike(read, tmp_path, text):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/tree.conf").write_text(TREE)
    found, plain = read(text), read(TREE)
    assert found.nics.equals(plain.nics) and found.switches.equals(plain.switches)
    assert ("LinkSpeed" in repr(found)) == ("900" in text) and found.technology is None


def test_a_host_under_several_leaves_has_a_rail_on_each(read):
    cluster = read("".join(f"SwitchName=rail{n} Nodes=n[1-4]\n" for n in range(4)))
    own = cluster.nics.filter(host="n3")["switch"].to_list()
    assert own == [f"rail{n // 2}" for n in range(8)]
    assert rs.collective(cluster, "all_to_all", "1MiB").time > 0


def test_branches_of_unequal_depth_do_not_block(read):
    deeper = TREE + "SwitchName=s2 Nodes=n[16-19]\nSwitchName=root Switches=top,s2\n"
    times = [
        rs.collective(one.ideal(), "all_to_all", "1GiB", algorithm="direct").time
        for one in (read(deeper), rs.fat_tree("dgx-h100", gpus=96))
    ]
    assert times[0] == pytest.approx(times[1])


def test_blocks_are_nvlink_domains_and_may_be_part_filled(read, tmp_path):
    cluster = read(BLOCKS, like="gb200-nvl72")
    assert cluster.hosts.row(18) == ("n19", "b2", [72, 73, 74, 75])
    assert cluster.domain.size == 72 and "which leaves 136" in repr(cluster)
    inside, across = (
        rs.collective(cluster, "send_recv", "1GiB", ranks=[68, peer]).time for peer in (0, 72)
    )
    assert across > 10 * inside
    assert rs.read_cluster(cluster.to_toml(tmp_path / "a.toml")).links.equals(cluster.links)
    assert read(BLOCKS, like="gb200-nvl72", hosts="n[01-08,19-26]").domain.size == 32


def test_blocks_of_whole_servers_are_leaves(read):
    cluster = read(BLOCKS)
    assert cluster.n_gpus == 34 * 8 and "like='gb200-nvl72'" in repr(cluster)
    assert cluster.nics.filter(host="n19")["switch"].unique().to_list() == ["b2"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TREE.replace("12-15", "0-99999999999"), "line 2: .* limit of 65,536 names"),
        (TREE.replace("12-15", "0-999][0-999][0-999"), "line 2: .* limit of 65,536 names"),
        ("".join(f"SwitchName=s{n} Nodes=n[1-65000]\n" for n in range(8)), "line 8: .* limit"),
        ("SwitchName=s Nodes=n[1-40000]", "limit is 262,144"),
        (TREE.replace("12-15", "15-12"), r"line 2: \[15-12\] is not a range"),
        (TREE.replace("s[0-1]", "s[0-2]"), "line 3: top has the switch s2"),
        (TREE.replace("s[0-1]", "s[0-1],top"), "line 3: top is below itself"),
        (TREE.replace("=s1", "=s0"), "line 2: s0 is already defined"),
        (TREE.replace("Switches", "Swiches"), "line 3: .* Did you mean 'Switches'"),
        (TREE.replace("Switches", "Nodes=n1 Switches"), "line 3: top has both"),
        (TREE + "SwitchName=s9 Nodes=n1,\\\n", "line 4: .* cut short"),
        ("Include topology.conf", "does not include itself"),
        (TREE + "Include other.conf", "line 4: .*other.conf is not there"),
        (BLOCKS.replace("19-", "18-"), "line 2: n18 is in both"),
        ("RingName=r Nodes=n[1-4]", "line 1: RingName"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_file_names_its_line(read, text, words):
    with pytest.raises(rs.InputError, match=words):
        read(text)


def test_a_block_larger_than_a_rack_is_refused(read):
    with pytest.raises(rs.InputError, match=r"line 2: b2 has 20 hosts.*size=80"):
        read(BLOCKS.replace("34", "38"), like="gb200-nvl72")


def test_a_tree_cut_short_names_a_line(read):
    for end in range(TREE.index("Nodes=n[12"), len(TREE) - 1):
        with pytest.raises(rs.InputError, match=r"line \d: .*cut short"):
            read(TREE[:end])
