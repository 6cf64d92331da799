"""Optional dependencies."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def import_optional(module: str, extra: str | None = None) -> Any:
    """Import and return `module`, or raise ImportError with the command that installs it or ketlearn's `extra`.

    The command names this interpreter, since the `pip` on the path may belong to another environment.
    """
    if find_spec(module) is None:
        package = module.replace("_", "-")
        python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
        extra_hint = f' In a clone of ketlearn, `pip install ".[{extra}]"` brings it too.' if extra else ""
        raise ImportError(f"This needs {package}. Run `{python} -m pip install {package}`.{extra_hint}")
    return import_module(module)
