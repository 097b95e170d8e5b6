"""Bits, bytes and bare numbers, alike in an edge list and in a table for `from_links`."""

import polars as pl
import pytest
import railsim as rs


@pytest.fixture(params=["edge list", "from_links"])
def read(request, tmp_path):
    """Gives the bandwidth and latency of a link to the switch, and the cluster's notes."""

    def read(figures):
        gpus = [f"gpu{gpu}" for gpu in range(16)]
        ends = pl.DataFrame({"src": gpus + ["leaf"] * 16, "dst": ["leaf"] * 16 + gpus})
        table = ends.with_columns(pl.lit(cell).alias(header) for header, cell in figures.items())
        table.write_csv(path := tmp_path / "links.csv")
        cluster = rs.from_links(table) if request.param == "from_links" else rs.read_cluster(path)
        link = cluster.links.filter(dst="leaf").row(0, named=True)
        return link["bandwidth"], link["latency"], " ".join(cluster.notes)

    return read


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        *((f"bandwidth_{unit}", 400) for unit in ("gbps", "Gbps", "Gb_s", "gbit_per_sec")),
        *((header, 400) for header in ("BANDWIDTH_GBPS", "BW (GBIT/S)", "BANDWIDTH_GBIT_S")),
        *((header, 50) for header in ("bandwidth_GBps", "BANDWIDTH (GB/s)", "bw_GB_s")),
        *(("bandwidth", cell) for cell in ("400GBPS", "400 gbps", "50GBps", "50 GBYTE/S")),
    ],
)
def test_a_unit_that_is_clear_is_read_in_any_case(read, header, cell):
    assert read({header: cell, "LATENCY_USEC": 2}) == (50e9, 2e-6, "")


@pytest.mark.parametrize(
    ("header", "cell"),
    [("BANDWIDTH (GB/S)", 50), ("bw_gb_s", 50), ("BW_GB_S", 50), ("bandwidth", "50 Gb/S")],
)
def test_a_unit_that_has_lost_its_case_is_refused(read, header, cell):
    with pytest.raises(rs.InputError, match="Write Gb/s for bits or GB/s for bytes"):
        read({header: cell})


def test_a_small_b_is_bits_with_a_note_where_all_is_small(read):
    bandwidth, _, notes = read({"bandwidth": "400gb/s"})
    assert bandwidth == 50e9 and "read as bits" in notes


@pytest.mark.parametrize(
    ("figures", "message"),
    [
        ({"bandwidth": "400Gb/s", "latency": 1}, "latency=1 has no unit.*'1us'"),
        ({"bandwidth_gbps": 400, "latency": "0.5"}, "latency=0.5 has no unit"),
        ({"bandwidth": 400, "latency": "1us"}, "bandwidth=400 has no unit.*'400Gb/s'"),
    ],
)
def test_a_forgotten_unit_is_refused(read, figures, message):
    with pytest.raises(rs.InputError, match=message):
        read(figures)


def test_plain_numbers_are_bytes_and_seconds_with_a_note_where_they_are_unlikely(read):
    assert read({"bandwidth": "400Gb/s", "latency": 1e-6}) == (50e9, 1e-6, "")
    assert read({"bandwidth": "400Gb/s", "latency": "1s"}) == (50e9, 1, "")
    assert "latency=0.0005 is in seconds" in read({"bandwidth": "400Gb/s", "latency": 0.0005})[2]
    bandwidth, latency, notes = read({"bandwidth": 400_000, "latency": 1})
    assert (bandwidth, latency) == (400_000, 1)
    assert "bandwidth=400000 is in bytes" in notes and "latency=1 is in seconds" in notes


def test_a_clusters_own_links_read_back_beside_a_row_of_totals(tmp_path):
    links = rs.rail_only("dgx-h100", gpus=16).links.select("src", "dst", "bandwidth", "latency")
    (path := tmp_path / "links.csv").write_text(links.write_csv() + "Total,,1.6e13,\n")
    cluster = rs.read_cluster(path)
    assert cluster.links["bandwidth"].sum() == links["bandwidth"].sum()
    assert "rows of totals" in cluster.notes[0] and "bytes a second" in cluster.notes[1]
