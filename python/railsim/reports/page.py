"""Writes headings, text, tables and charts as one HTML file that needs no network."""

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
from railsim.charts.converter import NoAddressSpaceError, call_vl_convert
from railsim.reports.blocks import ReportBlock, ReportTable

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
td small { display: block; color: #666; max-width: 44rem; white-space: pre-line }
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
_DRAW_CHARTS = """
for (const box of document.querySelectorAll(".chart")) {
  const spec = JSON.parse(box.firstElementChild.textContent);
  vegaEmbed(box, spec, { renderer: "svg", actions: false }).catch(console.error);
}
"""


def write_page(path: FilePath, title: str, blocks: Iterable[ReportBlock]) -> Path:
    return write_atomically(path, page_html(title, blocks))


def page_html(title: str, blocks: Iterable[ReportBlock]) -> str:
    """Returns the HTML of a page.

    If the scripts that draw charts cannot be loaded, the charts are left out, and both the page
    and standard error say so.
    """
    blocks = list(blocks)
    title = printable(title)
    non_charts = [block for block in blocks if not isinstance(block, alt.TopLevelMixin)]
    try:
        scripts = [_vega_scripts(), _DRAW_CHARTS] if len(non_charts) < len(blocks) else []
    except NoAddressSpaceError as error:
        note = f"This report has no charts: {error}"
        print(note, file=sys.stderr)
        blocks = [note, *non_charts]
        scripts = []
    # With this policy, the browser refuses every request and runs no script except these.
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


def _block_html(block: ReportBlock) -> str:
    if isinstance(block, str):
        return f"<p>{escape(block)}</p>"
    if isinstance(block, pl.DataFrame):
        return ReportTable(block).html()
    if not isinstance(block, alt.TopLevelMixin):
        return block.html()
    with alt.data_transformers.enable("default", max_rows=None):
        spec = safe_in_script(json.dumps(block.to_dict()))
    return f'<div class="chart"><script type="application/json">{spec}</script></div>'


@cache
def _vega_scripts() -> str:
    """Bundles Vega, Vega-Lite and Vega-Embed, escaping anything that would end a script element."""
    version = alt.SCHEMA_VERSION.rpartition(".")[0]
    bundle = call_vl_convert("javascript_bundle", vl_version=version)
    return re.sub(r"<(?=/script|!--)", r"\\x3c", bundle, flags=re.IGNORECASE)


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
