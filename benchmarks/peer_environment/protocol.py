"""Messages between a benchmark and the peer process."""

from typing import NamedTuple


class FunctionHandle(NamedTuple):
    """A function that stays in the peer process, identified by its index there."""

    index: int
