"""A matrix-product-state Born machine (Han, Wang, Fan, Wang and Zhang, 2018)."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from ketlearn.arrays import Floats, Integers
from ketlearn.generative import born_chain as born
from ketlearn.generative.bitstring_space import BitstringSpace, as_keys
from ketlearn.generative.born_chain import Bits
from ketlearn.runtime.distributions import as_array
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.runtime.simd import pad_to_lanes
from ketlearn.runtime.threads import Workers, call_interruptibly, call_with_stop_flag
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_count, check_number, check_sample_weight

# A call with more multiplications than this runs so that Ctrl-C can interrupt it.
_INTERRUPTIBLE_OPERATION_COUNT = 1 << 27
_STRINGS_PER_TASK = 2048


class BornMachine(DensityMixin, BaseEstimator):
    """A distribution over bit strings: the square of a real matrix product state, trained by two-site sweeps.

    Parameters
    ----------
    bond_dimension : int, default=8
        The maximum number of Schmidt values at each bond.
    cardinality : int, optional
        Project the state on strings with this many ones, so that every sample has them.
    n_sweeps : int, default=20
        Passes along the chain and back.
    step : float, default=0.1
        The length of a step on a pair of sites, once the gradient is clipped to norm 1. It is at most 0.5.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the starting state.

    Attributes
    ----------
    tensors_ : ndarray of shape (n_bits, width, 2, width)
        The tensor of each site, in right-canonical form and padded with zeros.
    bonds_ : ndarray of shape (n_bits + 1,)
        The dimension that each bond uses.
    symmetric_bonds_ : ndarray of shape (n_bits + 1,)
        The bond dimensions of the state after its projection on `cardinality`.
    n_features_in_ : int
        The number of bits.

    Examples
    --------
    >>> machine = BornMachine(cardinality=2).fit([[1, 1, 0, 0], [0, 0, 1, 1]])
    >>> np.exp(machine.score_samples([[1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 1, 1]])).round(2)
    array([0.5, 0. , 0. ])
    >>> machine.sample(3, random_state=0).sum(axis=1)
    array([2, 2, 2])
    """

    def __init__(
        self,
        bond_dimension: int = 8,
        cardinality: int | None = None,
        n_sweeps: int = 20,
        step: float = 0.1,
        random_state: Any = 0,
    ) -> None:
        self.bond_dimension = bond_dimension
        self.cardinality = cardinality
        self.n_sweeps = n_sweeps
        self.step = step
        self.random_state = random_state

    def reset(self, n_bits: int, chances: ArrayLike | None = None) -> Self:
        """Reset the model to a distribution of `n_bits` independent bits that are 1 with the probabilities `chances`,
        from which `partial_fit` can continue.

        Parameters
        ----------
        n_bits : int
            The length of each string.
        chances : array-like of shape (n_bits,), optional
            The probability that each bit is 1. By default, all allowed strings are equally likely.

        Returns
        -------
        self
            The model.
        """
        space, width = (
            BitstringSpace(n_bits, self.cardinality),
            pad_to_lanes(check_count("bond_dimension", self.bond_dimension)),
        )
        operation_name = f"A state of {n_bits:,} bits at bond dimension {self.bond_dimension:,}"
        require_memory(32 * n_bits * width**2, resolve_memory_limit(), operation_name, "Lower bond_dimension.")
        ones = np.full(n_bits, space.density) if chances is None else as_array("chances", chances)
        if ones.shape != (n_bits,) or not ((ones >= 0) & (ones <= 1)).all():
            raise ValueError(f"chances must be {n_bits} numbers from 0 to 1.")
        self.tensors_, self.bonds_ = np.zeros((n_bits, width, 2, width)), np.ones(n_bits + 1, np.int64)
        self.tensors_[:, 0, :, 0] = np.sqrt([1 - ones, ones]).T
        self.n_features_in_ = n_bits
        return self

    def fit(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new matrix product state, from a random positive one, to maximise the weighted likelihood of the bit
        strings `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_bits)
            Strings of 0s and 1s.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each string. By default they are equal.

        Returns
        -------
        self
            The fitted model.
        """
        rows = validate_data(self, X)
        self.reset(rows.shape[1])
        # Full bonds from the start let the sweeps find correlations that no two neighbours show.
        max_bond, random = self.bond_dimension, check_random_state(self.random_state)
        self.bonds_[1:-1] = max_bond
        for site, left, right in zip(self.tensors_, self.bonds_.tolist(), self.bonds_[1:].tolist(), strict=False):
            site[:left, :, :right] = site[0, :, :1] * (
                np.eye(left, right)[:, None] + random.rand(left, 2, right) / max_bond
            )
        self._run_passes(np.empty((0, rows.shape[1]), np.uint8), np.empty(0), 1, 0.0)
        return self._train_on_rows(rows, sample_weight)

    def partial_fit(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> Self:
        """Train the current matrix product state for `n_sweeps` more sweeps on the bit strings `X`. An unfitted model
        calls `fit`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_bits)
            Strings of 0s and 1s.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each string. By default they are equal.

        Returns
        -------
        self
            The fitted model.
        """
        if not hasattr(self, "tensors_"):
            return self.fit(X, y, sample_weight)
        return self._train_on_rows(validate_data(self, X, reset=False), sample_weight)

    def _validate_bits(self, rows: NDArray[Any], cardinality: int | None) -> Bits:
        """Return `rows` as uint8 bit strings, after checking their length and any required `cardinality` (number of
        ones).
        """
        return BitstringSpace(self.n_features_in_, cardinality).validate_strings(rows)

    def _train_on_rows(self, rows: NDArray[Any], sample_weight: ArrayLike | None) -> Self:
        """Train the current matrix product state for `n_sweeps` sweeps on the bit strings `rows`, and return the model.
        Duplicate rows are merged, and their `sample_weight` summed.
        """
        bits = self._validate_bits(rows, self.cardinality)
        weights = check_sample_weight(sample_weight, len(bits))
        _, distinct, inverse = np.unique(as_keys(bits), return_index=True, return_inverse=True)
        weights = np.bincount(inverse, weights) / weights.sum()
        step, n_sweeps = check_number("step", self.step, 0, 0.5), check_count("n_sweeps", self.n_sweeps)
        if self.n_features_in_ == 1:  # There is no pair of sites to sweep over.
            self.tensors_[0, 0, :, 0] = np.sqrt(np.bincount(bits[distinct, 0], weights, 2))
        else:
            self._run_passes(bits[distinct], weights, 2 * n_sweeps, step)
        return self

    def _run_passes(self, bits: Bits, weights: Floats, n_passes: int, step: float) -> None:
        """Update the matrix product state by `n_passes` training passes, in alternating directions, on the bit strings
        `bits` with the sample `weights` and the step length `step`.
        """
        n_bits, width = self.tensors_.shape[:2]
        if check_count("bond_dimension", self.bond_dimension) > width:
            raise ValueError(f"bond_dimension grew to {self.bond_dimension} since the last fit. Call fit again.")
        operation_name = f"Training on {len(bits):,} distinct strings of {n_bits:,} bits"
        require_memory(
            8 * (n_bits + 1) * len(bits) * width, resolve_memory_limit(), operation_name, "Use fewer strings."
        )
        contractions = np.empty((n_bits + 1, len(bits), width))
        directions = np.ascontiguousarray(bits.T), np.ascontiguousarray(bits.T[::-1])
        # Train copies, because an interrupt between two passes would leave the chain reversed.
        tensors, bonds = self.tensors_.copy(), self.bonds_.copy()
        arguments = weights, int(self.bond_dimension), step, contractions
        is_long = tensors.size * (len(bits) + 30 * width) > _INTERRUPTIBLE_OPERATION_COUNT
        with Workers():
            for pass_index in range(n_passes):
                call_with_stop_flag(
                    born.run_training_pass,
                    tensors,
                    bonds,
                    directions[pass_index % 2],
                    *arguments,
                    pass_index,
                    is_long=is_long,
                )
        self.tensors_, self.bonds_ = tensors, bonds

    def _build_environments(self) -> tuple[Floats, float]:
        """Return the tensors that condition sampling on `cardinality` ones, and the log-probability of that count.

        The tensors are those of `fill_cardinality_environments`. If `cardinality` is None, return an empty array and 0.
        """
        check_is_fitted(self, "tensors_")
        n_bits, bond = self.n_features_in_, int(self.bonds_.max())
        if (cardinality := BitstringSpace(n_bits, self.cardinality).cardinality) is None:
            return np.empty((0, 1, 1, 1)), 0.0
        shape = n_bits + 1, bond, bond, cardinality + 1
        operation_name = f"Fixing {cardinality:,} ones among {n_bits:,} bits"
        require_memory(
            8 * int(np.prod(shape, dtype=float)), resolve_memory_limit(), operation_name, "Lower bond_dimension."
        )
        environments = np.zeros(shape)
        is_long = environments.size * bond > _INTERRUPTIBLE_OPERATION_COUNT
        log_weight = call_interruptibly(
            born.fill_cardinality_environments, self.tensors_, self.bonds_, environments, is_long=is_long
        )
        if not np.isfinite(log_weight):
            raise ValueError(f"The state has no weight on strings with {cardinality} ones. Fit it to such strings.")
        return environments, log_weight

    @property
    def symmetric_bonds_(self) -> Integers:
        """The bond dimensions of the matrix product state after projection onto bit strings with `cardinality` ones:
        `bonds_` times the number of possible counts of ones before each bond. Equal to `bonds_` if `cardinality` is
        None.
        """
        n_bits, sites = self.n_features_in_, np.arange(len(self.bonds_))
        if self.cardinality is None:
            return self.bonds_
        counts = np.minimum(sites, self.cardinality) - np.maximum(0, self.cardinality - n_bits + sites) + 1
        return self.bonds_ * counts

    def sample(self, n_samples: int = 1, random_state: Any = None) -> Integers:
        """Draw `n_samples` independent bit strings exactly from the model's distribution.

        Parameters
        ----------
        n_samples : int, default=1
            The number of strings.
        random_state : int, Generator or RandomState, optional
            Seeds the draws.

        Returns
        -------
        ndarray of shape (n_samples, n_bits)
            A string in each row.
        """
        environments, _ = self._build_environments()
        shape = check_count("n_samples", n_samples), self.n_features_in_
        require_memory(
            8 * shape[0] * shape[1], resolve_memory_limit(), f"A sample of shape {shape}", "Draw it in parts."
        )
        out, starts = np.empty(shape, np.int64), range(0, n_samples, _STRINGS_PER_TASK)
        keys = check_random_state(random_state).randint(2**64, size=len(starts), dtype=np.uint64)

        def sample_chunk(chunk_index: int) -> None:
            rows = out[starts[chunk_index] : starts[chunk_index] + _STRINGS_PER_TASK]
            is_long = self.tensors_.size * len(rows) > _INTERRUPTIBLE_OPERATION_COUNT
            call_interruptibly(
                born.sample_strings, self.tensors_, self.bonds_, environments, keys[chunk_index], rows, is_long=is_long
            )

        with Workers() as workers:
            workers.map(sample_chunk, range(len(starts)))
        return out

    def score_samples(self, X: ArrayLike) -> Floats:
        """Compute the log-probability of each bit string of `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_bits)
            Strings of 0s and 1s.

        Returns
        -------
        ndarray of shape (n_samples,)
            The natural logarithms, with -inf for a string of another cardinality.
        """
        _, log_weight = self._build_environments()
        bits = self._validate_bits(validate_data(self, X, reset=False), None)
        columns, is_long = np.ascontiguousarray(bits.T), self.tensors_.size * len(bits) > _INTERRUPTIBLE_OPERATION_COUNT
        logs = (
            call_interruptibly(born.compute_log_probabilities, self.tensors_, self.bonds_, columns, is_long=is_long)
            - log_weight
        )
        return logs if self.cardinality is None else np.where(bits.sum(axis=1) == self.cardinality, logs, -np.inf)

    def score(self, X: ArrayLike, y: None = None) -> float:
        """Compute the mean log-probability of the bit strings `X`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_bits)
            Strings of 0s and 1s.
        y : None
            Ignored.

        Returns
        -------
        float
            The mean of `score_samples`.
        """
        return float(self.score_samples(X).mean())
