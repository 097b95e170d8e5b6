import ast
import json
import re
import runpy
from pathlib import Path

import nbformat
import polars as pl
import pytest
import railsim as rs
from nbclient.exceptions import CellExecutionError

FOLDER = Path(__file__).parents[1] / "notebooks"
RENDER = runpy.run_path(str(FOLDER / "render.py"))
MAX_NOTEBOOK = 400_000
each_notebook = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem
)

RACK = rs.domain("gb200-nvl72")
# A few runs inside a B200 server, and the runs across A100 servers, which the notebook quotes.
FEW_NCCL_RUNS = pl.concat(
    [
        rs.published("nccl_tests")
        .filter(domain="dgx-b200", ranks=8)
        .filter(pl.col("op").is_in(["all_gather", "all_reduce"]))
        .gather_every(5),
        rs.published("nccl_tests").filter(domain="dgx-a100", ranks=16),
    ]
)
# What a reader might put in each notebook's cell of inputs. These differ in kind from the committed
# inputs, and most are smaller. test_notebook_inputs.py runs them.
SECOND_INPUTS = {
    "01_tour": {
        "domain": "gb200-nvl72",
        "gpus": 144,
        "model": "llama3-70b",
        "global_batch": 144,
        "mapped_gpus": [576, 2304],
    },
    "02_cost_and_power": {
        "domain_sizes": [4, 72],
        "radix": 128,
        "doublings": range(9, 11),
        "prices": {"copper": ["nic"]},
    },
    "03_all_to_all": {
        "domain": RACK,
        "domains": 4,
        "size": 2**26,
        "ratios": [0.5, 1],
        "hashed_gpus": 144,
        "large_gpus": 2304,
        "starts_ms": [12, 15],
    },
    "04_traffic": {
        "domain": RACK,
        "model": rs.model("llama3-70b"),
        "plan": rs.Plan(tp=4, pp=2, dp=9, global_batch=144),
    },
    "05_training_without_a_spine": {
        "model": rs.model("llama3-70b"),
        "global_batch": 288,
        "base": "gb200-nvl72",
        "domain_sizes": [4, 72],
        "gpus": 288,
    },
    "06_sensitivity": {
        "base": "gb200-nvl72",
        "model": "llama3-8b",
        "gpus": 72,
        "global_batch": 576,
        "sizes": [4, 12, 36, 72],
        "small": 4,
        "large": 36,
    },
    "07_moe": {
        "domain": rs.domain(RACK, size=16),
        "model": rs.model("qwen3-30b-a3b"),
        "plan": rs.Plan(dp=32, ep=32, global_batch=64),
        "deepseek_cases": [("gb300-nvl72", 64, 128, 0.5)],
        "searched_sizes": (16,),
    },
    "21_training_validation": {"domain": "dgx-b300", "example": 0},
    "20_nccl_validation": {
        "domain": rs.domain("dgx-b200"),
        "borrowed_from": rs.domain("dgx-h100"),
        "large": 2**28,
        "measured": FEW_NCCL_RUNS,
    },
    "08_failures": {
        "domain": RACK,
        "gpus": 288,
        "model": rs.model("llama3-70b"),
        "replica": rs.Plan(tp=4, pp=2, global_batch=8, zero=1),
        "days": 7,
        "designs": {"rail-optimized, two planes": (rs.rail_optimized, 1, {"planes": 2})},
    },
    "09_mixed_vendors": {
        "parts": {"dgx-h100": 8, "mi300x": 8},
        "model": "llama3-3b",
        "global_batch": 16,
        "size": 2**26,
        "paper_steps": {"llama3-3b": "9.1%"},
    },
    "10_synthesis": {
        "published": rs.published("teccl_times").filter(
            pl.col("size").is_in([1e3, 1e6]), topology="ndv2x2"
        ),
        "size": 1e6,
        "time_limit": 0.5,
        "example": "dgx2x2",
        "torus_sides": (3,),
    },
    "11_advisor": {
        "model": "qwen3-30b-a3b",
        "gpus": 16,
        "global_batch": 32,
        "domains": ["mi300x"],
        "served_model": "llama3-8b",
        "shared_gpus": 16,
    },
    "19_your_own_workload": {"domain": rs.domain("mi300x"), "servers": 5, "prompts": 2, "ranks": 8},
    "12_real_fabrics": {
        "domain": "dgx-b200",
        "small_gpus": 128,
        "large_gpus": 512,
        "most_flat_gpus_timed": 128,
        "loads": {
            "dense": ("llama3-70b", rs.Plan(tp=8, pp=4, global_batch=8, zero=1)),
            "moe": ("qwen3-30b-a3b", rs.Plan(dp=32, ep=32, global_batch=64, zero=1)),
        },
    },
    "14_tenants": {
        "gpus": 128,
        "large_gpus": 128,
        "nic_gbps": (50, 400),
        "seeds": range(1),
        "cases": [("mi300x", 192, "v2", "packed", 32), ("dgx-b200", 192, "v2", "first_fit", 32)],
    },
    "17_your_own_job": {"domain": RACK, "replicas": 128, "nic_gbps": [10, 100, 800], "buckets": 4},
    "13_infiniband_or_ethernet": {
        "domain": "gb200-nvl72",
        "gpus": 576,
        "scattered_servers": 2,
        "seeds": range(1),
        "more_queue_pairs": (8,),
    },
    "16_running_experts": {
        "cluster": rs.rail_optimized("mi300x", gpus=16),
        "model": rs.model("mixtral-8x7b"),
        "global_batch": 128,
    },
    "15_serving": {
        "model": "qwen3-235b-a22b",
        "gpus": 16,
        "precision": "fp8",
        "lengths": {"input_tokens": 500, "output_tokens": 100},
        "tpots": ("50ms",),
        "widths": (16,),
        "batches": (8, 32),
        "engines": ("vllm",),
        "rack": rs.domain("gb300-nvl72", size=16),
    },
    "18_your_own_fabric": {"like": "hgx-h100-4", "hosts_per_leaf": 4, "op": "all_reduce"},
}


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def kinds(notebook):
    return [kind for output in outputs(notebook) for kind in output.get("data", {})]


