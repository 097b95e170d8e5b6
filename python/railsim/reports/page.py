"""One HTML file from headings, text, tables and charts. It asks the network for nothing."""

import base64
import hashlib
import json
import re
import sys
from collections.abc import Iterable
from functools import cache
from html import escape
from pathlib import Path

import altair as alt
import polars as pl

from railsim._base.files import FilePath, write_atomically
from railsim._base.text import printable, safe_in_script
from railsim.charts.converter import NoAddressSpaceError, converted
from railsim.reports.blocks import Block, Table

_STYLE = """
body { font: 15px/1.5 Helvetica, Arial, sans-serif; color: #222; background: white;
       max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem } .part { margin-top: 4rem }
p, ul, .facts, .verdict { max-width: 48rem } p { white-space: pre-line } li { margin: .3em 0 }
.verdict { font-size: 1.15em; border-left: 4px solid #0072B2; padding-left: 1rem }
.verdict p:first-child { font-weight: bold }
.chart, .table { display: block; overflow-x: auto; margin: 1.25rem 0 }
table { border-collapse: collapse; font-size: 13px }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #ddd; text-align: left;
         vertical-align: top }
thead th { border-bottom: 2px solid #888 } .facts th { white-space: nowrap }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
@page { margin: 16mm }
@media print {
  body { font-size: 10pt; margin: 0; padding: 0 } table { font-size: 8.5pt }
  h1 { font-size: 17pt } h2 { font-size: 12pt; margin-top: 1.2rem } h1, h2, p { break-after: avoid }
  .part { break-before: page; margin-top: 0 } .chart, .facts, tr, li { break-inside: avoid }
  .chart, .table { overflow: visible; margin: .75rem 0 }
  .chart svg { max-width: 100%; height: auto }
  th, td { padding: .15rem .5rem } .download { display: none }
}
"""
_DRAW = """
for (const box of document.querySelectorAll(".chart")) {
  const spec = JSON.parse(box.firstElementChild.textContent);
  vegaEmbed(box, spec, { renderer: "svg", actions: false }).catch(console.error);
}
"""


def write_page(path: FilePath, title: str, blocks: Iterable[Block]) -> Path:
    return write_atomically(path, page_html(title, blocks))


def page_html(title: str, blocks: Iterable[Block]) -> str:
    """Where the charts' scripts cannot be had, the page and standard error both say so."""
    blocks, title = list(blocks), printable(title)
    others = [block for block in blocks if not isinstance(block, alt.TopLevelMixin)]
    try:
        scripts = [_vega(), _DRAW] if len(others) < len(blocks) else []
    except NoAddressSpaceError as error:
        print(note := f"This report has no charts: {error}", file=sys.stderr)
        blocks, scripts = [note, *others], []
    # The browser itself then refuses any request, and any script but these.
    allowed = " ".join(f"'sha256-{_digest(script)}'" for script in scripts)
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    policy += f"script-src 'unsafe-eval' {allowed}"
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<link rel="icon" href="data:,"><title>{escape(title)}</title>',
            f"<style>{_STYLE}</style></head><body><h1>{escape(title)}</h1>",
            *(printable(_block_html(block)) for block in blocks),
            *(f"<script>{script}</script>" for script in scripts),
            "</body></html>\n",
        ]
    )


def _block_html(block: Block) -> str:
    if isinstance(block, str):
        return f"<p>{escape(block)}</p>"
    if isinstance(block, pl.DataFrame):
        return Table(block).html()
    if not isinstance(block, alt.TopLevelMixin):
        return block.html()
    with alt.data_transformers.enable("default", max_rows=None):
        spec = safe_in_script(json.dumps(block.to_dict()))
    return f'<div class="chart"><script type="application/json">{spec}</script></div>'


@cache
def _vega() -> str:
    """Vega, Vega-Lite and Vega-Embed, with nothing in them that would end their element."""
    version = alt.SCHEMA_VERSION.rpartition(".")[0]
    bundle = converted("javascript_bundle", vl_version=version)
    return re.sub(r"<(?=/script|!--)", r"\\x3c", bundle, flags=re.IGNORECASE)


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
