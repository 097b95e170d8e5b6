"""A fabric that is written as ibnetdiscover's output reads back as the fabric that it was."""

import pytest
import railsim as rs
from fabric_dumps import Dump
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from railsim.fabric.survey.repair import repaired

SERVERS = ["dgx-h100", "dgx-a100", "hgx-h100-4", "mi300x", rs.domain("dgx-h100", nics=2)]
SEEDS = st.integers(0, 2**16)
FEW = settings(max_examples=max(settings().max_examples // 3, 1))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("dumps")


@st.composite
def healthy_clusters(draw):
    """Any number of hosts, so that the last leaves and pods are often part-filled."""
    domain = rs.domain(draw(st.sampled_from([*SERVERS, "gb200-nvl72"])))
    is_rack = domain.size > domain.host_size
    build = draw(st.sampled_from([rs.rail_optimized, rs.rail_only, rs.fat_tree]))
    return build(
        domain,
        gpus=domain.size * draw(st.integers(2, 4 if is_rack else 40)),
        radix=draw(st.sampled_from([8, 12, 16, 36, 64])),
        oversubscription=draw(st.sampled_from([1, 1, 3])),
        planes=draw(st.sampled_from([1, 1, 2])) if domain.nics == domain.size else 1,
        rails=4 if is_rack else None,
    )


@st.composite
def full_stripes(draw, builders=(rs.rail_optimized, rs.rail_only)):
    """Leaves of four hosts or more, all full, so that every cable has peers to be judged by."""
    domain, radix = rs.domain(draw(st.sampled_from(SERVERS[:3]))), draw(st.sampled_from([8, 12]))
    hosts = radix // 2 * draw(st.sampled_from([3, 6]))
    return draw(st.sampled_from(builders))(domain, gpus=hosts * domain.size, radix=radix)


def time_of(cluster, op):
    return rs.collective(cluster, op, "1GiB", tolerance=0.001).time


@given(built=healthy_clusters(), seed=SEEDS)
def test_a_healthy_fabric_has_no_finding_and_keeps_its_cables(folder, built, seed):
    # Two rails that are packed into two leaves can be wired exactly as one moved cable would be.
    assume(built.domain.nics > 2 or len(built.switches.filter(tier=1)) != 2 * built.design.planes)
    read = Dump.of(built).read(folder, seed, like=built.domain)
    assert read.findings["detail"].to_list() == []

    def cables(cluster):
        return sorted(cluster.links.filter(cluster.fabric.is_outside).drop("link").rows())

    assert read.n_gpus == built.n_gpus and cables(read) == cables(built)


@FEW
@given(built=healthy_clusters(), seed=SEEDS, op=st.sampled_from(["all_reduce", "all_to_all"]))
def test_a_dump_has_the_times_of_its_fabric(folder, built, seed, op):
    assume(built.n_gpus <= 160)
    # Rails that share a switch are kept apart by its configuration, which no dump shows.
    assume(len(built.switches) == (built.fabric.switch_of >= 0).sum())
    read = Dump.of(built).read(folder, seed, like=built.domain)
    assert time_of(read.ideal(), op) == pytest.approx(time_of(built.ideal(), op), rel=0.003)
    if (read.fabric.pxn == built.fabric.pxn).all():
        assert time_of(read, op) == pytest.approx(time_of(built, op), rel=0.003)


def plant(dump, kind, pick):
    """Miswires one thing. Returns the `kind`, `host` and `switch` of what should be found."""
    nics = [one for one in dump.cables if one.guid]
    cable = pick(nics if "NIC" in kind else [one for one in dump.cables if not one.guid])
    host = cable.near.split()[0] if cable.guid else None
    switch = cable.switch if cable.guid else cable.near
    if kind.startswith("swapped"):
        other = pick([one for one in nics if one.near.startswith(f"{host} ") and one is not cable])
        dump.swap(cable.near, other.near)
        return {("wrong rail", host, one.switch) for one in (cable, other)}
    if kind.startswith("missing"):
        dump.cables.remove(cable)
        return {(kind, host, switch)}
    cable.rate = "4xEDR" if kind.startswith("slow") else "1x" + cable.rate[2:]
    return {(f"{kind.split()[0]} link", host, switch)}


KINDS = ["swapped NICs", "missing NIC", "slow NIC", "narrow NIC"]
KINDS += ["missing uplink", "slow trunk", "narrow trunk"]


@given(built=full_stripes(), kind=st.sampled_from(KINDS), seed=SEEDS, data=st.data())
def test_a_planted_miswiring_is_found_exactly(folder, built, kind, seed, data):
    dump = Dump.of(built)
    expected = plant(dump, kind, lambda some: some[data.draw(st.integers(0, len(some) - 1))])
    read = dump.read(folder, seed, like=built.domain)
    assert sorted(read.findings.select("kind", "host", "switch").rows()) == sorted(expected)

    def cables(cluster):
        links = cluster.links.filter(cluster.fabric.is_outside)
        return sorted(links.select("src", "dst", "bandwidth").rows())

    assert cables(repaired(read, read.inventory.findings)) == cables(built)


@settings(max_examples=max(settings().max_examples // 10, 1))
@given(kinds=st.lists(st.sampled_from(KINDS), min_size=2, max_size=4), data=st.data())
def test_a_cost_is_the_time_as_wired_less_the_time_after_that_repair(folder, kinds, data):
    dump = Dump.of(rs.rail_optimized("hgx-h100-4", gpus=48, radix=12))
    for kind in kinds:
        plant(dump, kind, lambda some: some[data.draw(st.integers(0, len(some) - 1))])
    read = dump.read(folder, like="hgx-h100-4")
    costs = dict(rs.check_wiring(read).select("detail", "cost").rows())
    wired = rs.collective(read, "all_to_all", "1GiB").time
    for finding in (one for one in read.inventory.findings if one.kind != "wrong rail"):
        after = rs.collective(repaired(read, [finding]), "all_to_all", "1GiB").time
        assert costs[finding.detail] == pytest.approx(wired - after, abs=0.01 * wired)
