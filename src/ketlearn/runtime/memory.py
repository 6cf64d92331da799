"""Memory limits for one call, derived from the limits of the machine, its container and the process."""

import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import proclimits
import psutil

from ketlearn.errors import ResourceError
from ketlearn.validation import check_positive

if sys.platform == "linux":
    import resource

# The rest is left for the interpreter and for threads that have yet to start.
_MAX_LIMIT_FRACTION = 0.75
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_SIZE_PATTERN = re.compile(r"\s*(\d+\.?\d*)\s*([kmgt]?)(i?)b\s*", re.IGNORECASE)
_task_memory_bytes = ContextVar("task_memory_bytes", default=0)


@cache
def _get_cgroup_limit() -> float:
    """Return the lowest memory limit of this process's cgroups or Windows job, in bytes. It is cached."""
    group = proclimits.get_memory_budget()
    return math.inf if group is None else group.limit


def _get_remaining_address_space() -> float:
    """Return the bytes that `ulimit -v` and `ulimit -d` still allow, after what libraries and threads have mapped."""
    if sys.platform != "linux":
        return math.inf
    limits = {"vms": resource.getrlimit(resource.RLIMIT_AS)[0], "data": resource.getrlimit(resource.RLIMIT_DATA)[0]}
    remaining_bytes = [
        max(0, limit - getattr(psutil.Process().memory_info(), field))
        for field, limit in limits.items()
        if limit != resource.RLIM_INFINITY
    ]
    return min(remaining_bytes, default=math.inf)


def _get_enforced_limit() -> float:
    """Return the bytes beyond which the system fails an allocation or kills the process, or infinity."""
    return min(_get_cgroup_limit(), _get_remaining_address_space())


@cache
def _get_installed_memory() -> int:
    """Return the machine's physical memory, in bytes."""
    return int(psutil.virtual_memory().total)


def _get_usable_memory() -> int:
    """Return the lesser of the physical memory and any enforced limit, in bytes."""
    return int(min(_get_installed_memory(), _get_enforced_limit()))


@contextmanager
def limit_task_memory(limit: int | None, n_tasks: int) -> Iterator[None]:
    """Inside the block, limit this thread to `limit / n_tasks` bytes. If `limit` is None, divide the usable memory."""
    token = _task_memory_bytes.set(int(min(limit or math.inf, _get_usable_memory())) // n_tasks)
    try:
        yield
    finally:
        _task_memory_bytes.reset(token)


def resolve_memory_limit(max_memory: int | str | None = None) -> int:
    """Return the bytes that one call may use.

    `max_memory` is a number or text such as "512 MiB", and is lowered to any limit that the system enforces. None
    means half of the memory that this process may use.
    """
    if max_memory is None:
        return (_task_memory_bytes.get() or _get_usable_memory()) // 2
    if isinstance(max_memory, str) and (match := _SIZE_PATTERN.fullmatch(max_memory)):
        number, prefix, binary = match.groups()
        requested_bytes = float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix.lower() or " ")
    else:
        requested_bytes = check_positive('max_memory (bytes, or text such as "512 MiB")', max_memory)
    return int(min(requested_bytes, _MAX_LIMIT_FRACTION * _get_enforced_limit()))


def format_bytes(count: int) -> str:
    """Format `count` bytes for a message, such as "1.5 KiB (1,536 bytes)"."""
    power = max(0, (count.bit_length() - 1) // 10)
    if power >= len(_UNITS):
        return f"about 10^{math.log10(count):.0f} bytes"
    return f"{count / 1024**power:.4g} {_UNITS[power]} ({count:,} bytes)"


def require_memory(required_bytes: int, memory_limit_bytes: int, operation_name: str, hint: str) -> None:
    """Raise ResourceError, citing `operation_name` and ending in `hint`, if `required_bytes` exceeds the limit."""
    if required_bytes > memory_limit_bytes:
        raise ResourceError(
            f"{operation_name} needs {format_bytes(int(required_bytes))}, "
            f"and the memory budget is {format_bytes(memory_limit_bytes)}. {hint}"
        )
