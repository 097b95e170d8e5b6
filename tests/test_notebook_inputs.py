"""Runs each notebook on its second inputs."""

import pickle
import re

import nbformat
from test_notebooks import RENDER, SECOND_INPUTS, each_notebook, inputs_cell, kinds, outputs


def with_inputs(notebook, inputs):
    """Adds a cell that overrides some names, right after the cell of inputs."""
    source = f"globals().update(__import__('pickle').loads({pickle.dumps(inputs)!r}))"
    place = notebook.cells.index(inputs_cell(notebook)) + 1
    notebook.cells.insert(place, nbformat.v4.new_code_cell(source))
    return notebook


def sentences(notebook):
    """Returns the prose that the cells computed. The notebook's answer comes first."""
    shown = (output.get("data", {}) for output in outputs(notebook))
    return [data["text/markdown"] for data in shown if "text/markdown" in data]


@each_notebook
def test_a_notebook_draws_and_gives_another_answer_on_its_second_inputs(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    committed = sentences(notebook)
    nbformat.write(with_inputs(notebook, SECOND_INPUTS[path.stem]), tmp_path / path.name)
    second = RENDER["executed"](tmp_path / path.name)
    assert any("vegalite" in kind or "image" in kind for kind in kinds(second))
    assert sentences(second)[0] != committed[0]
    assert not re.search(r"\b(nan|inf|None)\b", " ".join(sentences(second)))
