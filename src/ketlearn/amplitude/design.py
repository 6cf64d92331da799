"""The design matrix, scaled into the range that an oracle can encode as amplitudes."""

from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Mask


class ScaledDesign(NamedTuple):
    """A regression design matrix: the non-constant feature columns, each as (x - origin) / unit, then a
    column of ones.
    """

    matrix: Floats
    varying: Mask
    origin: Floats
    unit: Floats

    @classmethod
    def from_features(cls, X: Floats, centred: bool = False) -> ScaledDesign:
        """Build the design matrix by scaling the columns of `X` into [0, 1], or into [-1, 1] if `centred`."""
        low, high = X.min(axis=0), X.max(axis=0)
        varying = high > low
        unit = (high - low)[varying] / (2 if centred else 1)
        origin = low[varying] + centred * unit
        matrix = np.ones((len(X), len(unit) + 1))
        np.subtract(X if varying.all() else X[:, varying], origin, out=matrix[:, :-1])
        matrix[:, :-1] /= unit
        return cls(matrix, varying, origin, unit)

    def unscale_coefficients(self, scaled: Floats) -> Floats:
        """Return the coefficient of each original column, from the `scaled` coefficients of the design matrix.

        The last entry of `scaled`, the intercept, is dropped. A constant column gets 0.
        """
        coefficients = np.zeros(len(self.varying))
        coefficients[self.varying] = scaled[:-1] / self.unit
        return coefficients

    def unscale_intercept(self, scaled: Floats) -> float:
        """Return the intercept in the original units, from the `scaled` coefficients, whose last entry is the
        intercept.
        """
        return float(scaled[-1] - scaled[:-1] @ (self.origin / self.unit))
