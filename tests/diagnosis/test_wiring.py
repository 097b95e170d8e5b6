"""What looks miswired in an operator's fabric, what it costs, and where slow runs point."""

import json
from itertools import combinations

import pytest
import railsim as rs
from fabric_dumps import Dump
from nccl_logs import log, saved
from railsim.cli import app
from typer.testing import CliRunner

BUILT = rs.rail_optimized("dgx-h100", gpus=128, radix=16)
HOSTS = ["node000", "node001", "node002", "node008", "node009", "node010"]


@pytest.fixture
def dump():
    """Two stripes of eight hosts: leaf0 to leaf7, and leaf8 to leaf15, under eight spines."""
    return Dump.of(BUILT)


def extra_time(damaged, op="all_to_all"):
    return rs.collective(damaged, op, "1GiB").time - rs.collective(BUILT, op, "1GiB").time


def test_a_cost_is_that_of_the_same_fault_in_a_built_cluster(tmp_path):
    for change, twin in [
        (lambda d: setattr(d.cable("node001 mlx5_3"), "rate", "2xNDR"), {"nics": {11: 0.5}}),
        (lambda d: d.unplug("node001 mlx5_3"), {"nics": {11: 1e-9}}),
    ]:
        change(dump := Dump.of(BUILT))
        [row] = rs.check_wiring(dump.read(tmp_path)).to_dicts()
        expected = extra_time(BUILT.degrade(**twin))
        assert row["cost"] == row["cost_alone"] == pytest.approx(expected) and expected > 1e-3
        assert row["workload"] == "all_to_all of 1 GiB on 128 GPUs"
        # Unsteered, some NIC takes twice as long: the slow one, or the dead one's neighbour.
        assert row["cost_unsteered"] == pytest.approx(row["time_repaired"], rel=0.05)


def test_missing_uplinks_cost_what_failed_ones_do(tmp_path, dump):
    lost = [dump.unplug("leaf3").link for _ in range(5)]
    table = rs.check_wiring(dump.read(tmp_path))
    assert table["peer"].sort().to_list() == [f"spine{number}" for number in range(16, 21)]
    [row] = table.select("time", "time_repaired").unique().rows()
    assert row[0] - row[1] == pytest.approx(extra_time(BUILT.fail(links=lost)), rel=0.01)
    assert table["cost"].min() > 1e-3


def test_one_fault_hides_another_but_not_its_cost_alone(tmp_path, dump):
    dump.unplug("node001 mlx5_3")
    dump.cable("node009 mlx5_0").rate = "4xHDR"
    cluster = dump.read(tmp_path)
    worse, hidden = rs.check_wiring(cluster).to_dicts()
    assert (worse["host"], hidden["host"]) == ("node001", "node009")
    assert hidden["cost"] == 0 < hidden["cost_alone"] < worse["cost_alone"]
    assert worse["cost"] == pytest.approx(worse["cost_alone"] - hidden["cost_alone"], rel=0.01)
    assert "slow link (1), missing NIC (1)" in cluster.notes[0] and "node009" in cluster.notes[0]


def test_swapped_cables_cost_time_where_there_is_no_spine(tmp_path):
    dump = Dump.of(rs.rail_only("dgx-h100", gpus=64, radix=8))
    dump.swap("node001 mlx5_0", "node001 mlx5_1")
    table = rs.check_wiring(dump.read(tmp_path))
    assert table["kind"].to_list() == ["wrong rail"] * 2
    assert table["cost"][0] == table["cost"][1] > 0.2 * table["time_repaired"][0]


@pytest.mark.parametrize("kind", ["missing leaf", "missing uplink"])
def test_a_leaf_that_is_down_or_cut_off_is_one_finding(tmp_path, dump, kind):
    lost = [one for one in dump.cables if "leaf1" in (one.near, one.switch)]
    for cable in (one for one in lost if kind == "missing leaf" or not one.guid):
        dump.cables.remove(cable)
    [row] = rs.check_wiring(dump.read(tmp_path)).to_dicts()
    assert row["kind"] == kind
    assert row["time_repaired"] == pytest.approx(rs.collective(BUILT, "all_to_all", "1GiB").time)
    assert 0.99 < row["cost"] / extra_time(BUILT.fail(switches=["leaf1"])) < 2


def test_a_part_filled_leaf_is_judged_by_how_the_site_cables_such_leaves(tmp_path, dump):
    dump.cables = [one for one in dump.cables if not one.near.startswith("node015")]
    assert dump.read(tmp_path).findings.is_empty()
    dump.unplug("leaf9", "spine23")
    assert dump.read(tmp_path).findings.select("switch", "peer").rows() == [("leaf9", "spine23")]
    for leaf in (8, *range(10, 16)):
        dump.unplug(f"leaf{leaf}")
    assert dump.read(tmp_path).findings.is_empty()


def test_an_older_part_of_the_fabric_is_not_slow(tmp_path, dump):
    for cable in dump.cables:
        if {cable.near, cable.switch} & {f"leaf{number}" for number in range(8, 16)}:
            cable.rate = "4xHDR"
    assert dump.read(tmp_path).findings.is_empty()


def test_a_built_cluster_has_no_wiring_to_check():
    with pytest.raises(rs.InputError, match="ibnetdiscover"):
        rs.check_wiring(BUILT)