def written(path, *sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return path


@each_notebook
def test_a_notebook_runs_top_to_bottom_and_draws(path):
    assert any("vegalite" in kind or "image" in kind for kind in kinds(RENDER["executed"](path)))


def inputs_cell(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"][1]


def names(source, context):
    """Returns the names that a cell assigns (with `ast.Store`) or reads (with `ast.Load`)."""
    nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name))
    return {node.id for node in nodes if isinstance(node.ctx, context)}


def test_every_notebook_has_second_inputs():
    assert sorted(SECOND_INPUTS) == sorted(path.stem for path in FOLDER.glob("*.ipynb"))


@each_notebook
def test_second_inputs_act_as_an_edit_of_the_cell_of_inputs_would(path):
    source = inputs_cell(nbformat.read(path, as_version=4)).source
    changed = set(SECOND_INPUTS[path.stem])
    assert changed and changed <= names(source, ast.Store)
    # A value that the cell computed from a committed input would not follow the override.
    assert not changed & names(source, ast.Load)


def private_names(source):
    """Yields the names that a cell takes from railsim and that are not in `__all__`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("railsim."))
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "railsim":
            is_top = node.module == "railsim"
            imported = (alias.name for alias in node.names)
            yield from (name for name in imported if not (is_top and name in rs.__all__))
        elif isinstance(node, ast.Attribute):
            of_railsim = isinstance(node.value, ast.Name) and node.value.id in ("rs", "railsim")
            if node.attr.startswith("_") or (of_railsim and node.attr not in rs.__all__):
                yield node.attr


@each_notebook
def test_a_notebook_uses_public_names_only_and_draws_its_own_charts(path):
    cells = nbformat.read(path, as_version=4).cells
    source = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    assert list(private_names(source)) == []
    assert "alt.Chart(" in source and "rs.setup_charts()" in source


@pytest.mark.parametrize(
    "source",
    [
        "import railsim.papers",
        "from railsim import papers",
        "from railsim.charts import theme",
        "rs.papers.mixed",
        "step._job",
    ],
)
def test_a_private_name_is_noticed(source):
    assert list(private_names(source))


@each_notebook
def test_a_committed_notebook_is_small_and_reads_on_a_git_host(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert path.stat().st_size <= MAX_NOTEBOOK
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert "error" not in [output.output_type for output in outputs(notebook)]
    assert {"image/svg+xml", "image/png"} & set(kinds(notebook))
    assert all(kind.startswith(("text/", "image/")) for kind in kinds(notebook))
    assert "widgets" not in notebook.metadata
    assert not re.search(r"<script|[\s\"'(]/(home|tmp|work|Users)/", json.dumps(outputs(notebook)))


def test_rendering_twice_gives_the_same_static_file(tmp_path):
    path = written(
        tmp_path / "sample.ipynb",
        "import altair as alt, polars as pl, ipywidgets, sys, time\n"
        "print(time.time(), file=sys.stderr)\n"
        "ipywidgets.IntSlider()",
        "alt.Chart(pl.DataFrame({'x': [1, 2]})).mark_point(clip=True).encode(x='x')",
        "alt.Chart(pl.DataFrame({'x': range(2000)})).mark_point().encode(x='x')",
    )
    RENDER["render"](path)
    first = path.read_text()
    RENDER["render"](path)
    assert path.read_text() == first and len(first) < 30_000
    assert kinds(nbformat.read(path, as_version=4)) == ["image/svg+xml", "image/png"]


def test_a_notebook_that_fails_is_left_as_it_was(tmp_path):
    path = written(tmp_path / "broken.ipynb", "1 / 0")
    before = path.read_text()
    with pytest.raises(CellExecutionError):
        RENDER["render"](path)
    assert path.read_text() == before
