"""Mini-batch training of a circuit with a linear readout."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from sklearn.base import BaseEstimator

from ketlearn.arrays import Floats, Indices
from ketlearn.backends.gradients import Gradients
from ketlearn.progress import show_progress
from ketlearn.validation import check_count, check_number
from ketlearn.variational.custom_loss import CustomLoss
from ketlearn.variational.model import LoweredModel
from ketlearn.variational.optimizers.optimization_loop import OptimizationLoop

# Progress is judged over at least this many steps, since an epoch of a small table is only one or two.
_MIN_STEPS_PER_EPOCH = 4


class TrainingData(NamedTuple):
    """Training rows, with each row's target `y` and sample weight."""

    rows: Floats
    y: NDArray[Any]
    weights: Floats

    def select_rows(self, indices: Indices) -> TrainingData:
        """Return the rows, targets and weights at `indices`."""
        return TrainingData(self.rows[indices], self.y[indices], self.weights[indices])


class CrossEntropy(NamedTuple):
    """The softmax cross-entropy of `n_outputs` class scores. `curvature` bounds its second derivative."""

    n_outputs: int
    curvature: float = 0.5

    def __call__(self, outputs: Floats, y: NDArray[Any]) -> tuple[Floats, Floats]:
        """Return each row's loss for the class indices `y`, and its derivatives by the (rows, classes) `outputs`."""
        true_class = np.arange(len(y)), y
        outputs = outputs - outputs.max(axis=1, keepdims=True)
        derivatives = np.exp(outputs)
        totals = derivatives.sum(axis=1)
        derivatives /= totals[:, None]
        derivatives[true_class] -= 1
        return np.log(totals) - outputs[true_class], derivatives


class SquaredError(NamedTuple):
    """The squared error of one output. `curvature` is its second derivative."""

    n_outputs: int = 1
    curvature: float = 2.0

    def __call__(self, outputs: Floats, y: NDArray[Any]) -> tuple[Floats, Floats]:
        errors = outputs - y[:, None]
        return errors[:, 0] ** 2, 2 * errors


Loss = CrossEntropy | SquaredError | CustomLoss


class EarlyStopping(BaseEstimator):
    """Stop once `patience` epochs in a row have not lowered the loss by `tol`.

    Parameters
    ----------
    patience : int, default=8
        The epochs to wait. One of fewer than four steps counts in proportion.
    tol : float, default=1e-3
        The least fall that counts.
    validation_fraction : float, default=0.0
        This fraction of the rows is held out. Their loss is then monitored, and the best epoch's weights are retained.

    Examples
    --------
    >>> from ketlearn.variational import QNNClassifier
    >>> network = QNNClassifier(early_stopping=EarlyStopping(validation_fraction=0.2))
    """

    def __init__(self, patience: int = 8, tol: float = 1e-3, validation_fraction: float = 0.0) -> None:
        self.patience = patience
        self.tol = tol
        self.validation_fraction = validation_fraction


class Epoch(NamedTuple):
    """The progress of training, as passed to a callback after each epoch.

    Attributes
    ----------
    number : int
        The number of the epoch, counted from 1.
    loss : float
        The mean over this epoch's batches, with the penalty.
    validation_loss : float or None
        On the rows that `EarlyStopping` holds out, if it holds any.
    shots : int
        The shots spent so far.
    weights : array
        The circuit's weights.
    """

    number: int
    loss: float
    validation_loss: float | None
    shots: int
    weights: Floats


Callback = Callable[[Epoch], Any]


def iter_with_progress(steps: range, description: str, verbose: bool) -> Iterable[int]:
    """Return `steps`, wrapped in a progress bar labelled `description` if `verbose` is true."""
    if not verbose:
        return steps
    return show_progress(steps, description)


@contextmanager
def add_progress_bar(callback: Callback | None, max_epochs: int, verbose: bool) -> Iterator[Callback]:
    """Yield a callback that calls `callback`, if any, and advances a progress bar if `verbose` is true."""
    with closing(step for step in iter_with_progress(range(max_epochs), "Training", verbose)) as bar:
        next(bar)

        def advance_bar(epoch: Epoch) -> Any:
            next(bar, None)
            return callback is not None and callback(epoch)

        yield advance_bar


