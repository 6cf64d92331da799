"""The context in which one call on the simulator runs."""

from typing import Any, NamedTuple

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.circuits.batches import Batch
from ketlearn.engine.gram import split_into_aligned_slices
from ketlearn.noise import Noise
from ketlearn.runtime.sampling import Keys, derive_row_keys, sample_pairs
from ketlearn.runtime.threads import Workers

_ROWS_PER_TASK = 64


class SimulationContext(NamedTuple):
    """The threads, limits, noise and seed for one call to a `Simulator` method."""

    workers: Workers
    memory_limit_bytes: int
    """The memory limit of the call, in bytes."""
    shots: int | None
    seed: int
    noise: tuple[Noise, ...] = ()
    tolerance: float | None = None
    """The root-mean-square error that each row of a call's values may have. None means exact."""
    precision: str = "double"
    """With "single", a method may hold amplitudes in single precision."""
    max_trial_seconds: float = 90.0
    """The longest that one trial of an approximation may take."""
    row_offsets: tuple[int, int] | None = None
    """In a tile, the index that each operand's first row has in the whole call."""
    error_gain: float = 1.0
    """The factor by which the caller's later arithmetic can multiply a value's error. Estimates include it."""
    request_recorder: Any = None
    """A `RequestRecorder`, if requests are to be recorded instead of run."""
    negligible_seconds: float = 0.0
    """Method selection ends at the first estimate below this, because more planning would cost more than it saves."""

    @property
    def amplitude_dtype(self) -> type:
        """The complex dtype of amplitudes at this `precision`."""
        return np.complex64 if self.precision == "single" else np.complex128

    def make_row_keys(self, left: Batch, right: Batch | None) -> tuple[Keys, Keys]:
        """Return the random-stream keys of the rows of `left` and of `right`, or of `left` twice if `right` is None.

        The rows of `right` are numbered after those of `left`. A key seeds the shots of one row, and derives from
        `seed` and the row's index.
        """
        left_offset, right_offset = self.row_offsets or (0, len(left.rows) if right else 0)
        return derive_row_keys(self.seed, left_offset, len(left.rows)), derive_row_keys(
            self.seed, right_offset, len((right or left).rows)
        )

    def split_rows(self, n_rows: int) -> list[slice]:
        """Return slices that split `n_rows` rows into tasks of about equal size."""
        return split_into_aligned_slices(n_rows, _ROWS_PER_TASK)

    def sample_pairs(self, probabilities: Floats, left_keys: Keys, right_keys: Keys) -> None:
        """If `shots` is set, replace each entry of `probabilities` in place by its frequency in `shots` samples.

        `probabilities` has shape (left rows, right rows). `left_keys` and `right_keys` are the rows' random-stream
        keys.
        """
        if self.shots:
            tasks = self.split_rows(len(left_keys))
            self.workers.map(
                lambda row_slice: sample_pairs(probabilities[row_slice], left_keys[row_slice], right_keys, self.shots),
                tasks,
            )

    def sample_pair_signs(self, values: Floats, left_keys: Keys, right_keys: Keys) -> None:
        """If `shots` is set, replace each entry of `values` in place by the mean of `shots` sampled +-1 outcomes.

        `values` holds the expected outcomes, with shape (left rows, right rows). `left_keys` and `right_keys` are the
        rows' random-stream keys.
        """
        if self.shots:
            values += 1
            values /= 2
            self.sample_pairs(values, left_keys, right_keys)
            values *= 2
            values -= 1
