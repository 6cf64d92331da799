"""Code shared by both primitives: grouping pubs into batches, seeding, and the job that returns the results."""

import uuid
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from qiskit.primitives import BasePrimitiveJob, PrimitiveResult
from qiskit.providers import JobStatus

from ketlearn.arrays import Floats
from ketlearn.seeds import Seeded
from ketlearn.validation import check_count


class PubGroup(NamedTuple):
    """Qiskit pubs (each a circuit with its arguments) that differ only in their parameter values."""

    pub: Any
    """The first pub, coerced to Qiskit's pub class."""
    pub_indices: list[int]
    """The index of each pub in the user's list."""
    values: list[Any]
    """The parameter values of each pub."""

    def stack_values(self) -> Floats:
        """Return the parameter values of all pubs (Qiskit's circuits with their arguments) in this group, with shape
        (n_pubs, n_bindings, n_parameters).
        """
        shape = len(self.pub_indices), self.pub.parameter_values.size, self.pub.circuit.num_parameters
        return np.array(self.values, float).reshape(shape)


def group_pubs(pubs: Iterable[Any], coerce: Callable[[Any], Any], values_index: int) -> list[PubGroup]:
    """Group the `pubs` (Qiskit's circuits with their arguments) that differ only in their parameter values, which are
    item `values_index` of a pub tuple.

    `coerce` is called on the first pub of each group only: a gradient sends thousands of pubs on one circuit, and
    coercing each would take longer than running it.
    """
    groups: dict[Any, PubGroup] = {}
    for pub_index, pub in enumerate(list(pubs)):  # The list keeps each object alive, so that no id is reused.
        key: Any = pub_index
        if type(pub) is tuple and len(pub) > values_index and isinstance(pub[values_index], list | tuple | np.ndarray):
            values = np.asarray(pub[values_index], float)
            key = (*map(id, pub[:values_index]), values.shape, *pub[values_index + 1 :])
        if key in groups:
            groups[key].pub_indices.append(pub_index)
            groups[key].values.append(values)
            continue
        coerced = coerce(pub)
        first_values = coerced.parameter_values.as_array(coerced.circuit.parameters) if key is pub_index else values
        groups[key] = PubGroup(coerced, [pub_index], [first_values])
    return list(groups.values())


class SeededPrimitive(Seeded):
    """Base class of primitives that accept either Qiskit's `seed` or scikit-learn's `random_state`."""

    seed: Any

    def _make_generator(self) -> np.random.Generator | None:
        """Return the random generator for one run, or None if neither `seed` nor `random_state` is set."""
        if self.seed is not None and self.random_state is not None:
            raise ValueError("Give seed, to repeat one draw in every run, or random_state, for a new draw in each.")
        if not isinstance(self.seed, np.random.Generator | None):
            check_count("seed", self.seed, 0)
        if self.seed is None and self.random_state is None:
            return None
        return np.random.default_rng(self.next_seed() if self.seed is None else self.seed)


class FinishedJob(BasePrimitiveJob):
    """A job that has already run in the caller's thread, where KeyboardInterrupt can stop it."""

    def __init__(self, results: dict[int, Any]) -> None:
        super().__init__(str(uuid.uuid4()))
        self._result = PrimitiveResult([results[index] for index in range(len(results))], metadata={"version": 2})

    def result(self) -> PrimitiveResult:
        """Return the result of each pub (one circuit with its arguments), in the order of submission."""
        return self._result

    def status(self) -> JobStatus:
        """Return `JobStatus.DONE`, since the job ran before it was returned."""
        return JobStatus.DONE

    def done(self) -> bool:
        """Return True, since the job has already finished."""
        return True

    def running(self) -> bool:
        """Return False, since the job has already finished."""
        return False

    def cancelled(self) -> bool:
        """Return False, since the job ran to completion."""
        return False

    def in_final_state(self) -> bool:
        """Return True, since the job has already finished."""
        return True

    def cancel(self) -> bool:
        """Return False, since a finished job cannot be cancelled."""
        return False
