"""Decorators that compile functions with Numba: lazily, cached on disk, and releasing the GIL."""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_IMPORT_PATTERN = re.compile(r"^from ketlearn\.([\w.]+) import", re.MULTILINE)


@cache
def _compute_source_digest(module: str) -> str:
    """Return a hash of the source of `module` and, recursively, of every ketlearn module that it imports names from."""
    path = _PACKAGE_DIRECTORY.joinpath(*module.split(".")).with_suffix(".py")
    source = path.read_text(encoding="utf-8") if path.is_file() else ""
    imported = "".join(_compute_source_digest(name) for name in _IMPORT_PATTERN.findall(source))
    return hashlib.sha256((source + imported).encode()).hexdigest()[:10]


def _compile_function(function: Callable[..., Any], **options: Any) -> Any:
    """Return `function` wrapped by `numba.njit(**options)`, with a disk cache keyed by its dependencies' sources."""
    # Numba names cache files after the function and checks only that function's own file, so an
    # edit to a callee elsewhere would leave stale code running.
    function.__qualname__ += "_" + _compute_source_digest(function.__module__.removeprefix("ketlearn."))
    options.update(nogil=True, error_model="numpy")
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No writable cache directory: a read-only install with no home directory.
        return numba.njit(**options)(function)


def jit_entry_point(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, or that allocates arrays."""
    return _compile_function(function)


def jit_internal(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls and that allocates nothing.

    It omits reference counting, which costs more than the arithmetic on a small state.
    """
    return _compile_function(function, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def jit_inline(function: Callable[..., Any]) -> Any:
    """Compile a small function as `jit_internal` does, and force it to be inlined into each caller."""
    return _compile_function(function, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
