from typing import get_args

import pytest
import railsim as rs
from railsim._base.choices import TechnologyName
from railsim._base.resources import data_table
from railsim._base.units import format_size
from railsim.hardware import domain_names
from railsim.hardware.catalogue import _READERS
from railsim.hardware.technology import technologies
from railsim.llm.engines import serving_gpu_of
from railsim.llm.kernels import kernels_of


@pytest.mark.parametrize("name", domain_names())
def test_every_entry_runs_a_collective(name):
    cluster = rs.rail_only(name, gpus=2 * rs.domain(name).size)
    result = rs.collective(cluster, "all_reduce", "1GiB")
    assert 0 < result.lower_bound < result.time < 10 * result.lower_bound


@pytest.mark.parametrize("file", ["domains.csv", "gpus.csv"])
def test_every_row_has_its_source(file):
    assert data_table(file)["source"].null_count() == 0


def test_nics_follow_the_size_unless_given():
    assert rs.domain("dgx-h100", size=256).nics == 256
    assert rs.domain(rs.domain("dgx-h100", nics=2), size=16).nics == 2


def test_any_field_can_change():
    changed = rs.domain("DGX_H100", nic_bandwidth="800Gbps", memory="96GB", meshed=True)
    assert (changed.nic_bandwidth, changed.gpu.memory, changed.meshed) == (100e9, 96e9, True)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dgx-h10", {}, "Did you mean 'dgx-h100'"),
        ("dgx-h100", {"hb_bandwith": 1}, "Did you mean 'hb_bandwidth'"),
        ("dgx-h100", {"hb_bandwidth": "450GB"}, "is a size, not a bandwidth"),
        ("dgx-h100", {"nic_bandwidth": 0}, "carries nothing"),
        ("dgx-h100", {"nics": 9}, "8 or fewer"),
        ("mi300x", {"size": 1024}, "too large for a mesh"),
    ],
)
def test_bad_input_says_what_would_work(name, changes, message):
    with pytest.raises(rs.InputError, match=message):
        rs.domain(name, **changes)


def test_every_gpu_has_a_price():
    assert set(data_table("gpus.csv")["name"]) == set(data_table("gpu_prices.csv")["gpu"])


@pytest.mark.parametrize(
    ("name", "lender"), [("vr200-nvl72", "gb200-nvl72"), ("mi455x-helios", "mi355x")]
)
def test_an_unmeasured_rack_beats_its_lender_and_says_that_nothing_backs_that(name, lender):
    new, old = (rs.rail_only(one, gpus=72) for one in (name, lender))
    plan = rs.Plan(tp=4, dp=18, global_batch=72)
    step, old_step = (rs.train_step(one, "llama3-8b", plan) for one in (new, old))
    assert old_step.time / 3 < step.time < old_step.time
    for result in (step, rs.collective(new, "all_reduce", "1GiB")):
        assert any(note.startswith(f"No measurement backs {name}") for note in result.notes)
    ours, theirs = new.domain.gpu, old.domain.gpu
    assert serving_gpu_of(ours).gpus == serving_gpu_of(theirs).gpus
    assert kernels_of(ours, "megatron").matmul_share == kernels_of(theirs, "megatron").matmul_share


def test_the_help_of_domain_names_every_entry_and_every_field():
    assert [name for name in domain_names() if f'"{name}"' not in rs.domain.__doc__] == []
    assert [field for field in _READERS if f"`{field}`" not in rs.domain.__doc__] == []


def test_the_technologies_are_those_that_the_type_names():
    assert tuple(technologies()) == get_args(TechnologyName)


@pytest.mark.parametrize("changes", [{}, {"size": 16}])
@pytest.mark.parametrize("name", domain_names())
def test_a_hardware_note_names_the_entry_and_the_sizes_that_it_is_about(name, changes):
    domain = rs.domain(name, **changes)
    cluster = rs.rail_only(domain, gpus=2 * domain.size)
    if name in ("dgx-a100", "dgx-a100-40gb", "dgx-h100", "dgx-h200", "dgx-b200"):
        assert cluster.notes == ()
        return
    measured = rs.published("nccl_tests").filter(domain=name)["size"]
    sizes = f"below {format_size(measured.min())}" if len(measured) else "of any size"
    [note] = cluster.notes
    assert note.startswith(f"No measurement backs {name} for collectives {sizes}")
    assert note == domain.library.caveat
    assert note in rs.collective(cluster, "all_gather", "1MiB", algorithm="ring").notes


def test_the_stored_constants_have_the_catalogues_caveats():
    for name, caveat in data_table("nccl_constants.csv").select("domain", "caveat").rows():
        assert (caveat or "") == rs.domain(name).library.caveat
