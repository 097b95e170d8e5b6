import inspect
import pkgutil
import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import railsim as rs
from railsim import _core

TOP = Path(__file__).parents[1]


def test_importing_loads_no_heavy_library():
    heavy = "{'altair', 'scipy', 'highspy', 'dask', 'distributed'}"
    script = f"import sys, railsim; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_no_module_shares_a_public_name():
    assert not {module.name for module in pkgutil.iter_modules(rs.__path__)} & set(rs.__all__)


def test_every_public_name_is_documented():
    words = (TOP / "docs" / "reference" / "api.md").read_text().split()
    assert [name for name in rs.__all__ if name not in words] == []
    assert [name for name in rs.__all__ if not inspect.getdoc(getattr(rs, name))] == []


def test_tab_completion_offers_only_the_public_names():
    assert [name for name in dir(rs) if not name.startswith("_")] == sorted(rs.__all__)


def test_no_two_classes_share_a_name():
    source = "\n".join(path.read_text() for path in (TOP / "python").rglob("*.py"))
    counts = Counter(re.findall(r"^ *class _?(\w+)[(:]", source, flags=re.MULTILINE))
    assert "Cluster" in counts and [name for name, count in counts.items() if count > 1] == []


def test_the_extension_carries_the_data_and_the_notebooks():
    for folder, pattern in [("data", "*"), ("notebooks", "*.ipynb")]:
        embedded = dict(_core.embedded_files(folder))
        assert {path.name for path in (TOP / folder).glob(pattern)} <= set(embedded)


def test_the_import_check_names_each_exception_and_guards_all_above_workloads():
    settings = tomllib.loads((TOP / "pyproject.toml").read_text())["tool"]["importlinter"]
    one_way_in, layers = settings["contracts"]
    assert layers["exhaustive"] and not [line for line in layers["ignored_imports"] if "*" in line]
    above = " | ".join(layers["layers"][: layers["layers"].index("workloads")]).split(" | ")
    assert {*one_way_in["source_modules"]} == {f"railsim.{package}" for package in above}


def test_the_version_is_that_of_the_source():
    stated = tomllib.loads((TOP / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    assert rs.__version__ == stated.replace("-dev.", ".dev")
