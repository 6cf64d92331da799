"""The exceptions and warnings that ketlearn adds to ValueError."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class ResourceError(RuntimeError):
    """An operation would exceed a limit on memory, size or cost. It is raised before the operation starts."""


class ConcentrationWarning(UserWarning):
    """A kernel gives almost the same value for every pair of rows."""


class TruncationWarning(UserWarning):
    """A requested truncation changed the result. The message bounds the error."""


@contextmanager
def suppress_diagnostic_warnings() -> Iterator[None]:
    """Ignore warnings about data and convergence inside the block. Deprecation warnings still get through."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        warnings.simplefilter("ignore", RuntimeWarning)
        yield
