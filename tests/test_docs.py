import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """The page with all but its Python blocks blanked, so that an error names the page's line."""
    kept, inside = [], False
    for line in page.read_text().splitlines():
        fence = line.startswith("```")
        kept.append(line if inside and not fence else "")
        if fence:
            inside = line.strip() == "```python"
    return "\n".join(kept)


def run_examples(page, folder):
    script = folder / f"{page.stem}_examples.py"
    script.write_text(examples(page))
    (folder / "empty").mkdir()
    return subprocess.run(
        [sys.executable, script], cwd=folder / "empty", capture_output=True, text=True, timeout=300
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page).strip()], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run_top_to_bottom(page, tmp_path):
    run = run_examples(page, tmp_path)
    assert run.returncode == 0, run.stderr


def test_a_broken_example_is_reported_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Prose\n```python\nx = 0\n```\n```sh\nls -l\n```\n```python\n1 / x\n```\n")
    error = run_examples(page, tmp_path).stderr
    assert "line 9" in error and "ZeroDivisionError" in error


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_shortcut_names_laws_that_exist():
    table = (ROOT / "docs" / "model.md").read_text().split("## Shortcuts")[1].split("\n## ")[0]
    rows = [line for line in table.splitlines() if line.startswith("| ")][1:]
    laws = [re.findall(r"`(\w+)`", row.split("|")[-2]) for row in rows]
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert rows and all(laws)
    assert [law for row in laws for law in row if f"def test_{law}(" not in tests] == []
