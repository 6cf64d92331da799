"""Every public name, and every public method of one, has a docstring that numpydoc accepts."""

import inspect
from dataclasses import is_dataclass
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from itertools import takewhile
from pkgutil import walk_packages

from numpydoc.docscrape import NumpyDocString
from numpydoc.validate import validate

import ketlearn

# A docstring with a summary, whose sections are known and in order, and which gives the type and meaning of each
# parameter and of the result. The other checks are about layout, or ask for sections that short entries do not need.
CHECKS = {"GL06", "GL07", "GL08", "SS01", "PR01", "PR02", "PR03", "PR04", "PR07", "PR10", "RT01", "RT03"}

SKIPPED = ("ketlearn.studies", "ketlearn.cli", "ketlearn.__main__", *(() if find_spec("torch") else ["ketlearn.torch"]))


def find_public_names():
    """Map each class and function that a package lists in `__all__` to its dotted name."""
    packages = [
        module.name
        for module in walk_packages(ketlearn.__path__, "ketlearn.")
        if (module.ispkg or module.name.count(".") == 1) and not module.name.startswith(SKIPPED)
    ]
    paths = {}
    for package in map(import_module, ["ketlearn", *packages]):
        for name in getattr(package, "__all__", ()):
            export = getattr(package, name)
            if inspect.isclass(export) or inspect.isroutine(export):
                paths.setdefault(export, f"{package.__name__}.{name}")
    return paths


def iter_public_methods(owner):
    """Yield the methods of `owner` that ketlearn defines. An undocumented override yields the overridden method."""
    for name in dir(owner):
        if name.startswith("_") and name != "__call__":
            continue
        defining_classes = [base for base in owner.__mro__ if name in vars(base)]
        versions = [getattr(base, name) for base in takewhile(is_defined_in_ketlearn, defining_classes)]
        if versions and inspect.isroutine(versions[0]) and not isinstance(versions[0], cached_property):
            yield inspect.unwrap(next((method for method in versions if method.__doc__), versions[-1]))


def is_defined_in_ketlearn(obj):
    return obj.__module__.startswith("ketlearn")


def has_documented_fields(export):
    """Return whether `export` is a protocol, or a result class whose fields are listed under Attributes."""
    if not inspect.isclass(export) or not (issubclass(export, tuple) or is_dataclass(export)):
        return getattr(export, "_is_protocol", False)
    entries = NumpyDocString(inspect.getdoc(export))["Attributes"]
    return set(inspect.signature(export).parameters) <= {name for entry in entries for name in entry.name.split(", ")}


def iter_missing_defaults(export):
    """Yield a message for each parameter whose entry leaves out its default."""
    for entry in NumpyDocString(inspect.getdoc(export) or "")["Parameters"]:
        parameter = inspect.signature(export).parameters.get(entry.name)
        has_default = parameter and parameter.default is not None and parameter.default is not parameter.empty
        if has_default and "default" not in entry.type and "optional" not in entry.type:
            yield f'Parameter "{entry.name}" does not give its default'


def iter_docstring_errors():
    """Yield a line for each name whose docstring fails a check."""
    names = find_public_names()
    for owner in filter(inspect.isclass, list(names)):
        for method in filter(is_defined_in_ketlearn, iter_public_methods(owner)):
            names[getattr(method, "__func__", method)] = f"{method.__module__}.{method.__qualname__}"
    for export, path in names.items():
        checks = CHECKS - {"PR01"} if has_documented_fields(export) else CHECKS
        errors = [message for code, message in validate(path)["errors"] if code in checks]
        if errors := [*errors, *iter_missing_defaults(export)]:
            yield f"{inspect.unwrap(export).__module__}: {export.__qualname__}: {'; '.join(errors)}"


def test_every_public_name_is_documented():
    assert list(iter_docstring_errors()) == []


if __name__ == "__main__":
    print(*sorted(iter_docstring_errors()), sep="\n")
