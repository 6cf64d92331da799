"""The bit strings that a problem allows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ketlearn.generative.born_chain import Bits
from ketlearn.validation import check_count


def as_keys(bits: Bits) -> NDArray[np.void]:
    """View each row of `bits` as one opaque scalar, which `tolist` converts to a hashable bytes key."""
    return np.ascontiguousarray(bits).view(f"V{bits.shape[1]}")[:, 0]


@dataclass(frozen=True)
class BitstringSpace:
    """The set of bit strings of length `n_bits` that have exactly `cardinality` ones, or any number if `cardinality` is
    None.
    """

    n_bits: int
    cardinality: int | None = None

    def __post_init__(self) -> None:
        check_count("n_bits", self.n_bits, limit=20_000)
        if self.cardinality is not None and check_count("cardinality", self.cardinality, 0) > self.n_bits:
            raise ValueError(f"cardinality is {self.cardinality}, but there are only {self.n_bits} bits.")

    @property
    def size(self) -> int:
        """The number of bit strings in this space: 2**n_bits, or n_bits choose `cardinality`."""
        return 2 ** int(self.n_bits) if self.cardinality is None else math.comb(self.n_bits, self.cardinality)

    @property
    def density(self) -> float:
        """The fraction of bits that are 1, shifted slightly away from 0 and 1."""
        return 0.5 if self.cardinality is None else (self.cardinality + 0.5) / (self.n_bits + 1)

    def validate_strings(self, strings: ArrayLike) -> Bits:
        """Return the bit `strings` as uint8 rows. Raise ValueError for a wrong length, value or number of ones."""
        rows = np.asarray(strings)
        if rows.ndim != 2 or rows.shape[1] != self.n_bits:
            raise ValueError(f"Expected rows of {self.n_bits} bits, not an array of shape {rows.shape}.")
        if not ((rows == 0) | (rows == 1)).all():
            raise ValueError(f"Bits must be 0 or 1, not {rows[(rows != 0) & (rows != 1)].tolist()[0]!r}.")
        bits = rows.astype(np.uint8)
        if self.cardinality is not None and len(invalid_rows := np.flatnonzero(bits.sum(axis=1) != self.cardinality)):
            raise ValueError(
                f"Row {invalid_rows[0]} has {bits[invalid_rows[0]].sum()} ones, but cardinality is {self.cardinality}."
            )
        return bits

    def draw_strings(self, count: int, random: np.random.Generator) -> Bits:
        """Draw `count` bit strings of this space uniformly, with replacement."""
        if self.cardinality is None:
            return random.integers(2, size=(count, self.n_bits), dtype=np.uint8)
        return random.permuted(np.tile(np.arange(self.n_bits) < self.cardinality, (count, 1)), axis=1).astype(np.uint8)

    def draw_neighbours(self, strings: Bits, random: np.random.Generator) -> Bits:
        """Return each of the bit `strings` with one random bit flipped or, at a fixed cardinality, a one and a zero
        swapped.
        """
        moved, rows = strings.copy(), np.arange(len(strings))
        if self.cardinality is None:
            moved[rows, random.integers(self.n_bits, size=len(rows))] ^= 1
        elif 0 < self.cardinality < self.n_bits:
            keys = random.random(strings.shape) + strings
            moved[rows, keys.argmax(axis=1)], moved[rows, keys.argmin(axis=1)] = 0, 1
        return moved

    def __iter__(self) -> Iterator[Bits]:
        for count in range(self.n_bits + 1) if self.cardinality is None else [self.cardinality]:
            for ones in combinations(range(self.n_bits), count):
                yield np.bincount(np.array(ones, int), minlength=self.n_bits).astype(np.uint8)