class Training:
    """The objective, history and stopping rule of one fit of a network.

    A parameter vector has the circuit's weights, then a row of coefficients for each observable, then the intercepts.
    """

    def __init__(
        self,
        examples: TrainingData,
        loss: Loss,
        model: LoweredModel,
        alpha: float,
        stopping: EarlyStopping | None,
        rng: np.random.Generator,
    ) -> None:
        self.n_rows = len(examples.rows)
        self._loss, self._rng, self._n_weights = loss, rng, model.program.n_weights
        # The readout takes observables normalised to size 1, so that their units do not matter.
        self._offsets = model.observables.offsets
        norms = np.abs(model.observables.coefficients).sum(axis=0)
        self._observable_norms = np.where(norms > 0, norms, 1.0)
        self._max_stalled_epochs = np.inf if stopping is None else check_count("patience", stopping.patience)
        self._tol = 0.0 if stopping is None else check_number("tol", stopping.tol, low=0)
        fraction = (
            0.0 if stopping is None else check_number("validation_fraction", stopping.validation_fraction, 0, 0.9)
        )
        self._held_out: TrainingData | None
        self.examples, self._held_out = self._split_validation(examples, fraction) if fraction else (examples, None)
        self._penalty = alpha / self.examples.weights.sum()
        self.lipschitz = loss.curvature * (2 + len(norms) ** 0.5) + self._penalty
        self.history: dict[str, list[Any]] = {"loss": [], "validation_loss": [], "shots": []}
        self.stopped_by = "max_epochs"
        self.best_parameters = np.empty(0)
        """The parameters to store in the fitted model."""
        self._lowest_loss = self._reference_loss = np.inf
        self._stalled_epochs = 0.0

    def _split_validation(self, examples: TrainingData, fraction: float) -> tuple[TrainingData, TrainingData]:
        """Return the training and validation parts of `examples`, holding out `fraction` of the rows.

        Held-out rows are evenly spaced along the sorted targets, which stratifies both classes and continuous targets.
        """
        shuffled = self._rng.permutation(len(examples.y))
        order = shuffled[np.argsort(examples.y[shuffled], kind="stable")]
        is_held_out = np.diff(np.floor(0.5 + fraction * np.arange(len(order) + 1))) > 0
        if is_held_out.all() or not is_held_out.any():
            raise ValueError(f"validation_fraction={fraction} of {len(order)} rows leaves no rows on one side.")
        return examples.select_rows(order[~is_held_out]), examples.select_rows(order[is_held_out])

    def pack_parameters(self, weights: Floats, readout: tuple[Floats, Floats] | None = None) -> Floats:
        """Return one flat vector of the circuit's `weights`, then the linear readout's coefficients and intercepts.

        `readout` is the pair (coefficients, intercepts), or None for zeros. It is rescaled for normalised observables.
        """
        if readout is None:
            return np.concatenate([weights, np.zeros((len(self._observable_norms) + 1) * self._loss.n_outputs)])
        coefficients, intercepts = readout
        if len(coefficients) != len(self._observable_norms):
            raise ValueError(f"warm_start needs the {len(coefficients)} observables of the last fit.")
        scaled = coefficients * self._observable_norms[:, None]
        return np.concatenate([weights, scaled.ravel(), intercepts + self._offsets @ coefficients])

    def _get_readout(self, parameters: Floats) -> Floats:
        """Return the linear readout's part of the flat vector `parameters`, as an (observables + 1, outputs) view.

        The last row holds the intercepts.
        """
        return parameters[self._n_weights :].reshape(-1, self._loss.n_outputs)

    def unpack_parameters(self, parameters: Floats) -> tuple[Floats, Floats, Floats]:
        """Split the flat vector `parameters` into the circuit's weights, the readout coefficients and the intercepts.

        The coefficients and intercepts are rescaled to apply to the unnormalised observables.
        """
        readout = self._get_readout(parameters)
        coefficients = readout[:-1] / self._observable_norms[:, None]
        return parameters[: self._n_weights].copy(), coefficients, readout[-1] - self._offsets @ coefficients

    def _compute_objective(
        self, values: Floats, readout: Floats, y: NDArray[Any], row_weights: Floats
    ) -> tuple[float, Floats, Floats]:
        """Return the L2-penalised loss, and its derivatives by `values` and by the flattened `readout`.

        `values` holds the circuit's expectation values, and `readout` the linear layer's coefficients and intercepts.
        The loss is the sum over rows, with targets `y`, weighted by `row_weights`. Raise ValueError if it is not
        finite.
        """
        coefficients, features = readout[:-1], (values - self._offsets) / self._observable_norms
        losses, output_gradient = self._loss(features @ coefficients + readout[-1], y)
        loss = float(row_weights @ losses + self._penalty / 2 * np.vdot(coefficients, coefficients))
        if not np.isfinite(loss):
            raise ValueError("The loss is not finite, so training has diverged. Use a smaller learning rate.")
        output_gradient *= row_weights[:, None]
        coefficient_gradient = features.T @ output_gradient + self._penalty * coefficients
        value_gradient = output_gradient @ coefficients.T / self._observable_norms
        return loss, value_gradient, np.concatenate([coefficient_gradient.ravel(), output_gradient.sum(axis=0)])

    def fit_readout(self, values: Floats, initial_readout: Floats) -> tuple[Floats, float, Floats]:
        """Fit the linear output layer to the expectation values `values` of all training rows, by L-BFGS.

        The search starts from `initial_readout`. Return the flattened coefficients and intercepts, the loss, and the
        loss's derivatives by `values`.
        """
        y, row_weights = self.examples.y, self.examples.weights / self.examples.weights.sum()

        def evaluate_readout(flat_readout: Floats) -> tuple[float, Floats, Floats]:
            return self._compute_objective(values, flat_readout.reshape(-1, self._loss.n_outputs), y, row_weights)

        tolerances = {"ftol": 1e-12, "gtol": 1e-7}
        readout = minimize(
            lambda flat_readout: evaluate_readout(flat_readout)[::2],
            initial_readout,
            jac=True,
            method="L-BFGS-B",
            options=tolerances,
        ).x
        return readout, *evaluate_readout(readout)[:2]

    def count_validation_shots(self, gradients: Gradients) -> int:
        """Return the shots that the evaluator `gradients` spends on the validation rows, or 0 if there are none."""
        return 0 if self._held_out is None else gradients.count_value_shots(len(self._held_out.rows))

    def _train_batch(self, loop: OptimizationLoop, batch: TrainingData, row_weights: Floats) -> float | None:
        """Take one optimiser step of `loop` on the rows `batch`, whose losses are weighted by `row_weights`.

        Return the loss before the step, or None if the shot budget is exhausted.
        """
        readout, loss = self._get_readout(loop.parameters), 0.0

        def compute_loss_gradient(values: Floats) -> tuple[Floats, Floats]:
            nonlocal loss
            loss, value_gradient, readout_gradient = self._compute_objective(values, readout, batch.y, row_weights)
            return value_gradient, readout_gradient

        has_stepped = loop.take_step(batch.rows, compute_loss_gradient, self.count_validation_shots(loop.gradients))
        return loss if has_stepped else None

    def _train_epoch(self, loop: OptimizationLoop, batch_size: int) -> list[float]:
        """Take an optimiser step of `loop` on each shuffled batch of up to `batch_size` rows, and return the losses.

        If the shot budget is exhausted, stop early and set `stopped_by` to "max_shots".
        """
        examples, losses = self.examples, []
        n_batches = -(-len(examples.rows) // batch_size)
        weight_scale = n_batches / examples.weights.sum()
        for indices in np.array_split(self._rng.permutation(len(examples.rows)), n_batches):
            batch = examples.select_rows(indices)
            if (loss := self._train_batch(loop, batch, weight_scale * batch.weights)) is None:
                self.stopped_by = "max_shots"
                break
            losses.append(loss)
        return losses

    def _compute_validation_loss(self, gradients: Gradients, parameters: Floats, epoch_number: int) -> float | None:
        """Return the weighted mean loss of `parameters` on the validation rows, or None if there are none."""
        if self._held_out is None:
            return None
        weights, coefficients, intercepts = self.unpack_parameters(parameters)
        values = gradients.values(self._held_out.rows, weights, -epoch_number)
        losses, _ = self._loss(values @ coefficients + intercepts, self._held_out.y)
        return float(np.average(losses, weights=self._held_out.weights))

    def record_epoch(
        self, gradients: Gradients, parameters: Floats, loss: float, n_steps: float, callback: Callback | None
    ) -> bool:
        """Record an epoch of `n_steps` optimiser steps that ended at `parameters`, and return whether to stop.

        Append the training `loss`, the validation loss (evaluated by `gradients`) and the shots to `history`, call
        `callback`, and update `best_parameters` and `stopped_by`.
        """
        epoch_number = len(self.history["loss"]) + 1
        validation_loss = self._compute_validation_loss(gradients, parameters, epoch_number)
        epoch = Epoch(epoch_number, loss, validation_loss, gradients.shots_spent, parameters[: self._n_weights].copy())
        for name, entries in self.history.items():
            entries.append(getattr(epoch, name))

        monitored_loss = loss if validation_loss is None else validation_loss
        if validation_loss is None or monitored_loss < self._lowest_loss:
            self.best_parameters, self._lowest_loss = parameters, monitored_loss
        self._stalled_epochs += min(1, n_steps / _MIN_STEPS_PER_EPOCH)
        if monitored_loss < self._reference_loss - self._tol:
            self._reference_loss, self._stalled_epochs = monitored_loss, 0.0
        if callback is not None and callback(epoch):
            self.stopped_by = "callback"
        elif self._stalled_epochs >= self._max_stalled_epochs and self.stopped_by == "max_epochs":
            self.stopped_by = "early_stopping"
        return self.stopped_by != "max_epochs"

    def run(self, loop: OptimizationLoop, max_epochs: int, batch_size: int, callback: Callback | None) -> None:
        """Train with `loop` for up to `max_epochs` epochs, and leave the result in `best_parameters`."""
        for _ in range(max_epochs):
            losses = self._train_epoch(loop, batch_size)
            if not losses or self.record_epoch(
                loop.gradients, loop.parameters, float(np.mean(losses)), len(losses), callback
            ):
                break
