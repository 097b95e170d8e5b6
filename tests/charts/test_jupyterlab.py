import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
import pytest
from browser import visit_url
from nbclient import NotebookClient

# JupyterLab draws on a canvas, so a chart's marks are the pixels in the palette's first colour.
SURVEY = """(async () => {
  const blue = canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return new Uint32Array(data.buffer).filter(pixel => pixel == 0xffb27200).length;
  };
  const marks = () => [...document.querySelectorAll(".jp-OutputArea canvas")].map(blue);
  for (let tries = 0; tries < 600 && marks().filter(Boolean).length < 2; tries++)
    await new Promise(done => setTimeout(done, 100));
  return { marks: marks(), text: document.body.innerText };
})()"""
# Runs every cell, chooses 128 GPUs in a menu, presses the button, and waits for its answer.
USE_THE_WIDGETS = """(async () => {
  const until = async find => {
    for (let tries = 0; tries < 800 && !find(); tries++)
      await new Promise(done => setTimeout(done, 100));
    return find();
  };
  const panel = await until(() => window.jupyterapp?.shell.currentWidget);
  await panel.sessionContext.ready;
  await until(() => panel.sessionContext.kernelDisplayStatus == "idle");
  await window.jupyterapp.commands.execute("notebook:run-all-cells");
  await panel.content.scrollToItem(panel.content.widgets.length - 1);
  const form = await until(() => document.querySelector(".widget-interact:has(button)"));
  const menus = [...form.querySelectorAll(".widget-dropdown")];
  const gpus = menus.find(menu => menu.innerText.startsWith("GPUs")).querySelector("select");
  gpus.value = "128";
  gpus.dispatchEvent(new Event("change", { bubbles: true }));
  form.querySelector("button").click();
  await until(() => form.querySelector("canvas"));
  const failed = panel.model.toJSON().cells.flatMap(cell => cell.outputs ?? []).filter(
    output => output.output_type == "error");
  return { marks: [form.querySelectorAll("canvas").length, failed.length], text: form.innerText };
})()"""
CELLS = [
    "import altair as alt, polars as pl, railsim as rs; rs.setup_charts()",
    "alt.Chart(pl.DataFrame({'x': ['a', 'b'], 'y': [1, 2]})).mark_bar().encode(x='y', y='x')",
    "rs.cost(rs.rail_only('dgx-h100', gpus=64)).chart()",
]


@contextmanager
def jupyterlab(folder):
    """A server on a free local port, with no news, updates or extensions to ask the web for."""
    homes = [f"JUPYTER{one}_DIR" for one in ("_RUNTIME", "_CONFIG", "_DATA", "LAB_WORKSPACES")]
    environment = os.environ | dict.fromkeys(homes, str(folder / "home"))
    # Stored outputs are drawn as live ones are only once their notebook is trusted.
    trust = [sys.executable, "-m", "jupyter", "trust", *folder.glob("*.ipynb")]
    subprocess.run(trust, env=environment, check=True)
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        *(
            "--LabApp.expose_app_in_browser=True",
            "--LabApp.news_url=None",
            "--LabApp.extension_manager=readonly",
        ),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=folder, env=environment) as server:
        try:
            while not (pages := list(folder.glob("home/jpserver-*-open.html"))):
                assert server.poll() is None, "JupyterLab has exited"
                time.sleep(0.1)
            # It has written its address by the time that it writes this page.
            yield json.loads((pages[0].parent / f"jpserver-{server.pid}.json").read_text())
        finally:
            # Asked to stop, it sometimes waits forever for one of its own threads.
            server.kill()


def test_charts_draw_in_jupyterlab_with_no_internet(tmp_path):
    pytest.importorskip("jupyterlab")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(one) for one in CELLS])
    NotebookClient(notebook, kernel_name="python3").execute()
    nbformat.write(notebook, tmp_path / "charts.ipynb")
    with jupyterlab(tmp_path) as server:
        seen = visit_url(f"{server['url']}lab/tree/charts.ipynb?token={server['token']}", SURVEY)
    assert len(seen.marks) == 2 and all(seen.marks), seen.text
    assert [url for url in seen.requests if not url.startswith(server["url"])] == []


def test_the_advisors_notebook_runs_with_its_widgets_in_jupyterlab(tmp_path):
    pytest.importorskip("jupyterlab")
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks/11_advisor.ipynb", as_version=4)
    notebook.cells[2].source = (
        "model = served_model = 'llama3-8b'; domains = ['dgx-h100']\n"
        "gpus = global_batch = shared_gpus = 16"
    )
    nbformat.write(notebook, tmp_path / "advisor.ipynb")
    with jupyterlab(tmp_path) as server:
        page = f"{server['url']}lab/tree/advisor.ipynb?token={server['token']}"
        seen = visit_url(page, USE_THE_WIDGETS)
    charts, failed_cells = seen.marks
    assert (charts, failed_cells) == (1, 0), seen.text
    assert "with 128 GPUs, trains the most tokens for a dollar" in seen.text
