"""Sphinx's settings for the manual. `make docs` builds it.

The site's source is the whole checkout, so that a link from a page to a notebook or to a data file
works both on the site and on a git host. `contents.yml` lists the pages in order.
"""

import inspect
from typing import Any

import railsim
import typer.main
from docutils import nodes
from railsim.cli import app
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective
from typer.testing import CliRunner

project = "railsim"
author = copyright = "The railsim developers"
release = railsim.__version__

extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_external_toc",
]
include_patterns = ["*.md", "data/*.md", "docs/**", "notebooks/*.md", "notebooks/*.ipynb"]
exclude_patterns = [".*", "site", "target", "python", "rust", "tests"]
external_toc_path = "docs/contents.yml"
use_multitoc_numbering = False

html_theme = "furo"
html_title = f"railsim {release}"
html_copy_source = False

myst_heading_anchors = 3
# The notebooks are stored with their outputs, and the tests run them.
nb_execution_mode = "off"
nb_render_markdown_format = "gfm"

default_role = "literal"
# Readers copy quoted names out of the docstrings, so the quotes must stay straight.
smartquotes = False
autosummary_generate = False
autodoc_default_options = {"members": True}
autodoc_preserve_defaults = True
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
napoleon_use_ivar = True
python_display_short_literal_types = True
python_use_unqualified_type_names = True


class PublicNames(SphinxDirective):
    """Documents the names in its body: first a table of them, and then each one's docstring."""

    has_content = True

    def run(self) -> list[nodes.Node]:
        names = " ".join(self.content).split()
        lines = [".. currentmodule:: railsim", "", ".. autosummary::", "   :signatures: none", ""]
        lines += [f"   {name}" for name in names]
        for name in names:
            kind = "class" if inspect.isclass(getattr(railsim, name)) else "function"
            lines += ["", f".. auto{kind}:: {name}"]
        return self.parse_text_to_nodes("\n".join(["```{eval-rst}", *lines, "```"]))


class CommandHelp(SphinxDirective):
    """Shows what `--help` prints for each command."""

    def run(self) -> list[nodes.Node]:
        lines = []
        for name in typer.main.get_command(app).commands:
            help_text = CliRunner().invoke(app, [name, "--help"], prog_name="railsim").output
            lines += [f"## railsim {name}", "```text", help_text, "```"]
        return self.parse_text_to_nodes("\n".join(lines), allow_section_headings=True)


def _skip_all_but_public_methods(
    sphinx: Sphinx, what: str, name: str, member: Any, skip: bool, options: Any
) -> bool:
    """A class's docstring lists its fields and properties, so only methods need an entry."""
    owner = getattr(railsim, sphinx.env.current_document.autodoc_class, None)
    is_method = inspect.isroutine(member) and not inspect.ismethoddescriptor(member)
    return skip or name not in dir(owner) or not is_method


def setup(sphinx: Sphinx) -> None:
    sphinx.add_directive("public-names", PublicNames)
    sphinx.add_directive("command-help", CommandHelp)
    sphinx.connect("autodoc-skip-member", _skip_all_but_public_methods)
