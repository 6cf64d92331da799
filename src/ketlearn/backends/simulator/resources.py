"""The constructor parameters that limit what a simulation may use."""

from typing import Any, NamedTuple, Self


class Resources(NamedTuple):
    """The resource parameters of a backend, with the meanings and defaults that `Simulator` documents."""

    n_jobs: int | str = "auto"
    max_memory: int | str | None = None
    tolerance: float | None = None
    precision: str = "double"

    @classmethod
    def from_backend(cls, backend: Any) -> Self:
        """Return the resource parameters of `backend`, with the default for each one that it lacks."""
        return cls(**{name: getattr(backend, name) for name in cls._fields if hasattr(backend, name)})
