import ast
import json
import re
import runpy
from pathlib import Path

import nbformat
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
        "doublings": range(9, 12),
        "prices": {"copper": ["nic"]},
    },
    "03_all_to_all": {"domain": RACK, "domains": 4, "size": 2**26, "ratios": [0.5, 1]},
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
    },
    "21_training_validation": {"domain": "dgx-b300", "example": 0},
    "20_nccl_validation": {
        "domain": rs.domain("dgx-b200"),
        "borrowed_from": rs.domain("dgx-h100"),
        "large": 2**28,
    },
    "08_failures": {
        "domain": RACK,
        "gpus": 288,
        "model": rs.model("llama3-70b"),
        "replica": rs.Plan(tp=4, pp=2, global_batch=8, zero=1),
        "days": 7,
    },
    "09_mixed_vendors": {
        "parts": {"dgx-h100": 8, "mi300x": 8},
        "model": "llama3-3b",
        "global_batch": 16,
        "size": 2**26,
    },
    "10_synthesis": {"size": 1e6, "time_limit": 1, "example": "dgx2x2"},
    "11_advisor": {
        "model": "qwen3-30b-a3b",
        "gpus": 144,
        "global_batch": 288,
        "domains": ["gb200-nvl72"],
        "served_model": "llama3-8b",
        "shared_gpus": 72,
    },
    "19_your_own_workload": {"domain": rs.domain("mi300x"), "servers": 5, "prompts": 2, "ranks": 8},
    "12_real_fabrics": {"domain": "dgx-b200", "gpus": 8192},
    "14_tenants": {
        "gpus": 192,
        "seeds": range(1),
        "cases": [("mi300x", "v2", "packed", 32), ("dgx-b200", "v2", "first_fit", 32)],
    },
    "17_your_own_job": {"domain": RACK, "replicas": 128, "nic_gbps": [10, 100, 800], "buckets": 4},
    "13_infiniband_or_ethernet": {
        "domain": "gb200-nvl72",
        "gpus": 576,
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
    """The names that a cell assigns, if `context` is `ast.Store`, or reads, if it is `ast.Load`."""
    nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name))
    return {node.id for node in nodes if isinstance(node.ctx, context)}


def test_every_notebook_has_second_inputs():
    assert sorted(SECOND_INPUTS) == sorted(path.stem for path in FOLDER.glob("*.ipynb"))


@each_notebook
def test_second_inputs_act_as_an_edit_of_the_cell_of_inputs_would(path):
    source = inputs_cell(nbformat.read(path, as_version=4)).source
    changed = set(SECOND_INPUTS[path.stem])
    assert changed and changed <= names(source, ast.Store)
    # Whatever the cell itself computed from a first input would outlive the override.
    assert not changed & names(source, ast.Load)


def private_names(source):
    """What a cell takes from railsim's modules, or from `rs`, that is not in `__all__`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (one.name for one in node.names if one.name.startswith("railsim."))
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "railsim":
            is_top = node.module == "railsim"
            yield from (one.name for one in node.names if not (is_top and one.name in rs.__all__))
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
