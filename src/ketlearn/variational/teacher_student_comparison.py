"""Compare two models by how well one learns the other's outputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import rel_entr
from sklearn.utils import gen_batches
lazy import matplotlib.pyplot as plt

from ketlearn.arrays import Floats
from ketlearn.backends import as_backend
from ketlearn.backends.gradients import Gradients, open_gradient_method
from ketlearn.circuits.shifts import add_offset_inputs
from ketlearn.plotting.style import Figure
from ketlearn.plotting.variational import plot_maps
from ketlearn.validation import check_choice, check_count, check_positive
from ketlearn.variational.model import QuantumModel
from ketlearn.variational.optimizers.adam import Adam
from ketlearn.variational.optimizers.optimization_loop import make_rng

_SCORING_GRID_SIZE = 10
_MIN_MAP_VALUE = 1e-4
_MAX_CLASS_FRACTION = 0.8
_MAX_DRAW_ROUNDS = 200
_BATCH_ROW_COUNT = 4096
_MAP_SIZE = 41


def relative_entropy(teacher_map: Any, student_map: Any) -> Floats:
    """Return the Kullback-Leibler divergence of the outputs `teacher_map` from `student_map` on the same inputs.

    Each array is first shifted to a minimum of 1e-4 and normalised to sum to 1, along its last axis.

    Parameters
    ----------
    teacher_map : array-like of shape (..., n_points)
        The teacher's outputs.
    student_map : array-like of shape (..., n_points)
        The student's outputs, at the same points.

    Returns
    -------
    ndarray of shape (...)
        The relative entropy along the last axis, in nats.

    Examples
    --------
    >>> relative_entropy([[0.0, 1.0, 3.0]], [[-1.0, 1.0, 1.0]]).round(3)
    array([0.131])
    """
    maps = [np.asarray(values, float) for values in (teacher_map, student_map)]
    shifted = [values - values.min(axis=-1, keepdims=True) + _MIN_MAP_VALUE for values in maps]
    return rel_entr(*(values / values.sum(axis=-1, keepdims=True) for values in shifted)).sum(axis=-1)


@dataclass(frozen=True)
class Lessons:
    """The result of `teacher_student`. Every array has one entry for each teacher.

    Attributes
    ----------
    relative_entropy : ndarray of shape (n_teachers,)
        How far each student's prediction map is from its teacher's; see `relative_entropy`.
    loss : ndarray of shape (n_teachers,)
        The mean squared error on the training points.
    accuracy : ndarray of shape (n_teachers,)
        The share of new points on which the signs agree.
    teacher_maps : ndarray of shape (n_teachers, 41, 41)
        The output as inputs 0 (rows) and 1 run from -pi to pi, with any others at 0.
    student_maps : ndarray of shape (n_teachers, 41, 41)
        The same for the students.
    teacher_weights : ndarray of shape (n_teachers, n_weights)
        The weights that were drawn.
    student_weights : ndarray of shape (n_teachers, n_weights)
        The trained weights of each teacher's best student.
    """

    relative_entropy: Floats
    loss: Floats
    accuracy: Floats
    teacher_maps: Floats
    student_maps: Floats
    teacher_weights: Floats
    student_weights: Floats

    def plot(self, figure: Figure = None, most: int = 5) -> Figure:
        """Plot the outputs of the first `most` teacher models over the input plane, above their students' outputs.

        Parameters
        ----------
        figure : matplotlib.figure.Figure, optional
            Where to draw. By default, a new pyplot figure.
        most : int, default=5
            How many teachers to show.

        Returns
        -------
        matplotlib.figure.Figure
            The figure.
        """
        if figure is None:
            figure = plt.figure(layout="constrained")
        plot_maps(figure, {"teacher": self.teacher_maps[:most], "student": self.student_maps[:most]})
        return figure


def _build_offset_rows(points: Floats, weights: Floats) -> Floats:
    """Return the inputs [point, weight vector] for every pair of a row of `weights` and a row of `points`.

    The result has len(weights) * len(points) rows, and the points vary fastest. It suits a circuit that takes extra
    inputs as offsets to its weights, so that one batch evaluates many weight vectors.
    """
    return np.hstack([np.tile(points, (len(weights), 1)), np.repeat(weights, len(points), axis=0)])


def _compute_outputs(model: Gradients, points: Floats, weights: Floats) -> Floats:
    """Return the (weight vectors, points) outputs of `model` for each row of `weights` at each input in `points`."""
    chunks = gen_batches(len(weights), max(1, _BATCH_ROW_COUNT // len(points)))
    parts = [model.values(_build_offset_rows(points, weights[chunk]), np.zeros(weights.shape[1])) for chunk in chunks]
    return np.vstack(parts).reshape(len(weights), len(points))


def _build_input_grid(size: int, n_inputs: int) -> Floats:
    """Return a `size` x `size` grid over [-pi, pi] in the first two of `n_inputs` inputs, with the others at 0."""
    axis = np.linspace(-np.pi, np.pi, size)
    plane = np.zeros((size * size, max(2, n_inputs)))
    plane[:, 0], plane[:, 1] = np.repeat(axis, size), np.tile(axis, size)
    return plane[:, :n_inputs]


def _draw_teachers(model: Gradients, points: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Return `count` random weight vectors of `model`, one per row, to serve as teacher models.

    A vector is rejected if its output has the same sign on 80% or more of the inputs `points`. Raise ValueError
    if too few are accepted in `_MAX_DRAW_ROUNDS` rounds.
    """
    accepted = np.empty((0, model.program.n_weights))
    for _ in range(_MAX_DRAW_ROUNDS):
        weights = rng.uniform(0, 2 * np.pi, (count, accepted.shape[1]))
        positive_fraction = (_compute_outputs(model, points, weights) > 0).mean(axis=1)
        accepted = np.vstack(
            [
                accepted,
                weights[(positive_fraction > 1 - _MAX_CLASS_FRACTION) & (positive_fraction < _MAX_CLASS_FRACTION)],
            ]
        )
        if len(accepted) >= count:
            return accepted[:count]
    raise ValueError("The teacher's output has one sign nearly everywhere, whatever its weights. Shift its observable.")


