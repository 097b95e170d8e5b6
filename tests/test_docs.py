import re
import subprocess
import sys
from pathlib import Path

import pytest
import railsim as rs

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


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


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page).strip()], ids=name_of)
def test_the_examples_of_a_page_run_and_print_what_the_page_shows(page, tmp_path):
    run = run_examples(page, tmp_path)
    assert run.returncode == 0, run.stderr
    shown = re.findall(r"^```text\n(.*?)^```", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    assert [output for output in shown if output not in run.stdout] == []


def test_a_broken_example_is_reported_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Prose\n```python\nx = 0\n```\n```sh\nls -l\n```\n```python\n1 / x\n```\n")
    error = run_examples(page, tmp_path).stderr
    assert "line 9" in error and "ZeroDivisionError" in error


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_of_a_page_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def build_site(source, site):
    """Runs Sphinx as `make docs` does."""
    options = ["--quiet", "--fail-on-warning", "--conf-dir", ROOT / "docs"]
    command = [sys.executable, "-m", "sphinx", *options, source, site]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_site_has_no_broken_link_and_has_every_notebook_name_and_command(tmp_path):
    site = tmp_path / "site"
    build = build_site(ROOT, site)
    assert build.returncode == 0, build.stderr
    notebooks = [path.stem for path in (ROOT / "notebooks").glob("*.ipynb")]
    assert [name for name in notebooks if not (site / f"notebooks/{name}.html").exists()] == []
    api = (site / "docs/reference/api.html").read_text()
    assert [name for name in rs.__all__ if f'id="railsim.{name}"' not in api] == []
    assert 'id="railsim.Cluster.fail"' in api and "Cluster.partitions_of" not in api
    assert "--oversubscription" in (site / "docs/reference/commands.html").read_text()


def test_a_link_to_a_missing_page_or_heading_fails_the_build(tmp_path):
    source = tmp_path / "source"
    (source / "docs").mkdir(parents=True)
    (source / "docs/contents.yml").write_text("root: README\nentries:\n  - file: docs/page\n")
    (source / "docs/page.md").write_text("# Page\n\n## Heading\n")
    links = "[a](docs/page.md#heading) [b](docs/page.md#no-heading) [c](docs/no-page.md)"
    (source / "README.md").write_text(f"# Home\n\n{links}\n")
    build = build_site(source, tmp_path / "site")
    assert build.returncode != 0
    assert re.findall(r"no-heading|no-page|#heading", build.stderr) == ["no-heading", "no-page"]


def test_every_shortcut_names_laws_that_exist():
    table = (ROOT / "docs" / "accuracy.md").read_text().split("## Shortcuts")[1].split("\n##")[0]
    rows = [line for line in table.splitlines() if line.startswith("| ")][1:]
    laws = [re.findall(r"`(\w+)`", row.split("|")[-2]) for row in rows]
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert rows and all(laws)
    assert [law for row in laws for law in row if f"def test_{law}(" not in tests] == []
