"""What `help()` and tab completion show is complete, and every example in it runs."""

import dataclasses
import doctest
import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import pytest
import railsim as rs

SOURCE = Path(rs.__file__).parent
PUBLIC = {name: getattr(rs, name) for name in rs.__all__}
CLASSES = {name: thing for name, thing in PUBLIC.items() if inspect.isclass(thing)}
# Users call these classes themselves. The others are results, which railsim makes.
CONSTRUCTED = ("Deployment", "Model", "Plan", "Workload")


def attributes_of(cls):
    """The names that tab completion offers on an instance, apart from those of Polars or Python."""
    names = set(dir(cls))
    if dataclasses.is_dataclass(cls):
        hidden = {name for base in cls.__mro__ for name in vars(base).get("_internal", ())}
        names |= {field.name for field in dataclasses.fields(cls)} - hidden
    foreign = [base for base in cls.__mro__ if not base.__module__.startswith("railsim")]
    names -= {name for base in foreign for name in dir(base)}
    return sorted(name for name in names if not name.startswith("_"))


def is_method(cls, name):
    return isinstance(getattr(cls, name, None), type(is_method) | type(Path.home))


CALLABLES = {name: thing for name, thing in PUBLIC.items() if name not in CLASSES} | {
    f"{owner}.{name}": getattr(cls, name)
    for owner, cls in CLASSES.items()
    for name in attributes_of(cls)
    if is_method(cls, name)
}


def section(thing, title):
    """The indented text under a heading of a docstring, such as "Args:"."""
    found = re.search(rf"^{title}:\n((?:(?:    .*)?\n)*)", inspect.getdoc(thing) + "\n", re.M)
    return found[1] if found else ""


def entries(thing, title):
    return set(re.findall(r"^    \**(\w+):", section(thing, title), re.M))


def parameters_of(thing):
    parameters = inspect.signature(thing).parameters
    return {name: parameter for name, parameter in parameters.items() if name != "self"}


def literal_values(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [value for part in typing.get_args(annotation) for value in literal_values(part)]


@pytest.mark.parametrize("name", CALLABLES)
def test_a_function_documents_its_arguments_its_result_and_an_example(name):
    function = CALLABLES[name]
    assert entries(function, "Args") == set(parameters_of(function))
    assert section(function, "Returns") or inspect.signature(function).return_annotation is None
    assert ">>> " in section(function, "Example")


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_documents_its_attributes_and_an_example(name):
    cls = CLASSES[name]
    values = {attribute for attribute in attributes_of(cls) if not is_method(cls, attribute)}
    documented = entries(cls, "Attributes") | entries(cls, "Args")
    assert values <= documented
    assert name not in CONSTRUCTED or set(parameters_of(cls)) <= documented
    assert ">>> " in section(cls, "Example")


def test_tab_completion_on_a_result_leaves_out_what_only_railsim_uses():
    cluster = rs.rail_only("dgx-h100", gpus=8)
    result = rs.collective(cluster, "all_reduce", "1MB")
    assert {"time", "links", "notes"} <= set(dir(result)) & set(dir(result.run))
    assert not {"assembled", "playback", "remarks", "fabric"} & {
        *dir(result),
        *dir(result.run),
        *dir(cluster),
    }


@pytest.mark.parametrize("name", [*CALLABLES, *CONSTRUCTED])
def test_a_docstring_names_every_value_of_a_string_option(name):
    thing = CALLABLES.get(name) or CLASSES[name]
    parameters = parameters_of(thing).values()
    values = [value for parameter in parameters for value in literal_values(parameter.annotation)]
    assert [value for value in values if f'"{value}"' not in inspect.getdoc(thing)] == []


def modules_with_examples():
    yield "railsim"
    for module in pkgutil.walk_packages(rs.__path__, "railsim."):
        path = SOURCE.joinpath(*module.name.split(".")[1:])
        path = path / "__init__.py" if module.ispkg else path.with_suffix(".py")
        if path.exists() and ">>> " in path.read_text():
            yield module.name


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_the_examples_of_a_module_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(name)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    public = [thing for thing in PUBLIC.values() if thing.__module__ == name]
    for example in doctest.DocTestFinder().find(module, extraglobs={"rs": rs}):
        owner = getattr(module, example.name.removeprefix(f"{name}.").split(".")[0], None)
        if any(owner is thing for thing in public):
            # A user who copies the example has only `import railsim as rs`.
            example.globs = {"rs": rs}
        runner.run(example)
    assert runner.tries > 0 and runner.failures == 0
