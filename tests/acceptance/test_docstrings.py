"""Every public name is in the API reference, with documented arguments and return value."""

import doctest
import inspect
import pkgutil
import re
import typing
from importlib import import_module

import pytest

import jaxnb
from jaxnb.sklearn import PresetClassifier
from tests.support import ROOT

MODULES = "dask datasets learners onnx plot runtime sklearn sql stream theory"
DIRECTIVE = re.compile(r"^\.\. (\w+):: ([\w.]+).*\n(?: +:members: (.*))?", re.MULTILINE)


def get_exports(module):
    """Return the objects in `__all__` or, without it, the functions that have an example."""
    if hasattr(module, "__all__"):
        return [getattr(module, name) for name in module.__all__]
    functions = filter(inspect.isfunction, vars(module).values())
    defined_here = (f for f in functions if f.__module__ == module.__name__)
    return [f for f in defined_here if "Examples:" in (f.__doc__ or "")]


def get_record_types(function):
    """Return the jaxnb classes that annotate the return value or the `options` of `function`."""
    hints = function.__annotations__
    candidates = [hints.get("return"), *typing.get_args(hints.get("options"))]
    return [c for c in candidates if inspect.isclass(c) and c.__module__.startswith("jaxnb")]


def read_reference():
    """Map each function and class in docs/reference to its documented members."""
    entries = {}
    for page in sorted((ROOT / "docs" / "reference").glob("*.rst")):
        for directive, name, members in DIRECTIVE.findall(page.read_text("utf-8")):
            if directive.endswith("module"):
                module = name
            else:
                entry = pkgutil.resolve_name(name if "." in name else f"{module}.{name}")
                entries[entry] = [getattr(entry, m) for m in re.findall(r"\w+", members)]
    return entries


def parse_sections(public_object):
    _, *parts = re.split(r"^(\w+):\n", inspect.getdoc(public_object), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def parse_entry_names(section):
    return re.findall(r"^    \**(\w+): \S", section, re.MULTILINE)


def get_qualified_name(public_object):
    return f"{public_object.__module__}.{public_object.__qualname__}"


EXPORTED = [
    public_object
    for module in (jaxnb, *(import_module(f"jaxnb.{name}") for name in MODULES.split()))
    for public_object in get_exports(module)
    if not inspect.ismodule(public_object)
]
FUNCTIONS = [*dict.fromkeys(filter(inspect.isfunction, EXPORTED))]
ESTIMATORS = [c for c in EXPORTED if PresetClassifier in getattr(c, "__bases__", ())]
REFERENCE = read_reference()
METHODS = [m for members in REFERENCE.values() for m in members if inspect.isfunction(m)]
RECORDS = [c for c in REFERENCE if hasattr(c, "_fields") or hasattr(c, "__dataclass_fields__")]


def test_reference_lists_every_public_name():
    public_objects = {
        *EXPORTED,
        *(record for function in FUNCTIONS for record in get_record_types(function)),
    }
    missing = sorted(map(get_qualified_name, public_objects - REFERENCE.keys()))
    assert not missing, "Add these to a page in docs/reference."


@pytest.mark.parametrize(
    "public_object", [*FUNCTIONS, *ESTIMATORS, jaxnb.Family], ids=get_qualified_name
)
def test_docstring_has_every_argument_the_result_and_an_example(public_object):
    sections = parse_sections(public_object)
    assert sections.keys() >= {"Args", "Returns", "Examples"}
    assert parse_entry_names(sections["Args"]) == list(inspect.signature(public_object).parameters)
    assert sections["Returns"].strip()
    examples = doctest.DocTestParser().get_examples(sections["Examples"])
    assert any(f"{public_object.__name__}(" in example.source for example in examples)


@pytest.mark.parametrize("method", METHODS, ids=get_qualified_name)
def test_method_docstring_has_every_argument_and_the_result(method):
    sections = parse_sections(method)
    assert (
        parse_entry_names(sections.get("Args", ""))
        == list(inspect.signature(method).parameters)[1:]
    )
    assert sections["Returns"].strip()


@pytest.mark.parametrize("record", RECORDS, ids=get_qualified_name)
def test_record_docstring_has_every_field(record):
    sections = parse_sections(record)
    documented_names = parse_entry_names(sections.get("Args") or sections.get("Attributes", ""))
    assert documented_names == list(inspect.signature(record).parameters)
