"""Every name in the API reference of 0.2.0 still exists, with its parameters. Additions pass."""

import dataclasses
import inspect
import re
from importlib import import_module

import pytest
from typer.main import get_command

from ketlearn.cli import app
from tests.compatibility.pins import PIN_DIRECTORY, add_pins, read_pins

REFERENCE_DIRECTORY = PIN_DIRECTORY.parents[2] / "docs" / "reference"
RELEASED_API = read_pins("public_api")
RELEASED_MODULES = [name for name, entry in RELEASED_API.items() if "exports" in entry]
# The changelog lists these removals.
REMOVED_MEMBERS = {"holds_released"}


def get_parameters(function):
    """Return the positional parameter names in order, and the keyword-only ones."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except TypeError, ValueError:
        return [], []
    named = [parameter for parameter in parameters if parameter.name not in ("self", "cls")]
    positional = [parameter.name for parameter in named if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    keyword_only = [parameter.name for parameter in named if parameter.kind is parameter.KEYWORD_ONLY]
    return positional, keyword_only


def list_public_members(cls):
    """List the public attributes that `cls` declares, or inherits from another ketlearn class."""
    owners = [base for base in cls.__mro__ if base.__module__.startswith("ketlearn")]
    names = {name for owner in owners for name in vars(owner)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    # scikit-learn generates the set_*_request methods from the signatures.
    return sorted(name for name in names if not re.fullmatch(r"_.*|set_\w+_request", name))


def describe_export(export):
    entry = {"parameters": get_parameters(export)}
    if inspect.isclass(export):
        members = {name: getattr(export, name, None) for name in list_public_members(export)}
        entry["members"] = {
            name: get_parameters(member) if inspect.isroutine(member) else None for name, member in members.items()
        }
    return entry


def list_parameter_changes(label, function, released_parameters):
    """List the ways in which a call that 0.2.0 accepted would no longer bind to `function`."""
    released_positional, released_keyword_only = released_parameters
    positional, keyword_only = get_parameters(function)
    changes = [f"{label} lost {name}=" for name in released_keyword_only if name not in positional + keyword_only]
    if positional[: len(released_positional)] != released_positional:
        changes.append(f"{label} takes {positional}, which does not start with {released_positional}")
    return changes


def list_export_changes(name, export, released):
    changes = list_parameter_changes(name, export, released["parameters"])
    for member, parameters in released.get("members", {}).items():
        if member in REMOVED_MEMBERS:
            continue
        if member not in list_public_members(export) and not hasattr(export, member):
            changes.append(f"{name}.{member} is missing")
        elif parameters is not None:
            changes += list_parameter_changes(f"{name}.{member}", getattr(export, member), parameters)
    return changes


def list_command_options():
    commands = get_command(app).commands
    return {
        name: [option for parameter in command.params for option in parameter.opts if option.startswith("-")]
        for name, command in commands.items()
    }


@pytest.mark.parametrize("module_name", RELEASED_MODULES)
def test_released_names_members_and_parameters_still_exist(module_name):
    module = import_module(module_name)
    changes = []
    for name in RELEASED_API[module_name]["exports"]:
        if name in getattr(module, "__all__", vars(module)):
            changes += list_export_changes(name, getattr(module, name), RELEASED_API[f"{module_name}:{name}"])
        else:
            changes.append(f"{name} is not exported")
    assert changes == []


def test_released_commands_keep_their_options():
    options = list_command_options()
    for name, released_options in read_pins("command_options").items():
        assert set(released_options) <= set(options[name]), name


def record_public_api():
    pages = "".join(page.read_text() for page in REFERENCE_DIRECTORY.glob("*.md"))
    entries = {}
    for module_name in re.findall(r"^::: (\S+)", pages, re.MULTILINE):
        module = import_module(module_name)
        defined = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module_name]
        names = getattr(module, "__all__", [name for name in defined if not name.startswith("_")])
        entries[module_name] = {"exports": names}
        entries |= {f"{module_name}:{name}": describe_export(getattr(module, name)) for name in names}
    add_pins("public_api", entries)
    add_pins("command_options", list_command_options())


if __name__ == "__main__":
    record_public_api()