def _train_students(
    model: Gradients, points: Floats, labels: Floats, weights: Floats, batches: list[Any], optimizer: Adam
) -> Floats:
    """Train one student model for each row of the initial `weights`, on squared error, and return the new weights.

    `labels` has shape (n_students, n_points). `batches` lists the indices into `points` for each step.
    """
    moves, zero_weights = optimizer.moves(1.0), np.zeros(weights.shape[1])
    next(moves)
    for draw, indices in enumerate(batches, 1):
        values, jacobian = model.jacobian(_build_offset_rows(points[indices], weights), zero_weights, draw)
        errors = values.reshape(len(weights), 1, -1) - labels[:, None, indices]
        gradient = 2 / len(indices) * (errors @ jacobian.reshape(len(weights), len(indices), -1))[:, 0]
        weights = weights - moves.send((gradient, zero_weights)).step
    return weights


def teacher_student(
    teacher: QuantumModel,
    student: QuantumModel,
    n_teachers: int = 10,
    *,
    labels: str = "continuous",
    n_starts: int = 1,
    n_points: int = 500,
    epochs: int = 20,
    batch_size: int = 10,
    learning_rate: float = 0.1,
    random_state: Any = 0,
) -> Lessons:
    """Train the model `student` to imitate `teacher` at each of `n_teachers` random weight vectors, and score it.

    The defaults follow Gratsea and Huembeli (2021).

    Parameters
    ----------
    teacher, student : QuantumModel
        With one observable each, and the same number of inputs. Each runs on its own backend.
    n_teachers : int, default=10
        How many teachers. Their weights are uniform in [0, 2 pi), and drawn again until neither sign covers 80% of the
        points.
    labels : {"continuous", "binary"}, default="continuous"
        The teacher's outputs, or their signs.
    n_starts : int, default=1
        Students for each teacher; the lowest training loss is kept. The first starts in [0, 1), others in [0, 2 pi).
    n_points : int, default=500
        The training points, uniform in [-pi, pi] for each input.
    epochs : int, default=20
        Passes of Adam over the points, on the mean squared error.
    batch_size : int, default=10
        The points in each step.
    learning_rate : float, default=0.1
        Adam's step size.
    random_state : int, RandomState, Generator or None, default=0
        Seeds the teachers, the points and the students.

    Returns
    -------
    Lessons
        Each teacher's scores, prediction maps and weights.

    Examples
    --------
    >>> from ketlearn.variational import perceptron
    >>> bool(teacher_student(perceptron(), perceptron(), n_teachers=3, epochs=4).accuracy.mean() > 0.85)
    True
    """
    if not isinstance(teacher, QuantumModel) or not isinstance(student, QuantumModel):
        raise ValueError("The teacher and the student must be QuantumModels, such as perceptron().")
    models = teacher.lowered(), student.lowered()
    n_inputs = models[0].program.n_inputs
    if any(
        len(m.observables.offsets) != 1 or m.program.n_inputs != max(n_inputs, 1) or not m.program.n_weights
        for m in models
    ):
        raise ValueError("The teacher and the student need weights, one observable each and the same inputs.")
    is_binary = check_choice("labels", labels, ("continuous", "binary")) == "binary"
    shape = check_count("n_teachers", n_teachers), check_count("n_starts", n_starts), student.n_weights
    optimizer, rng = Adam(check_positive("learning_rate", learning_rate)), make_rng(random_state)
    points, test_points = rng.uniform(-np.pi, np.pi, (2, check_count("n_points", n_points), n_inputs))
    n_batches, grid = (
        -(-n_points // check_count("batch_size", batch_size)),
        _build_input_grid(_SCORING_GRID_SIZE, n_inputs),
    )
    scoring_points = grid if n_inputs <= 2 else test_points

    teacher_context, student_context = (
        open_gradient_method(
            as_backend(source_model.backend, "expectations"), add_offset_inputs(model.program), model.observables
        )
        for source_model, model in zip((teacher, student), models, strict=True)
    )
    with teacher_context as teacher_gradients, student_context as student_gradients:
        teachers = _draw_teachers(teacher_gradients, points, n_teachers, rng)
        outputs = np.repeat(_compute_outputs(teacher_gradients, points, teachers), n_starts, axis=0)
        targets = np.sign(outputs) if is_binary else outputs
        starts = rng.uniform(0, 2 * np.pi, shape)
        starts[:, 0] /= 2 * np.pi
        orders = (rng.permutation(n_points) for _ in range(check_count("epochs", epochs)))
        batches = [indices for order in orders for indices in np.array_split(order, n_batches)]
        trained = _train_students(student_gradients, points, targets, starts.reshape(-1, shape[2]), batches, optimizer)
        losses = (
            np.square(_compute_outputs(student_gradients, points, trained) - targets).mean(axis=1).reshape(shape[:2])
        )
        students = trained.reshape(shape)[np.arange(n_teachers), losses.argmin(axis=1)]

        def compute_both_outputs(inputs: Floats) -> Floats:
            return np.array(
                [
                    _compute_outputs(teacher_gradients, inputs, teachers),
                    _compute_outputs(student_gradients, inputs, students),
                ]
            )

        signs = compute_both_outputs(test_points) > 0
        maps = compute_both_outputs(_build_input_grid(_MAP_SIZE, n_inputs)).reshape(2, -1, _MAP_SIZE, _MAP_SIZE)
        accuracy = (signs[0] == signs[1]).mean(axis=1)
        return Lessons(
            relative_entropy(*compute_both_outputs(scoring_points)),
            losses.min(axis=1),
            accuracy,
            maps[0],
            maps[1],
            teachers,
            students,
        )
