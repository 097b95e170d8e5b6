"""Runs notebooks, and stores them in a small, repeatable form that a git host can display.

python notebooks/render.py [NOTEBOOK ...]
"""

import base64
import re
import struct
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import nbformat
import numpy as np
import vl_convert
from nbclient import NotebookClient
from nbformat import NotebookNode

FOLDER = Path(__file__).parent
MAX_SVG = 60_000
_PNG_SCALE = 1.5
_CHARTS_AS_SPECS = """
from altair import renderers as _renderers
_renderers.register("spec", lambda spec, **_: {"application/vnd.vegalite+json": spec})
_renderers.enable("spec");
"""
_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def executed(path: Path) -> NotebookNode:
    """Runs a notebook in an empty folder, and returns it with its charts as Vega-Lite specs."""
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(_CHARTS_AS_SPECS))
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(notebook, kernel_name="python3", timeout=300, record_timing=False)
        client.execute(cwd=folder)
    del notebook.cells[0]
    return notebook


def static(notebook: NotebookNode) -> NotebookNode:
    """Turns the charts into pictures, and removes what differs from one run to the next."""
    notebook.metadata = nbformat.from_dict(_METADATA)
    notebook.nbformat_minor = 5
    for place, cell in enumerate(notebook.cells):
        cell.id, cell.metadata = f"cell-{place}", {}
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for count, cell in enumerate(code, start=1):
        cell.execution_count = count
        cell.outputs = _joined([output for output in cell.outputs if _is_lasting(output)])
        for output in cell.outputs:
            if "data" in output:
                output.data, output.metadata = _static_data(output.data)
            if "execution_count" in output:
                output.execution_count = count
    return notebook


def _is_lasting(output: NotebookNode) -> bool:
    """Rejects widgets, which need a kernel, and progress bars and warnings, which vary by run."""
    is_widget = any("widget" in kind for kind in output.get("data", {}))
    return not is_widget and output.get("name") != "stderr"


def _joined(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """Joins consecutive pieces of printed text, since timing decides where they are split."""
    joined: list[NotebookNode] = []
    for output in outputs:
        if joined and output.output_type == joined[-1].output_type == "stream":
            joined[-1].text += output.text
        else:
            joined.append(output)
    return joined


def _static_data(data: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns an output's data and metadata. A chart becomes an SVG, or a PNG if that is large."""
    spec = next((data[kind] for kind in data if "vegalite" in kind), None)
    if spec is None:
        rich = {kind: data[kind] for kind in data if kind != "text/plain"}
        return rich or data, {}
    svg = vl_convert.vegalite_to_svg(spec)
    if len(svg) <= MAX_SVG:
        return {"image/svg+xml": _renumbered(svg)}, {}
    png = _with_palette(vl_convert.svg_to_png(svg, scale=_PNG_SCALE))
    width_in_pixels = int.from_bytes(png[16:20])
    width = round(width_in_pixels / _PNG_SCALE)
    return {"image/png": base64.b64encode(png).decode()}, {"image/png": {"width": width}}


def _renumbered(svg: str) -> str:
    """Numbers clip paths and gradients from zero. Vega's numbers depend on its earlier charts."""
    seen: dict[str, str] = {}
    return re.sub(
        r'(?:(?<=id=")|(?<=#))(?P<kind>clip|gradient_)\d+',
        lambda match: seen.setdefault(match.group(), f"{match['kind']}{len(seen)}"),
        svg,
    )


def _with_palette(png: bytes) -> bytes:
    """Returns the picture in its 256 commonest shades, which takes a tenth of the bytes."""
    chunks = {}
    place = 8  # The chunks follow the file's signature.
    while place < len(png):
        length, kind = struct.unpack_from(">I4s", png, place)
        chunks[kind] = chunks.get(kind, b"") + png[place + 8 : place + 8 + length]
        place += 12 + length
    width, height, depth, layout = struct.unpack_from(">IIBB", chunks[b"IHDR"])
    rows = np.frombuffer(zlib.decompress(chunks[b"IDAT"]), np.uint8).reshape(height, -1)
    # vl-convert writes RGBA, each pixel as its difference from the one to its left.
    if (depth, layout) != (8, 6) or (rows[:, 0] != 1).any():
        return png
    pixels = rows[:, 1:].reshape(height, width, 4).cumsum(axis=1, dtype=np.uint8)
    colours, colour_of_pixel, counts = np.unique(
        pixels.view(np.uint32), return_inverse=True, return_counts=True
    )
    shades = colours.view(np.uint8).reshape(-1, 4)[:, :3].astype(np.int32)
    commonest = shades[np.argsort(-counts, kind="stable")]
    distinct = np.sort(np.unique(commonest // 8, axis=0, return_index=True)[1])
    palette = commonest[distinct[:256]]
    nearest = np.abs(shades[:, None] - palette).sum(axis=2).argmin(axis=1).astype(np.uint8)
    indexed = np.pad(nearest[colour_of_pixel].reshape(height, width), ((0, 0), (1, 0)))
    bodies = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0),
        b"PLTE" + palette.astype(np.uint8).tobytes(),
        b"IDAT" + zlib.compress(indexed.tobytes(), 9),
        b"IEND",
    ]
    framed = ((len(body) - 4).to_bytes(4) + body + zlib.crc32(body).to_bytes(4) for body in bodies)
    return png[:8] + b"".join(framed)


def render(path: Path) -> None:
    nbformat.write(nbformat.from_dict(static(executed(path))), path)


def save_readme_picture() -> None:
    """Saves the first chart of the tour as the picture that the README shows."""
    cells = nbformat.read(FOLDER / "01_tour.ipynb", as_version=4).cells
    shown = (output.get("data", {}) for cell in cells for output in cell.get("outputs", []))
    svg = next(data["image/svg+xml"] for data in shown if "image/svg+xml" in data)
    (FOLDER.parent / "docs" / "tour.svg").write_text(svg)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(FOLDER.glob("*.ipynb")):
        render(Path(name))
        print(f"{name}: {Path(name).stat().st_size / 1000:.0f} kB")
    save_readme_picture()