def test_the_command_lists_findings_and_saves_the_cluster(tmp_path, dump):
    def run(*options):
        return CliRunner().invoke(app, ["wiring", str(dump.saved(tmp_path)), "--check", *options])

    assert run().exit_code == 0 and "Nothing looks miswired" in run().output
    dump.cable("node001 mlx5_3").rate = "1xNDR"
    for cable in dump.cables:
        cable.near = cable.near.replace("node001", "[red]\x1bc")
    printed = run("--save", str(tmp_path / "mine.toml"))
    assert printed.exit_code == 1 and "[red]\\x1bc mlx5_3 runs at 1xNDR" in printed.output
    assert rs.read_cluster(tmp_path / "mine.toml").findings["kind"].to_list() == ["narrow link"]
    assert json.loads(run("--json").stdout)[0]["cost"] > 0


def write_pairs(folder, cluster):
    """Logs of what each pair of some hosts would measure on a cluster."""
    folder.mkdir()
    for pair in combinations(HOSTS, 2):
        ranks = [8 * int(host[4:]) + place for host in pair for place in range(8)]
        busbw = rs.collective(cluster, "all_gather", "4GiB", ranks=ranks).busbw
        names = [f"{host.upper()}.example.org" for host in pair]
        saved(folder / f"{'_'.join(pair)}.log", log("all_gather", 16, busbw, hosts=names))
    return folder


def test_slow_pairs_point_to_the_link_that_the_dump_shows(tmp_path, dump):
    dump.cable("node009 mlx5_3").rate = "1xNDR"
    cluster = dump.read(tmp_path)
    found = rs.explain(cluster, write_pairs(tmp_path / "logs", cluster.fail(recover=False)))
    [place] = found.locations.to_dicts()
    assert (place["slow"], place["fast"], place["switches"]) == (5, 0, ["leaf11"])
    for host, peer, blamed in found.pairs.select("host", "peer", "points_to").rows():
        assert ("leaf11 port 2" in (blamed or "")) == ("NODE009" in host + peer)
    slow = [run for run in found.runs if run.status == "slow"]
    assert len(slow) == 5 and all("states a cause: the link from leaf11" in r.verdict for r in slow)


def test_slow_pairs_point_to_the_leaf_that_lacks_uplinks(tmp_path, dump):
    for _ in range(7):
        dump.unplug("leaf3")
    dump.cable("leaf3").rate = "1xNDR"
    cluster = dump.read(tmp_path)
    found = rs.explain(cluster, write_pairs(tmp_path / "logs", cluster.fail(recover=False)))
    assert found.locations.select("where", "slow").rows() == [("the uplinks of leaf3", 9)]
    slow = [run for run in found.runs if run.status == "slow"]
    assert len(slow) == 9 and all("leaf3" in run.verdict for run in slow)


def test_slow_pairs_point_to_a_switch_that_the_file_shows_no_fault_in(tmp_path):
    (path := tmp_path / "topology.conf").write_text(
        "".join(f"SwitchName=s{n} Nodes=n[{2 * n}-{2 * n + 1}]\n" for n in range(3))
        + "SwitchName=top Switches=s[0-2]"
    )
    (logs := tmp_path / "logs").mkdir()
    for one, other in combinations(range(6), 2):
        busbw = 90e9 if one < 4 <= other else 350e9
        saved(logs / f"{one}{other}", log("all_gather", 16, busbw, hosts=[f"n{one}", f"n{other}"]))
    printed = CliRunner().invoke(app, ["explain", str(logs), "--cluster", str(path)]).output
    assert "the uplinks of s2, on the route of 8 slow and 0 fast sets of hosts" in printed
    [run] = rs.explain(rs.read_cluster(path), logs / "04").runs
    assert "passes s0, s2, and higher up top." in run.verdict


def test_a_run_between_hosts_that_the_dump_shows_cut_off_is_still_judged(tmp_path):
    dump = Dump.of(rs.fat_tree("dgx-h100", gpus=48, radix=32))
    dump.cables = [one for one in dump.cables if one.near != "leaf0"]
    path = saved(tmp_path / "a.log", log("all_gather", 16, 350e9, hosts=["node000", "node005"]))
    cluster = dump.read(tmp_path)
    assert cluster.findings["detail"].to_list() == ["leaf0 has none of its 16 uplinks"]
    assert rs.explain(cluster, path).healthy
    assert rs.check_wiring(cluster)["time"].to_list() == [None]


def test_a_log_of_other_hosts_is_judged_with_a_note(tmp_path, dump):
    path = saved(tmp_path / "a.log", log("all_gather", 16, 350e9, hosts=["node000", "stranger"]))
    found = rs.explain(dump.read(tmp_path), path)
    assert found.healthy and "no host stranger" in repr(found)


def test_a_run_is_judged_in_the_racks_that_its_hosts_are_in(tmp_path):
    (path := tmp_path / "topology.conf").write_text(
        "BlockName=a Nodes=n[1-2]\nBlockName=b Nodes=n3"
    )
    cluster = rs.read_cluster(path, like="gb200-nvl72")

    def status(*hosts):
        lines = log("all_gather", 8, 170e9, per_host=4, gpu="NVIDIA GB200", hosts=hosts)
        return rs.explain(cluster, saved(tmp_path / "a.log", lines)).runs[0].status

    assert (status("n1", "n2"), status("n1", "n3")) == ("slow", "healthy")
    options = ["--cluster", str(path), "--domain", "gb200-nvl72", "--check"]
    assert CliRunner().invoke(app, ["explain", str(tmp_path / "a.log"), *options]).exit_code == 0
