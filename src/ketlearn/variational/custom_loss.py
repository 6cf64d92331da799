"""Adapt a user's loss on a network's predictions to the interface that training requires."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from ketlearn.arrays import Floats

UserLoss = Callable[[NDArray[Any], Floats], Any]
_DIFFERENCE_STEP = 1e-5


class CustomLoss(NamedTuple):
    """A user's loss on a network's outputs, divided by `scale`.

    Calling an instance returns each row's loss and its derivatives by the outputs. The derivatives are central
    differences, which run no circuits.
    """

    function: Callable[[Floats, NDArray[Any]], Any]
    n_outputs: int
    curvature: float
    scale: float = 1.0

    def _compute_row_losses(self, outputs: Floats, y: NDArray[Any]) -> Floats:
        """Return each row's loss on the network's `outputs` and the targets `y`, divided by `scale`.

        Raise ValueError unless the user's function returns one number per row.
        """
        losses = np.asarray(self.function(outputs, y), float)
        if losses.shape != (len(y),):
            raise ValueError(
                f"loss must return one number for each of the {len(y)} rows, not the shape {losses.shape}."
            )
        return losses / self.scale

    def __call__(self, outputs: Floats, y: NDArray[Any]) -> tuple[Floats, Floats]:
        shifts = _DIFFERENCE_STEP * np.eye(self.n_outputs)
        changes = [
            self._compute_row_losses(outputs + shift, y) - self._compute_row_losses(outputs - shift, y)
            for shift in shifts
        ]
        return self._compute_row_losses(outputs, y), np.column_stack(changes) / (2 * _DIFFERENCE_STEP)


def wrap_classification_loss(loss: UserLoss, n_classes: int) -> CustomLoss:
    """Return a training loss that calls the user's `loss(class_indices, probabilities)`.

    The probabilities are the softmax of the network's `n_classes` outputs.
    """
    return CustomLoss(lambda outputs, codes: loss(codes, softmax(outputs, axis=1)), n_classes, 0.5)


def wrap_regression_loss(loss: UserLoss, standardized: Floats, centre: float, std: float) -> CustomLoss:
    """Return a training loss that calls the user's `loss(y, predictions)` in the target's original units.

    `standardized` holds the training targets as (y - centre) / std. The loss is scaled so that its initial
    gradient matches the squared error's. Otherwise the penalty and the stopping rule would depend on the units.
    """
    unscaled = CustomLoss(lambda outputs, y: loss(y * std + centre, outputs[:, 0] * std + centre), 1, 2.0)
    derivatives = unscaled(np.zeros((len(standardized), 1)), standardized)[1]
    return unscaled._replace(scale=float(np.sqrt(np.mean(derivatives**2))) / 2 or 1.0)
