import altair as alt
import polars as pl
import vl_convert
from railsim.charts import theme

TABLE = pl.DataFrame(
    {
        "network": ["fat-tree", "fat-tree", "mine", "mine", "rail-only", "rail-only"],
        "size": [2**10, 2**30] * 3,
        "time": [1e-5, 2e-2, 2e-5, 3e-2, 3e-5, 4e-2],
    }
)
SIZE = theme.Axis("size", "Size", "bytes", log=True)
TIME = theme.Axis("time", "Time", "seconds", log=True)


def test_a_finished_chart_has_the_theme_and_leaves_altair_as_it_was():
    before = alt.Chart(TABLE).mark_point().to_dict()
    spec = theme.lines(TABLE, SIZE, TIME, title="Finding").to_dict()
    assert list(spec["config"]["range"]["category"]) == list(theme.PALETTE)
    assert alt.Chart(TABLE).mark_point().to_dict() == before


def test_a_network_keeps_its_colour_and_shares_it_with_nothing():
    scale = theme.color_scale(TABLE["network"])
    shades = dict(zip(scale["domain"], scale["range"], strict=True))
    assert shades["rail-only"] == theme.BLUE and shades["fat-tree"] == theme.GREEN
    assert len(set(shades.values())) == 3


def test_ticks_carry_their_units():
    svg = vl_convert.vegalite_to_svg(theme.lines(TABLE, SIZE, TIME, color="network").to_dict())
    assert "KiB<" in svg and "µs<" in svg and "ms<" in svg


def test_charts_combine_and_large_tables_fit():
    many = pl.DataFrame({"size": range(1, 6001), "time": 1.0})
    parts = [theme.lines(many, SIZE, TIME), theme.bars(TABLE, "network", TIME)]
    spec = theme.finish(alt.hconcat(*parts), "Both").to_dict()
    assert all(part["encoding"]["tooltip"] for part in spec["hconcat"])
