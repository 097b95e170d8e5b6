from dataclasses import asdict

import polars as pl
import pytest
import railsim as rs
from railsim.calibration import published_collectives as validation
from railsim.calibration.collectives import DOMAIN_CONSTANTS
from railsim.hardware.library import library_of

RUNS = validation.published_runs()


@pytest.fixture(scope="module")
def errors():
    table = validation.errors_by_span(validation.predictions(RUNS))
    return {row["span"]: row for row in table.to_dicts()}


@pytest.mark.parametrize(
    ("span", "most"),
    [
        ("one domain", 0.08),
        ("two domains", 0.10),
        ("more domains", 0.20),
        ("across, under 64 MiB", 0.18),
    ],
)
def test_the_median_error_is_within_its_target_and_below_the_baseline(errors, span, most):
    assert errors[span]["median"] <= min(most, errors[span]["baseline_median"])


def test_nine_rows_in_ten_inside_a_domain_are_within_a_quarter(errors):
    assert errors["one domain"]["p90"] <= 0.25


def test_the_committed_constants_are_what_the_fit_gives():
    fitted = validation.fit_catalogue([one for one in RUNS if one.family == "dgx-a100"])
    committed = asdict(library_of("dgx-a100"))
    for name in DOMAIN_CONSTANTS:
        assert getattr(fitted["dgx-a100"], name) == pytest.approx(committed[name], rel=0.02), name


def test_an_operation_that_the_fit_never_saw_is_predicted():
    inside = [one for one in RUNS if one.family == "dgx-h100" and one.domains == 1]
    rows = validation.left_out_predictions(inside, lambda one: one.run.op == "reduce_scatter")
    assert rows["op"].unique().to_list() == ["reduce_scatter"]
    assert validation.errors_by_span(rows)["median"].item() <= 0.10


def test_the_bundled_times_are_the_reference_ones(shared):
    spans = ("one_domain", "across_domains", "more")
    files = [shared / "data" / f"nccl_{span}.csv" for span in spans]
    reference = pl.concat(
        pl.read_csv(file, columns=["time_us"], infer_schema=False) for file in files
    )
    ours = sorted(time * 1e6 for one in RUNS for time in one.run.times)
    assert ours == pytest.approx(sorted(reference["time_us"].cast(float)))


def test_only_measured_entries_go_without_a_caveat():
    assert rs.domain("dgx-h200").library == rs.domain("dgx-h100").library
    assert rs.domain("dgx-h100").library.caveat == ""
    for name in ("dgx-gh200", "h800", "gaudi3", "ascend-910b", "h20", "a800", "h100-pcie-bridged"):
        assert f"No measurement backs {name}" in rs.domain(name).library.caveat


def test_an_entry_that_no_measurement_backs_says_so_where_it_is_used():
    cluster, plan = rs.rail_only("h800", gpus=8), rs.Plan(tp=8, pp=1, dp=1, global_batch=8)
    model = rs.Model(layers=4, hidden=1024, heads=16, seq_len=512, vocab=1024)
    results = [rs.collective(cluster, "all_reduce", 1e6), rs.train_step(cluster, model, plan)]
    for shown in (cluster.domain, cluster, *results):
        assert "No measurement backs h800" in repr(shown)
    assert "No measurement" not in repr(cluster.ideal())


def test_a_ring_over_the_network_pays_at_every_step():
    def latency(per_domain):
        ranks = [8 * domain + rail for domain in range(4) for rail in range(per_domain)]
        return rs.collective(cluster, "all_gather", 1, ranks=ranks, algorithm="ring").time

    cluster = rs.rail_only("dgx-h100", gpus=32)
    alone = [
        rs.collective(cluster, "all_gather", 1, ranks=range(n), algorithm="ring") for n in (4, 8)
    ]
    assert (latency(8) - latency(4)) / 16 > 3 * (alone[1].time - alone[0].time) / 4
