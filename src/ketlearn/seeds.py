"""Validate `random_state`, and derive an independent, reproducible seed from it for each evaluation."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn import utils
from sklearn.base import BaseEstimator

# After this many distinct requests the counters are cleared and the epoch advances, which bounds memory.
_MAX_REQUEST_COUNT = 4096
_lock = threading.Lock()
_seed_scope: ContextVar[str] = ContextVar("branch", default="")


def check_seed(random_state: Any) -> Any:
    """Return a valid `random_state` unchanged, without the cost of creating a generator."""
    is_integer = isinstance(random_state, Integral) and 0 <= int(random_state) < 2**32
    is_generator = random_state is np.random or isinstance(random_state, np.random.RandomState | np.random.Generator)
    if not (random_state is None or is_integer or is_generator):
        raise ValueError(
            f"random_state must be None, an integer in [0, 2**32), a RandomState or a Generator, not {random_state!r}."
        )
    return random_state


def check_random_state(random_state: Any) -> np.random.RandomState:
    """Return a RandomState for None, an integer, a RandomState or a Generator."""
    if isinstance(check_seed(random_state), np.random.Generator):
        return np.random.RandomState(random_state.bit_generator)
    return utils.check_random_state(random_state)


def _hash_parts(*parts: Any) -> int:
    """Hash arrays by their bytes and built-in values by their `repr`, to 64 bits."""
    hasher = hashlib.blake2b(digest_size=8)
    for part in parts:
        hasher.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return int.from_bytes(hasher.digest())


@contextmanager
def use_seed_scope(name: str) -> Iterator[None]:
    """Make the seeds in this block independent of those under another `name`, even on two copies of one backend."""
    token = _seed_scope.set(f"{_seed_scope.get()}/{name}")
    try:
        yield
    finally:
        _seed_scope.reset(token)


class Seeded(BaseEstimator):
    """Base class of samplers whose calls are statistically independent, and reproducible from `random_state`.

    A call's seed is a hash of `random_state`, the request, and the number of earlier calls with that request. Each
    request has its own counter, so threads with different requests get the same seeds in any order. A copy, a pickle
    or a saved file keeps the counters. A scikit-learn clone resets them.
    """

    random_state: Any

    def next_seed(self, *request: Any) -> int:
        """Return the seed for one call. Repeating `request` gives the next seed of a reproducible sequence.

        Parameters
        ----------
        *request : tuple
            What the call computes, as arrays or built-in values. The `repr` of any other object contains class and
            field names, so renaming them would change the seed.

        Returns
        -------
        int
            A seed of 64 bits.
        """
        if not isinstance(check_seed(self.random_state), Integral):
            return _hash_parts(check_random_state(self.random_state).bytes(8), _seed_scope.get(), *request)
        request_key = _hash_parts(int(self.random_state), _seed_scope.get(), *request)
        with _lock:
            state = self.__dict__
            calls, epoch = state.setdefault("_calls", {}), state.get("_epoch", 0)
            calls[request_key] = count = calls.get(request_key, 0) + 1
            if len(calls) >= _MAX_REQUEST_COUNT:
                state.update(_calls={}, _epoch=epoch + 1)
        return _hash_parts(request_key, (epoch, count))

    def _get_seed_counters(self) -> dict[str, Any]:
        """Return the attributes that a copy needs to continue the seed sequences."""
        with _lock:
            state = self.__dict__
            return {"_calls": dict(state["_calls"]), "_epoch": state.get("_epoch", 0)} if "_calls" in state else {}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **self._get_seed_counters()}

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as in scikit-learn. Setting `random_state` resets the seed counters.

        Parameters
        ----------
        **params : dict
            The new value of each parameter, by name.

        Returns
        -------
        self
            This object.
        """
        if "random_state" in params:
            self.__dict__.pop("_calls", None)
            self.__dict__.pop("_epoch", None)
        return super().set_params(**params)
